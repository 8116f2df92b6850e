"""What the result around a receipt says of the reply. Readers see that, so it must be what the receipt proves."""

from itertools import product
from typing import Any

from ..files import json_object
from ..runtime.decoding.generation import Generation
from ..runtime.formats.receipt import ReceiptError
from ..runtime.model import Model
from ..runtime.text.call_forms import Call
from ..runtime.text.parts import Layout, Splitter

Json = dict[str, Any]
Shown = tuple[str, str, list[Call]]  # the thinking, the answer and the calls


def check_claims(model: Model, result: Generation, holder: Json) -> None:
    """The holder is a result of `generate`, a choice of the server's, or an answer of /v1/responses."""
    try:
        fields, shown = _claims(model, result, holder)
        is_split_truly = shown is None or _is_split(model, result.text, shown)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ReceiptError("the result around the receipt is malformed") from None
    for name in ("digest", "text", "tokens", "finish_reason"):
        if name in fields and fields[name] != getattr(result, name):
            raise ReceiptError(f"the result's {name} is not that of its receipt")
    if not is_split_truly:
        raise ReceiptError("the result's answer, reasoning or tool calls are not those of its receipt")


def _claims(model: Model, result: Generation, holder: Json) -> tuple[Json, Shown | None]:
    """Those that go by the names of a Generation's fields, and the parts of a chat's reply."""
    match holder:
        case {"object": "response", "output": items}:
            calls = [_call(item) for item in items if item["type"] == "function_call"]
            shown = _text_of(items, "reasoning"), _text_of(items, "message"), calls
            return {"digest": holder.get("digest", result.digest)}, shown
        case {"message": message}:
            calls = _tool_calls(message)
            ending = {"finish_reason": "stop"} if calls and holder.get("finish_reason") == "tool_calls" else {}
            return holder | ending, (message.get("reasoning_content") or "", message.get("content") or "", calls)
        case {"index": _, "text": str(text)} if text.endswith(result.text) and text != result.text:
            echo, prompt = text.removesuffix(result.text), result.receipt["prompt"]
            is_echo = echo == model.decode(prompt) or model.encode(echo) == prompt
            return holder | {"text": result.text if is_echo else text}, None
    if holder.keys() & {"answer", "reasoning", "tool_calls"}:
        return holder, (holder.get("reasoning") or "", holder.get("answer", result.text), _tool_calls(holder))
    return holder, None


def _text_of(items: list[Json], kind: str) -> str:
    return "".join(part["text"] for item in items if item["type"] == kind for part in item["content"])


def _tool_calls(holder: Json) -> list[Call]:
    return [_call(call["function"]) for call in holder.get("tool_calls") or ()]


def _call(function: Json) -> Call:
    arguments = function["arguments"]
    return Call(function["name"], json_object(arguments, "the arguments") if isinstance(arguments, str) else arguments)


def _is_split(model: Model, text: str, shown: Shown) -> bool:
    """A receipt does not say how its chat was laid out, so any layout will do."""
    names = {call.name for call in shown[2]}
    form = model.tokenizer.call_form if names else None
    thinks = {False, model.tokenizer.knows_thinking}
    for may_think, is_thinking, bare_calls in product(thinks, thinks, (False, True)):
        splitter = Splitter(Layout(may_think, is_thinking, form, names, bare_calls))
        if (*splitter.finish(text), splitter.calls) == shown:
            return True
    return False

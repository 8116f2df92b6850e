"""What a result should show beside a true receipt. It is written again, by the code that wrote it, and compared.

A receipt does not hold all of its request: not the tools that were offered, nor how many likeliest tokens were asked
for. Those are taken from what is shown, and where that leaves a choice, any will do.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from ..decoding.generation import Generation, Scored
from ..decoding.scores import MAX_TOP_LOGPROBS
from ..decoding.settings import CONSTRAINTS
from ..decoding.transcript import with_parts
from ..model import Model
from ..results import choices, logprobs
from ..results.line import Json, result_fields
from ..results.response import ResponseWriter
from ..text.parts import THINK, ReplyLayout
from ..text.schemas import exact_schema, schema_text
from .comparing import Comparison, Exactly
from .saved import Found

_PARTS = ("answer", "reasoning", "tool_calls")
_USERS_DATA = ("arguments", "tools", "tool_choice", "metadata", "format", "top_logprobs")  # their keys are no fields


class Proof(NamedTuple):
    """What the model gave."""

    model: Model
    result: Generation  # with the log-probabilities that `Shown` asks for, and not split into parts
    prompt: Scored | None


class Shown:
    """The kind of a reply's holder. It may be of several at once, and must then be true as each."""

    def __init__(self, found: Found) -> None:
        self.holder = holder = found.holder
        self.events = list(found.events)
        self.is_response = holder.get("output") is not None or holder.get("object") == "response" or bool(self.events)
        self.is_chat = holder.get("message") is not None or holder.get("delta") is not None
        self.is_completion = "index" in holder and not (self.is_chat or self.is_response)
        self.has_parts = self.is_chat or self.is_response or any(holder.get(name) is not None for name in _PARTS)

    @cached_property
    def has_logprobs(self) -> bool:
        return any(self._named("logprobs")) or self.width > 0

    @cached_property
    def width(self) -> int:
        """The most likeliest tokens that any position shows."""
        widths = [0]
        for rows in self._named("top_logprobs"):
            if isinstance(rows, list) and (self.is_completion or rows is self.holder.get("top_logprobs")):
                widths += [len(row) for row in rows if isinstance(row, list | dict)]
            elif isinstance(rows, list):
                widths.append(len(rows))
        return max(widths)

    @cached_property
    def call_names(self) -> set[str]:
        return {name for name in self._named("name") if isinstance(name, str)}

    def table_column(self, name: str) -> list[Any]:
        table = self.holder.get("logprobs")
        column = table.get(name) if self.is_completion and isinstance(table, dict) else None
        return column if isinstance(column, list) else []

    def scores_prompt(self, reply_tokens: int) -> bool:
        return any(len(self.table_column(name)) > reply_tokens for name in ("tokens", "token_logprobs"))

    def _named(self, name: str) -> Iterator[Any]:
        """The value of each field of that name, at any depth."""
        unseen: list[Any] = [self.holder, self.events]
        while unseen:
            value = unseen.pop()
            if isinstance(value, dict):
                yield from [value[name]] if name in value else []
                unseen += [field for key, field in value.items() if key not in _USERS_DATA]
            elif isinstance(value, list | tuple):
                unseen += value


def check_reply(shown: Shown, proof: Proof, position: int | None) -> set[str]:
    """Gives what is not checked, or raises ReceiptError. `position` is a choice's among those of its answer."""
    failed = []
    for layout, top in product(_layouts(shown, proof), _tops(shown)):
        result = replace(proof.result, top_logprobs=_likeliest(proof.result, top))
        prompt = proof.prompt and proof.prompt._replace(top_logprobs=_likeliest(proof.prompt, top))
        fields, events = _expected(shown, Proof(proof.model, with_parts(result, layout) if layout else result, prompt))
        if position is not None and shown.holder.get("index") == position:  # else some choices were left out
            fields["index"] = position
        of_holder = Comparison(shown.holder, fields, "" if position is None else "choices")
        of_events = Comparison({"events": shown.events}, {"events": events})
        if not (differences := of_holder.differences + of_events.differences):
            return of_holder.not_checked | of_events.not_checked
        failed.append((len(differences), differences[0]))
    raise min(failed, key=lambda failure: failure[0])[1].error()


def check_envelope(envelope: Json, shown: Shown, model: Model, usage: Json | None) -> set[str]:
    """As `check_reply`, for what is around the choices."""
    kind = choices.CHAT_CHUNK if "delta" in shown.holder else choices.CHAT if shown.is_chat else choices.COMPLETION
    expected = {"object": kind} | _model_fields(envelope, model) | ({"usage": usage} if usage else {})
    comparison = Comparison(envelope, expected)
    if comparison.differences:
        raise comparison.differences[0].error()
    return comparison.not_checked


def usage_of(results: Sequence[Generation]) -> Json:
    """Each prompt's choices count their seeds up from the same one."""
    first, *seeds = (result.receipt["settings"]["seed"] for result in results)
    return choices.usage(results, seeds.index(first) + 1 if first in seeds else len(results))


def _layouts(shown: Shown, proof: Proof) -> list[ReplyLayout | None]:
    if not shown.has_parts:
        return [None]
    tokenizer, receipt = proof.model.tokenizer, proof.result.receipt
    constraints = receipt["settings"].keys() & set(CONSTRAINTS)
    may_think = tokenizer.knows_thinking
    is_opened = may_think and tokenizer.decode(receipt["prompt"][-16:]).rstrip().endswith(THINK)
    thinking = [True, False] if is_opened and constraints else [is_opened]  # a constraint may leave no room to close it
    if not shown.call_names or constraints - {"grammar"}:  # tools are enforced by a grammar or not at all
        return [ReplyLayout(may_think, is_thinking) for is_thinking in thinking]
    both = product(thinking, (False, True))
    return [
        ReplyLayout(may_think, is_thinking, tokenizer.call_form, shown.call_names, bare) for is_thinking, bare in both
    ]


def _tops(shown: Shown) -> Sequence[int]:
    """A table's row also holds the chosen token, and only one of the tokens that read alike."""
    width = min(shown.width, MAX_TOP_LOGPROBS)
    return range(width - 1, MAX_TOP_LOGPROBS + 1) if shown.is_completion and width else [width]


def _likeliest(scored: Generation | Scored, top: int) -> Any:
    return [row[:top] for row in scored.top_logprobs] if top and scored.top_logprobs else None


def _expected(shown: Shown, proof: Proof) -> tuple[Json, list[Json]]:
    """The holder's fields, and the events."""
    holder, (model, result, _) = shown.holder, proof
    line = dict.fromkeys(("logprobs", "top_logprobs", *_PARTS)) | result_fields(result)
    if holder.get("answer") is not None:
        line["answer"] = result.answer
    is_line = not (shown.is_chat or shown.is_response or shown.is_completion)
    fields = {name: true for name, true in line.items() if holder.get(name) is not None or (is_line and name in _PARTS)}
    events: list[Json] = []
    if shown.is_response:
        fields.pop("text", None)
        response, events = _response(shown, proof)
        fields |= response
    if shown.is_completion:
        fields |= choices.ending(result) | _completion(shown, proof)
    if shown.is_chat:
        fields.pop("finish_reason", None)
        fields |= _chat(holder, model, result)
    return fields, events


def _chat(choice: Json, model: Model, result: Generation) -> Json:
    message = {"reasoning_content": None, "tool_calls": None} | choices.message(result)
    fields = {"message": message, "logprobs": choices.chat_logprobs(model, logprobs.rows_of(result))}
    if (delta := choice.get("delta")) is None:
        return fields | choices.ending(result)
    if not isinstance(delta, dict) or any(piece is not None for piece in delta.values()):
        return fields | choices.ending(result) | {"delta": message | {"tool_calls": choices.streamed_calls(result)}}
    # Only the last chunk was kept, which does not show whether the reply held calls.
    has_called = choice.get("finish_reason") == "tool_calls" and result.finish_reason == "stop"
    return fields | {"delta": {}} | ({} if has_called else choices.ending(result))


def _completion(shown: Shown, proof: Proof) -> Json:
    model, result, scored = proof
    ids, text, echo = result.receipt["prompt"], shown.holder.get("text"), ""
    if isinstance(text, str) and text != result.text and text.endswith(result.text):
        start = text.removesuffix(result.text)
        echo = start if _spells(model, start, ids) else ""
    fields: Json = {} if text is None else {"text": echo + result.text}
    if not shown.has_logprobs:
        return fields
    # Offsets count from the prompt as it was sent, and a receipt holds only its tokens.
    opening = len(model.tokenizer.opening_tokens)
    lengths = [len(echo)] if scored or echo else [len(model.decode(ids)), len(model.decode(ids[opening:]))]
    first = shown.table_column("text_offset")[:1]
    start_at = next((length for length in lengths if [length] == first), lengths[0])
    table = logprobs.table(model, logprobs.rows_of(result), logprobs.Offsets(start_at))
    if scored:
        table = logprobs.after_echo(model, table, echo, ids[0], scored)
    elif first and first != [start_at] and not echo:
        del table["text_offset"]
    return fields | {"logprobs": table | {"top_logprobs": list(map(Exactly, table["top_logprobs"]))}}


def _spells(model: Model, text: str, ids: list[int]) -> bool:
    try:
        return text == model.decode(ids) or model.tokenizer.encode(text, limit=len(ids)) == ids
    except ValueError:  # it is far too long, or no Unicode
        return False


def _response(shown: Shown, proof: Proof) -> tuple[Json, list[Json]]:
    model, result, _ = proof
    writer = ResponseWriter(model, _model_fields(shown.holder, model) | _echoed_settings(shown.holder, result))
    events = writer.opening()
    events += writer.events(result.reasoning or "", result.answer, logprobs.rows_of(result), result)
    events.append({"type": writer.closing()["type"]})
    # A user may keep only some kinds of event. One who keeps those that open an item has kept its deltas.
    kinds = {event["type"] for event in shown.events}
    is_framed = "response.output_item.added" in kinds
    events = [event for event in events if event["type"] in kinds or (is_framed and "delta" in event)]
    for event, sent in zip(events, shown.events, strict=False):
        if "delta" in event and "logprobs" in event and isinstance(sent.get("logprobs"), list):
            event["logprobs"] = event["logprobs"][: len(sent["logprobs"])]  # tokens after the last text come in none
    return _without_ids(writer.response()), _without_ids(events)


def _without_ids(value: Any) -> Any:
    """The server drew them at random."""
    if isinstance(value, dict):
        return {name: _without_ids(field) for name, field in value.items() if name not in ("id", "item_id")}
    return list(map(_without_ids, value)) if isinstance(value, list) else value


def _model_fields(shown: Json, model: Model) -> Json:
    """Less those that may be true, but that the model does not prove."""
    fields = choices.model_fields(model)
    if not (model.identity.is_fetched and shown.get("model") == model.name):
        del fields["model"]
    if shown.get("system_fingerprint") == model.digest != model.full_digest:  # as releases before 0.2 wrote it
        del fields["system_fingerprint"]
    return fields


def _echoed_settings(response: Json, result: Generation) -> Json:
    """A null says that the request left the default."""
    settings = result.receipt["settings"]
    fields = {"temperature": settings["temperature"], "top_p": settings["top_p"]}
    fields["max_output_tokens"] = limit = settings["max_tokens"]
    could_be_default = {
        "top_p": settings["top_p"] == 1,
        "max_output_tokens": limit >= result.prompt_tokens + len(result.tokens),
    }
    fields |= {name: None for name, could_be in could_be_default.items() if could_be and response.get(name) is None}
    if "grammar" not in settings and isinstance(response.get("text"), dict):  # tools fold a schema into a grammar
        fields["text"] = _echoed_format(response["text"].get("format"), settings.get("schema"))
    return fields


def _echoed_format(shown: Any, schema: str | None) -> Json | Exactly:
    if schema is None:
        return {"format": {"type": "text"}}
    if not isinstance(shown, dict) or shown.get("type") is None:  # which says that there was none
        return Exactly({"format": {"type": "json_schema"}})
    enforced = json.loads(schema)
    if shown["type"] == "json_object" and enforced == {"type": "object"}:
        return {"format": {"type": "json_object"}}
    with suppress(TypeError, ValueError):  # the receipt names the schema with its bounds made exact
        enforced = shown.get("schema") if exact_schema(schema_text(shown.get("schema"))) == schema else enforced
    return {"format": {"type": "json_schema", "schema": Exactly(enforced)}}

"""What a result should show beside a true receipt. It is written again, by the code that wrote it, and compared.

A receipt does not hold all of its request: not the tools that were offered, nor how many likeliest tokens were asked
for. Those are taken from what is shown, and where that leaves a choice, any will do.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from ..decoding.generation import Generation, Scored
from ..decoding.scores import MAX_TOP_LOGPROBS
from ..decoding.settings import CONSTRAINTS
from ..decoding.transcript import with_parts
from ..model import Model
from ..results import choices, logprobs, message
from ..results.calls import CallOrder, early_ids
from ..results.line import Json, result_fields
from ..results.response import ResponseWriter
from ..tables.forms import TAGGED, Thinking
from ..text.calls.reading import Calling, Piece
from ..text.parts import ReplyLayout, Splitter
from ..text.schemas.loosening import candidates
from ..text.schemas.mending import exact_schema
from ..text.schemas.rules import schema_text
from ..text.thinking import is_left_open
from .comparing import Comparison, Exactly
from .shown import PARTS, Shown
from .streams import with_calls_joined


class Proof(NamedTuple):
    """What the model gave."""

    model: Model
    result: Generation  # with the log-probabilities that `Shown` asks for, and not split into parts
    prompt: Scored | None


class _Telling(NamedTuple):
    """One of the ways in which a reply may have been written out."""

    layout: ReplyLayout
    is_streamed: bool  # its calls were sent as they came
    scores_thought: bool  # as the releases before 0.2 did

    def pieces(self, result: Generation) -> list[Piece]:
        return Splitter(self.layout).push(result.text, is_last=True)

    def order(self, result: Generation) -> CallOrder:
        return CallOrder(
            early_ids(result.receipt["prompt"], result.receipt["settings"]["seed"]) if self.is_streamed else None
        )

    def rows(self, model: Model, result: Generation) -> list[logprobs.Row]:
        thinking = None if self.scores_thought else self.layout.thinking
        return logprobs.AnswerRows(model, thinking).of(logprobs.rows_of(result), is_last=True)


def check_reply(shown: Shown, proof: Proof, position: int | None) -> set[str]:
    """Gives what is not checked, or raises ReceiptError. `position` is a choice's among those of its answer."""
    failed = []
    for telling, top in product(_tellings(shown, proof), _tops(shown)):
        result = with_parts(replace(proof.result, top_logprobs=_likeliest(proof.result, top)), telling.layout)
        prompt = proof.prompt and proof.prompt._replace(top_logprobs=_likeliest(proof.prompt, top))
        fields, events = _expected(shown, Proof(proof.model, result, prompt), telling)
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


def _tellings(shown: Shown, proof: Proof) -> list[_Telling]:
    if not shown.has_parts:
        return [_Telling(ReplyLayout(), False, False)]
    layouts = [ReplyLayout(*pair) for pair in product(_thinkings(proof), _callings(shown, proof))]
    streamed = (False, True) if shown.tools and shown.is_served_chat else (False,)
    return [_Telling(*way) for way in product(layouts, streamed, (False, True) if shown.has_logprobs else (False,))]


def _thinkings(proof: Proof) -> list[Thinking | None]:
    tokenizer, receipt = proof.model.tokenizer, proof.result.receipt
    settings, form = receipt["settings"], tokenizer.thinking
    if "think_end" in settings:
        return [Thinking(settings.get("think_start", ""), settings["think_end"])]
    if form is None or not is_left_open(form, prompt := tokenizer.decode(receipt["prompt"])):
        return [form]
    # The tag may be in an earlier message, and a receipt of before version 3 may have had no room to close it.
    is_sure = prompt.rstrip().endswith(form.start) and not settings.keys() & set(CONSTRAINTS)
    return [form._replace(start=""), *([] if is_sure else [form])]


def _callings(shown: Shown, proof: Proof) -> Iterator[Calling | None]:
    """Tools are enforced by a grammar or not at all. Earlier releases gave more models the built-in prompt's form."""
    constraints = proof.result.receipt["settings"].keys() & set(CONSTRAINTS)
    if not shown.tools or constraints - {"grammar"}:
        yield None
        return
    for form in dict.fromkeys((proof.model.tokenizer.call_form, TAGGED)):
        for bare, alone in ((True, False), (False, False), (False, True)) if constraints else ((True, False),):
            yield Calling(form, shown.tools, bare, bool(constraints), alone)


def _tops(shown: Shown) -> Sequence[int]:
    """A table's row also holds the chosen token, and only one of the tokens that read alike."""
    width = min(shown.width, MAX_TOP_LOGPROBS)
    return range(width - 1, MAX_TOP_LOGPROBS + 1) if shown.is_completion and width else [width]


def _likeliest(scored: Generation | Scored, top: int) -> Any:
    return [row[:top] for row in scored.top_logprobs] if top and scored.top_logprobs else None


def _expected(shown: Shown, proof: Proof, telling: _Telling) -> tuple[Json, list[Json]]:
    """The holder's fields, and the events."""
    holder, (model, result, _) = shown.holder, proof
    line = dict.fromkeys(("logprobs", "top_logprobs", *PARTS)) | result_fields(result)
    if holder.get("answer") is not None:
        line["answer"] = result.answer
    is_line = not (shown.is_served_chat or shown.is_completion)
    fields = {name: true for name, true in line.items() if holder.get(name) is not None or (is_line and name in PARTS)}
    events: list[Json] = []
    if shown.is_response:
        fields.pop("text", None)
        response, events = _response(shown, proof, telling)
        fields |= response
    if shown.is_completion:
        fields |= choices.ending(result) | _completion(shown, proof)
    if shown.is_chat:
        fields.pop("finish_reason", None)
        fields |= _chat(holder, model, result, telling)
    if shown.is_message:
        fields |= _message(holder, model, result, telling)
    return fields, events


def _texts(result: Generation) -> list[Piece]:
    return [
        piece for piece in (Piece("reasoning", result.reasoning or ""), Piece("answer", result.answer)) if piece.text
    ]


def _message(holder: Json, model: Model, result: Generation, telling: _Telling) -> Json:
    """How much of the prompt was cached is not known, but the rest follows from it."""
    writer = message.MessageWriter(telling.order(result))
    list(writer.events(telling.pieces(result), result))
    cached = holder["usage"].get("cache_read_input_tokens") if isinstance(holder.get("usage"), dict) else None
    cached = cached if type(cached) is int and 0 <= cached < result.prompt_tokens else 0
    usage = message.usage(result.prompt_tokens, cached, len(result.tokens))
    del usage["cache_read_input_tokens"]
    fields = message.HEAD | _model_fields(holder, model) | message.ending(model, result)
    return fields | {"content": writer.content, "usage": usage}


def _chat(choice: Json, model: Model, result: Generation, telling: _Telling) -> Json:
    deltas = choices.ChatDeltas(telling.order(result)).of(telling.pieces(result), result)
    streamed = with_calls_joined([call for delta in deltas for call in delta.get("tool_calls", ())])
    whole = {"reasoning_content": None} | choices.message(result)
    whole["tool_calls"] = [{name: field for name, field in call.items() if name != "index"} for call in streamed]
    fields = {"message": whole, "logprobs": choices.chat_logprobs(model, telling.rows(model, result))}
    if (delta := choice.get("delta")) is None:
        return fields | choices.ending(result)
    if not isinstance(delta, dict) or any(piece is not None for piece in delta.values()):
        return fields | choices.ending(result) | {"delta": whole | {"tool_calls": streamed}}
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
    offsets = logprobs.Offsets.of_reply(model, start_at, ids, "masks" in result.receipt)
    table = logprobs.table(model, logprobs.rows_of(result), offsets)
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


def _response(shown: Shown, proof: Proof, telling: _Telling) -> tuple[Json, list[Json]]:
    model, result, _ = proof
    writer = ResponseWriter(model, _model_fields(shown.holder, model) | _echoed_settings(shown.holder, result))
    writer.order, pieces = telling.order(result), telling.pieces(result)
    events = writer.opening()
    events += writer.events(pieces if telling.is_streamed else _texts(result), telling.rows(model, result), result)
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
    with suppress(TypeError, ValueError):  # the receipt names the schema as it was mended, or loosened
        text = schema_text(shown.get("schema"))
        if schema != text and schema in candidates(text):
            with suppress(ValueError):
                if schema == exact_schema(text):
                    return {"format": {"type": "json_schema", "schema": Exactly(shown["schema"])}}
            return {"format": {"type": "json_schema"}}
    return {"format": {"type": "json_schema", "schema": Exactly(enforced)}}

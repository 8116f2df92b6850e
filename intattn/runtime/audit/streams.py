"""Joining a stream's chunks or events, so that it shows what a reader of it would have put together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

from ..formats.receipt import ReceiptError
from ..results.line import Json
from .saved import Saved, Value, choices_of, fault, reply_in, whole_result

# The texts and lists that a stream sends in pieces.
_GROWING = {"content", "reasoning_content", "name", "arguments", "text", "delta", "logprobs"}
_GROWING |= {"tokens", "token_logprobs", "top_logprobs", "text_offset"}
_LAST_EVENTS = ("response.completed", "response.incomplete")
# The events of /v1/messages, with their fields. All of a "message_delta" become the message's.
_BLOCK_EVENTS: dict[str, tuple[str, ...]] = {"message_start": ("message",), "message_delta": (), "message_stop": ()}
_BLOCK_EVENTS |= {"content_block_start": ("index", "content_block"), "content_block_delta": ("index", "delta")}
_BLOCK_EVENTS |= {"content_block_stop": ("index",)}
# Each kind of a block's delta, with its field and the block's field that it adds to.
_BLOCK_DELTAS = {"text_delta": ("text", "text"), "thinking_delta": ("thinking", "thinking")}
_BLOCK_DELTAS |= {"input_json_delta": ("partial_json", "input")}


def with_streams_joined(values: Iterable[Value]) -> Iterator[Saved]:
    """The chunks of several streams may be mixed, as in a log. Their ids tell them apart."""
    streams: dict[str, _Chunks | _Events | _Blocks] = {}
    latest = ""  # the key of the last value's stream
    for value in values:
        key = _stream_key(value.content)
        if latest in streams and key != latest and (value.content is None or streams[latest].could_end):
            yield streams.pop(latest).joined()
        latest = key
        if not key:
            yield from [] if value.content is None else [whole_result(value)]
            continue
        if key in streams and not streams[key].goes_on_with(value.content):
            yield streams.pop(key).joined()
        if key not in streams:
            streams[key] = (_Events if key == "events" else _Blocks if key == "blocks" else _Chunks)(value.place)
        streams[key].add(value.content)
    yield from (stream.joined() for stream in streams.values())


def _stream_key(content: Any) -> str:
    """Empty for what is no part of a stream. A whole completion looks like a chunk, and is a stream of one."""
    if (choices := choices_of(content)) is not None:
        return "" if any("message" in choice for choice in choices) else f"id {content.get('id')!r}"
    if isinstance(content, dict) and str(content.get("type")) in _BLOCK_EVENTS:
        return "blocks"
    is_event = isinstance(content, dict) and "receipt" not in content and "format" not in content
    return "events" if is_event and str(content.get("type")).startswith("response.") else ""


class _Chunks:
    def __init__(self, place: str) -> None:
        self._place, self._chunks = place, list[Json]()
        self._begun, self._ended = set[str](), set[str]()  # the indices of choices

    @property
    def could_end(self) -> bool:
        return len(self._begun) == len(self._ended)

    def goes_on_with(self, chunk: Json) -> bool:
        """A reader stops at a choice's end, so nothing after that may count towards it."""
        return self._chunks[-1].get("usage") is None and self._ended.isdisjoint(map(_index, chunk["choices"]))

    def add(self, chunk: Json) -> None:
        self._chunks.append(chunk)
        for choice in chunk["choices"]:
            self._begun.add(_index(choice))
            if choice.get("finish_reason") is not None or choice.get("receipt") is not None:
                self._ended.add(_index(choice))

    def joined(self) -> Saved:
        if len(self._chunks) == 1:
            return whole_result(Value(self._place, self._chunks[0]))
        pieces = defaultdict(list)
        for choice in chain.from_iterable(chunk["choices"] for chunk in self._chunks):
            pieces[_index(choice)].append(choice)
        envelope = _joined([chunk | {"choices": None} for chunk in self._chunks])
        in_order = sorted(pieces, key=lambda index: (len(index), index))
        return whole_result(Value(self._place, envelope | {"choices": [_joined(pieces[index]) for index in in_order]}))


def _index(choice: Json) -> str:
    return repr(choice.get("index"))


class _Events:
    def __init__(self, place: str) -> None:
        self._place, self._events = place, list[Json]()

    @property
    def could_end(self) -> bool:
        return self._events[-1]["type"] in _LAST_EVENTS

    def goes_on_with(self, event: Json) -> bool:
        return not self.could_end and event["type"] != "response.created"

    def add(self, event: Json) -> None:
        self._events.append(event)

    def joined(self) -> Saved:
        """Each run of deltas becomes one event, and the last event's response is the holder."""
        *earlier, last = self._events
        events: list[Json] = []
        for kind, run in groupby(earlier, lambda event: event["type"]):
            alike = list(run)
            events += [_joined(alike)] if kind.endswith(".delta") else alike
        response = last.get("response")
        found = reply_in(response if isinstance(response, dict) else {}, self._place)
        return Saved([found._replace(events=[*events, last | {"response": None}])])


class _Blocks:
    """The events of /v1/messages. They become the message that a client builds, or a fault if they are out of order."""

    def __init__(self, place: str) -> None:
        self._place, self._events = place, list[Json]()

    @property
    def could_end(self) -> bool:
        return self._events[-1]["type"] == "message_stop"

    def goes_on_with(self, event: Json) -> bool:
        return not self.could_end and event["type"] != "message_start"

    def add(self, event: Json) -> None:
        self._events.append(event)

    def joined(self) -> Saved:
        message: Json = {"type": "message"}
        blocks: list[Json] = []
        for event in self._events:
            is_open = "digest" not in message
            match event:
                case {"type": "message_start", "message": {"content": [], "stop_reason": None}} if (
                    is_open and not blocks
                ):
                    message |= event["message"]
                    if _as_object(message.get("usage")).get("output_tokens") not in (0, None):
                        return fault(self._place, ReceiptError("its stream counts tokens before it has any"))
                case {"type": "content_block_start", "content_block": dict(block)} if is_open and _at(
                    event, len(blocks)
                ):
                    blocks.append(block | ({"input": ""} if block.get("input") == {} else {}))
                case {"type": "content_block_delta", "delta": dict(delta)} if is_open and _grew(blocks, event, delta):
                    pass
                case {"type": "content_block_stop"} if _at(event, len(blocks) - 1):
                    pass
                case {"type": "message_delta", "delta": dict(delta), "usage": dict(usage), **rest} if is_open:
                    read = {k: v for k, v in _as_object(message.get("usage")).items() if k != "output_tokens"}
                    message = _joined([message | {"usage": None}, delta, rest])
                    message["usage"] = _joined([read, usage])
                case {"type": "message_stop"}:
                    pass
                case _:
                    return fault(self._place, ReceiptError(f"its stream has a {event['type']} that is out of place"))
        unknown = {name: field for event in self._events for name, field in _unknown_fields(event)}
        return Saved([reply_in(message | unknown | {"content": blocks}, self._place)])


def _unknown_fields(event: Json) -> Iterator[tuple[str, Any]]:
    """Of an event that is in its place. They are listed as not checked."""
    if event["type"] != "message_delta":
        known = ("type", *_BLOCK_EVENTS[event["type"]])
        yield from ((f"events.{name}", field) for name, field in event.items() if name not in known)
    if event["type"] == "content_block_delta":
        known = ("type", _BLOCK_DELTAS[event["delta"]["type"]][0])
        yield from ((f"events.delta.{name}", field) for name, field in event["delta"].items() if name not in known)


def _at(event: Json, index: int) -> bool:
    return type(event.get("index")) is int and event["index"] == index >= 0


def _grew(blocks: list[Json], event: Json, delta: Json) -> bool:
    """Adds a delta to the last block, if it fits."""
    source, target = _BLOCK_DELTAS.get(str(delta.get("type")), ("", ""))
    fits = (
        bool(source)
        and _at(event, len(blocks) - 1)
        and all(isinstance(t, str) for t in (delta.get(source), blocks[-1].get(target)))
    )
    if fits:
        blocks[-1][target] += delta[source]
    return fits


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def with_calls_joined(calls: Any) -> Any:
    """Each call of a chat's stream comes in pieces, which have its index."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return calls
    return [_joined(list(run)) for _, run in groupby(calls, _index)]


def _joined(pieces: list[Any], name: str = "") -> Any:
    """Values that should agree and do not become a tuple, each of whose items is then compared."""
    first, *rest = [piece for piece in pieces if piece is not None] or [None]
    if not rest:
        return first
    pieces, is_alike = [first, *rest], all(type(piece) is type(first) for piece in rest)
    if is_alike and isinstance(first, dict) and name in ("", "delta", "logprobs", "function"):
        fields = defaultdict(list)
        for key, field in chain.from_iterable(piece.items() for piece in pieces):
            fields[key].append(field)
        return {key: _joined(values, key) for key, values in fields.items()}
    if is_alike and name == "tool_calls" and isinstance(first, list):
        return with_calls_joined(list(chain.from_iterable(pieces)))
    if is_alike and name in _GROWING and isinstance(first, str | list):
        return "".join(pieces) if isinstance(first, str) else list(chain.from_iterable(pieces))
    return first if is_alike and all(piece == first for piece in rest) else tuple(pieces)

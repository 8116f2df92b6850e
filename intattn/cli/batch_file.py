"""`intattn generate --batch`: a request on each line in, a result on each line out, in the same order."""

import argparse
import codecs
import json
from collections import deque
from typing import TYPE_CHECKING, Any

from ..files import copied_id, decode_text, json_object, text_encoding, whole_number
from ..runtime.decoding.settings import CONSTRAINTS, NAMES
from ..runtime.results.line import result_fields
from .common import print_json
from .prompting import check_prompt, messages_for
from .stdio import describe, report

if TYPE_CHECKING:
    from ..runtime.decoding.batch import Batch
    from ..runtime.decoding.stream import Stream
    from ..runtime.model import Model

Options = dict[str, Any]

_RUNNING = 16
_CHAT_KINDS: dict[str, Any] = {"template_args": dict, "continue_last": bool, "control_tokens": bool}
_CHAT_KINDS |= {"tools": list, "tool_choice": str | dict, "parallel_tool_calls": bool}
# Every key but the prompt, the messages and the settings, which the model checks.
_KINDS = {"id": object, "raw": bool, "system": str, "logprobs": bool, "receipt": bool, "top_logprobs": int}
_KINDS |= {"strict": bool}
_KINDS |= _CHAT_KINDS


def numbered_lines(data: bytes, name: str) -> list[tuple[int, bytes]]:
    """As UTF-8 and still undecoded, so that a bad byte costs only its own line."""
    if not text_encoding(data).startswith("utf-8"):
        data = decode_text(data, name).encode()
    lines = data.removeprefix(codecs.BOM_UTF8).splitlines()
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise ValueError(f"{name} is empty")
    if filled[0][1].lstrip().startswith(b"[") and _is_json(data):
        raise ValueError(
            f"{name} is one JSON array, but a batch file has an object on each line: jq -c '.[]' writes that"
        )
    return filled


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (RecursionError, ValueError):
        return False
    return True


def run_lines(
    model: "Model", lines: list[tuple[int, bytes]], args: argparse.Namespace, options: Options, chat: Options
) -> int:
    """`options` are the defaults of every line, and `chat` those of lines that go through the chat template."""
    batch, status = model.batch(size=_RUNNING), 0
    unread, unwritten = deque(lines), deque[_Line]()
    while unread or unwritten:
        if unread and len(batch) < _RUNNING:
            line = _Line(*unread.popleft())
            line.submit(batch, args, options, chat)
            unwritten.append(line)
        else:
            batch.step()
        while unwritten and (outcome := unwritten[0].outcome()):
            unwritten.popleft()
            if "error" in outcome:
                report(f"{args.batch}, line {outcome['line']}: {outcome['error']}")
                status = 1
            print_json(outcome)
    return status


class _Line:
    def __init__(self, number: int, data: bytes) -> None:
        self._labels: dict[str, Any] = {"line": number}
        self._data, self._with_receipt = data, False
        self._stream: Stream | None = None
        self._refusal = ""

    def submit(self, batch: "Batch", args: argparse.Namespace, options: Options, chat: Options) -> None:
        try:
            self._stream = _add(batch, self._request(), args, options, chat)
        except (MemoryError, TypeError, ValueError) as error:
            self._refusal = describe(error)

    def outcome(self) -> dict[str, Any] | None:
        """What to print, once the line has ended."""
        if self._stream is None:
            return self._labels | {"error": self._refusal}
        if self._stream.error is not None:
            return self._labels | {"error": describe(self._stream.error)}
        if (result := self._stream.result) is None:
            return None
        return self._labels | result_fields(result) | ({"receipt": result.receipt} if self._with_receipt else {})

    def _request(self) -> dict[str, Any]:
        """The line's keys, less those that only shape its outcome."""
        given = json_object(decode_text(self._data, "the line"), "the line")
        request = {name: whole_number(value) for name, value in given.items() if value is not None}
        if "id" in request:  # first, so that an error carries it too
            self._labels["id"] = copied_id(request.pop("id"))
        if unknown := request.keys() - {"prompt", "messages", *_KINDS, *NAMES}:
            raise ValueError(
                f"unknown key {min(unknown)!r:.40}; the keys are {', '.join(['prompt', 'messages', *_KINDS, *NAMES])}"
            )
        for name, kind in _KINDS.items():
            if name in request and not isinstance(request[name], kind):
                raise TypeError(f"{name} cannot be a {type(request[name]).__name__}")
        self._with_receipt = request.pop("receipt", False)
        return request


def _add(
    batch: "Batch", request: dict[str, Any], args: argparse.Namespace, options: Options, default_chat: Options
) -> "Stream":
    if ("prompt" in request) == ("messages" in request):
        raise ValueError('the line must have either "prompt" or "messages"')
    if request.keys() & set(CONSTRAINTS):  # a line's own takes the place of the flags', whatever their kinds
        options = options | dict.fromkeys(CONSTRAINTS)
    chat = {name: request.pop(name) for name in _CHAT_KINDS if name in request}
    prompt, messages = request.pop("prompt", None), request.pop("messages", None)
    if isinstance(prompt, str):
        messages = _messages_of_text(prompt, request.pop("raw", args.raw), request.pop("system", None), args.system)
    elif request.keys() & {"raw", "system"}:
        raise ValueError('"raw" and "system" go only with a prompt that is text')
    elif not isinstance(prompt, list | None):
        raise TypeError(f"prompt must be text or a list of token ids, not {type(prompt).__name__}")
    if messages is not None:
        return batch.add_chat(messages, **default_chat | chat, **options | request)
    if needless := [name for name, value in chat.items() if value]:
        raise ValueError(f'"{needless[0]}" needs the chat template, so it cannot go with a raw prompt or token ids')
    return batch.add(prompt, **options | request)


def _messages_of_text(
    text: str, raw: bool, system: str | None, default_system: str | None
) -> list[dict[str, str]] | None:
    """None for a raw prompt."""
    if raw and system is not None:
        raise ValueError("a system message needs the chat template, so it cannot go with a raw prompt")
    check_prompt(text, raw)
    return None if raw else messages_for(text, default_system if system is None else system)

"""`intattn generate --batch`: a request on each line in, a result on each line out, in the same order."""

import argparse
import codecs
import sys
from collections import deque
from typing import TYPE_CHECKING, Any

from ..files import decode_text
from ..runtime.decoding.settings import NAMES
from .common import print_json
from .prompting import check_prompt, json_object, prompt_for, result_fields

if TYPE_CHECKING:
    from ..runtime.decoding.scheduler import Batch, Stream
    from ..runtime.model import Model

_RUNNING = 16
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # the first starts UTF-32-LE's too
_KINDS: dict[str, Any] = {"id": str | int, "raw": bool, "system": str, "logprobs": bool, "receipt": bool}


def numbered_lines(data: bytes, name: str) -> list[tuple[int, bytes]]:
    """Still undecoded, so that a bad byte costs only its own line."""
    data = decode_text(data, name).encode() if data.startswith(_WIDE_MARKS) else data.removeprefix(codecs.BOM_UTF8)
    lines = [(number, line) for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    if not lines:
        raise ValueError(f"{name} is empty")
    return lines


def run_lines(model: "Model", lines: list[tuple[int, bytes]], args: argparse.Namespace, options: dict[str, Any]) -> int:
    batch, failed = model.batch(size=_RUNNING), False
    unread, unwritten = deque(lines), deque[_Line]()
    while unread or unwritten:
        if unread and len(batch) < _RUNNING:
            line = _Line(*unread.popleft())
            try:
                line.submit(model, batch, args, options)
            except (ValueError, TypeError) as error:
                line.fields["error"], failed = str(error), True
                print(f"intattn: {args.batch}, line {line.fields['line']}: {error}", file=sys.stderr)
            unwritten.append(line)
        else:
            batch.step()
        while unwritten and unwritten[0].write():
            unwritten.popleft()
    return int(failed)


class _Line:
    def __init__(self, number: int, data: bytes) -> None:
        self.fields: dict[str, Any] = {"line": number}
        self._data, self._with_receipt = data, False
        self._stream: Stream | None = None

    def submit(self, model: "Model", batch: "Batch", args: argparse.Namespace, options: dict[str, Any]) -> None:
        given = json_object(decode_text(self._data, "the line"), "the line")
        request = {name: _whole(value) for name, value in given.items() if value is not None}
        if isinstance(request.get("id"), str | int):  # first, so that an error carries it too
            self.fields["id"] = request.pop("id")
        for name, kind in _KINDS.items():
            if name in request and not isinstance(request[name], kind):
                raise TypeError(f"{name} cannot be a {type(request[name]).__name__}")
        self._with_receipt = request.pop("receipt", False)
        prompt = _take_prompt(model, request, args)
        if unknown := request.keys() - {*NAMES, "logprobs"}:
            raise ValueError(f"unknown key {min(unknown)!r:.40}; the settings are {', '.join(NAMES)}")
        self._stream = batch.add(prompt, **options | {"logprobs": args.logprobs} | request)

    def write(self) -> bool:
        """Prints the line's outcome, if it has one yet."""
        if self._stream is not None:
            if (result := self._stream.result) is None:
                return False
            self.fields |= result_fields(result) | ({"receipt": result.receipt} if self._with_receipt else {})
        print_json(self.fields)
        return True


def _whole(value: Any) -> Any:
    """Data frames write 2 as 2.0 once a column has a gap. From 2^53 on, digits may have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _take_prompt(model: "Model", request: dict[str, Any], args: argparse.Namespace) -> Any:
    """Removes the keys that make up the prompt, which leaves the settings."""
    if ("prompt" in request) == ("messages" in request):
        raise ValueError('the line must have either "prompt" or "messages"')
    prompt = request.pop("prompt", None)
    if isinstance(prompt, str):
        raw, system = request.pop("raw", args.raw), request.pop("system", None)
        system = args.system if system is None and not raw else system
        check_prompt(prompt, raw, system)
        return prompt_for(model, prompt, raw, system)
    if request.keys() & {"raw", "system"}:
        raise ValueError('"raw" and "system" go only with a prompt that is text')
    if not isinstance(prompt, list | None):
        raise TypeError(f"prompt must be text or a list of token ids, not {type(prompt).__name__}")
    return model.encode_chat(request.pop("messages")) if prompt is None else prompt

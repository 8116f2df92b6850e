"""Log-probabilities in OpenAI's two forms: entries for chats and responses, and a table for completions."""

import codecs
from collections.abc import Iterable
from itertools import accumulate

from ..decoding.generation import Candidate, Generation, Scored
from ..model import Model
from ..tables.forms import Thinking
from ..text.stream import text_of
from ..text.thinking import Thought, as_ascii
from .line import Json

Row = tuple[int, float | None, list[Candidate]]  # a token, its log-probability and the likeliest tokens


class Offsets:
    """Where each token starts, in the characters of their joined bytes."""

    def __init__(self, start: int, *, drops_space: bool = False) -> None:
        """With `drops_space`, the text lacks a space that the first token starts with."""
        self.end, self._utf8 = start, codecs.getincrementaldecoder("utf-8")("replace")
        self._dropped = b" " * drops_space

    @classmethod
    def of_reply(cls, model: Model, start: int, prompt: list[int], has_masks: bool) -> "Offsets":
        """SentencePiece drops the space that opens a text, as a reply to no more than a BOS does."""
        tokenizer = model.tokenizer
        opens_text = not has_masks and tuple(prompt) == tokenizer.opening_tokens
        word = tokenizer.backend.encode("a a", add_special_tokens=False).ids
        return cls(start, drops_space=opens_text and text_of(tokenizer.backend, word) != _spelled(model, word))

    def next(self, data: bytes) -> int:
        start = self.end
        self.end += len(self._utf8.decode(data.removeprefix(self._dropped)))
        self._dropped = b""
        return start


class AnswerRows:
    """Leaves out the rows of a thought's tokens, as they arrive."""

    def __init__(self, model: Model, thinking: Thinking | None) -> None:
        self._model, self._thought, self._held = model, Thought(thinking), list[Row]()

    def of(self, rows: Iterable[Row], is_last: bool) -> list[Row]:
        for row in rows:
            if self._thought.state != "answer":
                self._thought.push(as_ascii(self._model.token_bytes(row[0])))
            self._held.append(row)
            if self._thought.state in ("thinking", "after"):
                self._held.clear()
        if self._thought.state == "start" and not is_last:
            return []
        given, self._held = self._held, []
        return given


def rows_of(scored: Generation | Scored) -> list[Row]:
    """Empty if the log-probabilities were not asked for."""
    others = scored.top_logprobs or [[] for _ in scored.tokens]
    return list(zip(scored.tokens, scored.logprobs, others, strict=True)) if scored.logprobs else []


def entries(model: Model, rows: Iterable[Row]) -> list[Json]:
    def entry(data: bytes, logprob: float | None) -> Json:
        return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

    return [
        entry(model.token_bytes(token), logprob) | {"top_logprobs": [entry(*other[1:]) for other in others]}
        for token, logprob, others in rows
    ]


def table(model: Model, rows: Iterable[Row], offsets: Offsets) -> Json:
    columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, logprob, others in rows:
        data, top = model.token_bytes(token), dict[str, float | None]()
        for spelling, nats in (*(other[1:] for other in others), (data, logprob)):
            top.setdefault(_token_text(spelling), nats)  # of two tokens that read alike, the likelier
        row = _token_text(data), logprob, None if logprob is None else top, offsets.next(data)
        for column, value in zip(columns.values(), row, strict=True):
            column.append(value)
    return columns


def after_echo(model: Model, reply: Json, prompt: str, first: int, rest: Scored) -> Json:
    """The reply's table, after the rows of the prompt's `first` token and of the `rest`."""
    offsets, ids = Offsets(0), [first, *rest.tokens]
    echoed = table(model, [(first, None, []), *rows_of(rest)], offsets)
    added = offsets.end - len(prompt)  # by the tokenizer, before the text: often a BOS
    echoed["text_offset"] = [max(offset - added, 0) for offset in echoed["text_offset"]]
    # It may have added within the text too, as SentencePiece puts a space after each special token.
    if not _spelled(model, ids).endswith(prompt) and (encoding := model.tokenizer.backend.encode(prompt)).ids == ids:
        echoed["text_offset"] = list(accumulate((start for start, _ in encoding.offsets), max))
    return {name: echoed[name] + column for name, column in reply.items()}


def _spelled(model: Model, ids: list[int]) -> str:
    return b"".join(map(model.token_bytes, ids)).decode(errors="replace")


def _token_text(data: bytes) -> str:
    """As OpenAI writes it, so that two parts of characters never look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

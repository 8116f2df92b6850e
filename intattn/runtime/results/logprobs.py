"""Log-probabilities in OpenAI's two forms: entries for chats and responses, and a table for completions."""

import codecs
from collections.abc import Iterable

from ..decoding.generation import Candidate, Generation, Scored
from ..model import Model
from .line import Json

Row = tuple[int, float | None, list[Candidate]]  # a token, its log-probability and the likeliest tokens


class Offsets:
    """Where each token starts, in the characters of their joined bytes."""

    def __init__(self, start: int) -> None:
        self.end, self._utf8 = start, codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, data: bytes) -> int:
        start = self.end
        self.end += len(self._utf8.decode(data))
        return start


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
    offsets = Offsets(0)
    echoed = table(model, [(first, None, []), *rows_of(rest)], offsets)
    added = offsets.end - len(prompt)  # by the tokenizer, before the text: often a BOS
    echoed["text_offset"] = [max(offset - added, 0) for offset in echoed["text_offset"]]
    return {name: echoed[name] + column for name, column in reply.items()}


def _token_text(data: bytes) -> str:
    """As OpenAI writes it, so that two parts of characters never look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

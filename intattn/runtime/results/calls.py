"""A reply's calls as the pieces that a writer takes: either as they come, or whole at its end."""

import json
from collections.abc import Iterable, Iterator
from itertools import count

from ..decoding.generation import Generation
from ..text.calls.reading import Piece
from ..text.calls.writing import call_id
from .line import Json


def calls(result: Generation) -> list[Json]:
    """With their arguments as JSON text."""
    made = []
    for call in result.tool_calls or ():
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        made.append(call | {"function": call["function"] | {"arguments": arguments}})
    return made


def early_ids(prompt: list[int], seed: int) -> Iterator[str]:
    """For calls that are sent as they come, when the digest is not yet known."""
    stem = " ".join(map(str, [seed, *prompt]))
    return (call_id(f"{stem} {index}") for index in count())


class CallOrder:
    """With `ids`, calls keep their place among the pieces. Without, they are the result's, after all text."""

    def __init__(self, ids: Iterator[str] | None) -> None:
        self._is_early, self._ids = ids is not None, ids or iter(())

    def at_once(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [piece for piece in pieces if self._is_early or piece.kind in ("reasoning", "answer")]

    def at_the_end(self, result: Generation) -> Iterator[Piece]:
        for call in () if self._is_early else calls(result):
            self._ids, function = iter([call["id"]]), call["function"]
            yield from (
                Piece("call", function["name"]),
                Piece("arguments", function["arguments"]),
                Piece("call_end", ""),
            )

    def next_id(self) -> str:
        return next(self._ids)

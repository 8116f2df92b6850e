"""An encoder's body with a decoder's layers. Threads take turns, since its passes share the engine's caches."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...backend import Rows, empty_rows
from ..text.encoder_text import Tokenized
from .bert_body import no_embedding
from .engine import Engine
from .locks import fork_safe_lock

CALL_WORK = 1 << 36  # multiply-adds of one thread in one call, which Ctrl-C has to wait for
_TOKENS_A_THREAD = 128  # in a pass: enough to pay for reading the weights
_KEPT_BYTES = 64 << 20  # of the caches, between calls; and of the recurrent states of one pass


class _Piece(NamedTuple):
    """Of one text, in one pass."""

    text: int
    places: range  # of its tokens


class DecoderBody:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, fork_safe_lock()
        self._pass_tokens = _TOKENS_A_THREAD * engine.threads
        self._pass_texts = max(_KEPT_BYTES // max(engine.groups.states.page_bytes, 1), 1)
        self._layer_bytes = (engine.weight_bytes - engine.head_bytes) // engine.config.layers

    def rows(self, texts: Sequence[Tokenized], ranges: Sequence[range]) -> Rows:
        """Of all tokens, end to end and after the final norm. Only those in each text's range are written."""
        engine, lengths = self._engine, [len(text.tokens) for text in texts]
        if (word := max(max(text.tokens) for text in texts)) >= engine.config.vocab:
            raise no_embedding(f"token {word}")
        results, starts = empty_rows(sum(lengths), engine.config.hidden), [0, *accumulate(lengths)]
        ends_only = all(wanted.start == length - 1 for wanted, length in zip(ranges, lengths, strict=True))
        with self._lock:
            try:
                for pieces in self._passes(lengths):
                    hidden = self._run(pieces, texts, ends_only)
                    chosen = [place in ranges[text] for text, places in pieces for place in places]
                    normed = engine.forward.head_inputs(Rows(hidden.codes[chosen], hidden.scales[chosen]))
                    targets = starts[pieces[0].text] + pieces[0].places.start + np.flatnonzero(chosen)
                    results.codes[targets], results.scales[targets] = normed
            finally:
                for group in engine.groups.each if engine.groups.bytes_held > _KEPT_BYTES else ():
                    group.resize(0)
        return results

    def _passes(self, lengths: list[int]) -> Iterator[list[_Piece]]:
        """Short texts share a pass. A long one has several, unless its tokens must see those ahead."""
        pieces: list[_Piece] = []
        room = most = self._pass_tokens
        for text, length in enumerate(lengths):
            if pieces and (length > room or len(pieces) == self._pass_texts):
                yield pieces
                pieces, room = [], most
            if length <= most or self._engine.config.two_sided:
                pieces.append(_Piece(text, range(length)))
                room -= length
            else:
                count = -(-length // most)
                yield from ([_Piece(text, range(length * i // count, length * (i + 1) // count))] for i in range(count))
        if pieces:
            yield pieces

    def _run(self, pieces: list[_Piece], texts: Sequence[Tokenized], ends_only: bool) -> Rows:
        engine, layers = self._engine, self._engine.config.layers
        runs = [(texts[text].tokens[places.start : places.stop], places.start) for text, places in pieces]
        longest = max(len(texts[text].tokens) for text, _ in pieces)
        placement = engine.placer.fixed_placement(runs, longest)._replace(ends_only=ends_only)
        hidden = engine.forward.embed(placement.tokens)
        count = max(CALL_WORK * engine.threads // (len(placement.tokens) * self._layer_bytes), 1)
        for first in range(0, layers, count):
            engine.forward.run(hidden, placement, first, min(first + count, layers), engine.threads)
        return hidden

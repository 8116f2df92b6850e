"""`bench scaling`: whether a token or a request costs the same at ten times the depth, the reply or the queue.

The model is tiny and its window short, so that the runtime's own work is all there is to see. With full attention, a
token must also read every key before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ...runtime.architectures.config import Config, Rope
from ...runtime.engine.engine import Engine
from ...runtime.identity import Identity
from ...runtime.model import Model
from ...runtime.tables.limits import MAX_CONTEXT
from ...runtime.text.assets import TextAssets
from ..harness.report import Report
from ..harness.shapes import synthetic_tensors
from ..harness.timing import Contestant

_Work = tuple[Callable[[], object], int]  # a call, and the tokens or requests that it serves

FACTOR = 10
_SAMPLE_TOKENS = 256
_ENDLESS: dict[str, Any] = {"temperature": 1e6, "stop_tokens": ()}  # every byte is as likely, so most are undecodable
_CONFIG = Config(
    family="mistral", vocab=256, hidden=64, mlp=64, layers=1, heads=1, kv_heads=1, head_dim=64, context=MAX_CONTEXT,
    norm_eps=1e-6, ropes=(Rope(1e6),), layer_ropes=(0,), layer_windows=(15,), score_divisor=64,
)  # fmt: skip


def _byte_level() -> Tokenizer:
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _byte_fallback() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


class _Cases:
    """Each sets up its work at a given size, on a model of its own."""

    def __init__(self, tier: str) -> None:
        self._tier, self._rng = tier, np.random.default_rng(0)

    def fed_token(self, depth: int) -> _Work:
        sequence, tokens = self._model().sequence(), self._ids(_SAMPLE_TOKENS)
        sequence.feed(self._ids(depth))
        return lambda: [sequence.feed([token]) for token in tokens], _SAMPLE_TOKENS

    def generated_token(self, depth: int) -> _Work:
        batch = self._model().batch()
        stream = batch.add(self._ids(depth), max_tokens=MAX_CONTEXT, repetition_penalty=1.1, **_ENDLESS)
        while not stream.tokens:
            batch.step()
        return batch.step, 1

    def prompt_token(self, depth: int) -> _Work:
        model = self._model()
        return lambda: model.generate(self._ids(depth), max_tokens=1), depth

    def request_beside(self, depth: int) -> _Work:
        model = self._model()
        deep = model.sequence()
        deep.feed(self._ids(depth))
        return lambda: (deep, model.generate(self._ids(8), max_tokens=1)), 1  # the call keeps the sequence alive

    def streamed_token(self, tokenizer: Tokenizer, length: int) -> _Work:
        model = self._model(TextAssets(tokenizer.to_str()))
        return lambda: list(model.generate([1], max_tokens=length, stop="never said", stream=True, **_ENDLESS)), length

    def queued_request(self, length: int) -> _Work:
        def serve() -> None:
            batch = model.batch()
            while len(batch) < length:
                batch.add([1], max_tokens=1)
            while len(batch):
                batch.step()

        model = self._model()
        return serve, length

    def _model(self, text: TextAssets | None = None) -> Model:
        engine = Engine(_CONFIG, synthetic_tensors(_CONFIG), self._tier, 1)
        return Model(engine, text or TextAssets(), Identity("tiny", None, "0" * 64, None))

    def _ids(self, count: int) -> list[int]:
        return self._rng.integers(0, _CONFIG.vocab, count).tolist()


def run(report: Report, *, depth: int, length: int) -> None:
    """Each case at its size, and at FACTOR times that."""
    cases = _Cases(report.tier)
    for subject, case, size in (
        ("a fed token, by depth", cases.fed_token, depth),
        ("a generated token, by depth", cases.generated_token, depth),
        ("a prompt's token, by the prompt's length", cases.prompt_token, depth),
        ("a request, by another sequence's depth", cases.request_beside, depth),
        ("a streamed byte-level token, by the reply's length", partial(cases.streamed_token, _byte_level()), length),
        ("a streamed fallback byte, by the reply's length", partial(cases.streamed_token, _byte_fallback()), length),
        ("a request, by the queue's length", cases.queued_request, length),
    ):
        contestants = []
        for each in (size, FACTOR * size):
            call, work = case(each)
            contestants.append(Contestant(str(each), call, work=work))
        report.compare(subject, contestants)

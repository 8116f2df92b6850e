"""How far the integer engine is from the float32 pass. These statistics are floats: no engine result uses them."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...checks import integer
from ..decoding.sampling import log_probability
from ..engine.engine import LOGIT_SCALE
from ..engine.runner import Runner
from ..text.tokenizer import Tokenizer
from .float_model import FloatModel

_LOGITS_HELD = 1 << 22  # at a time, on each side
_MAX_ROWS = 256
_MAX_NATS = 700  # so that a perplexity stays finite, as JSON requires


class Accuracy(NamedTuple):
    tokens: int
    windows: int
    kl: float  # mean KL(float32 || integer) over every position, in nats
    top1_agreement: float
    perplexity: float  # of each token but a window's first, from the log-probabilities of `Model.score`
    float_perplexity: float
    window_kl: list[float]


class Perplexity(NamedTuple):
    tokens: int
    windows: int
    perplexity: float


def split_windows(tokenizer: Tokenizer, text: str, window: int, windows: int | None, context: int) -> list[list[int]]:
    """Consecutive runs of the text from its start, each opened as any text is (often by a BOS).

    A window has `window` tokens, its opening included. The last may be shorter.
    """
    opening = list(tokenizer.opening_tokens)
    integer(window, "window (which the model's context limits)", max(len(opening) + 1, 2), context)
    stride = window - len(opening)
    if windows is None:
        ids = tokenizer.encode(text)
    else:
        ids = tokenizer.encode_start(text, len(opening) + stride * integer(windows, "windows", 1, 2**31))
    runs = (opening + ids[start : start + stride] for start in range(len(opening), len(ids), stride))
    if not (scorable := [run for run in runs if len(run) > 1]):
        raise ValueError(f"the text must have at least 2 tokens, not {len(ids)}")
    return scorable


def perplexity_alone(runner: Runner, windows: Sequence[list[int]], progress: Callable[[int, int], None]) -> Perplexity:
    """The same number as `evaluate` gives, with no float weights."""
    total, done, loss = sum(map(len, windows)), 0, 0.0
    for ids in windows:
        rows = zip(runner.logit_rows(runner.checked_ids(ids[:-1], "the text")), ids[1:], strict=True)
        loss -= sum(log_probability(runner.backend, row, following) for row, following in rows)
        progress(done := done + len(ids), total)
    return Perplexity(total, len(windows), _perplexity(loss, total - len(windows)))


def _perplexity(nats: float, tokens: int) -> float:
    return float(np.exp(min(nats / tokens, _MAX_NATS)))


def evaluate(
    runner: Runner,
    reference: FloatModel,
    windows: Sequence[list[int]],
    progress: Callable[[int, int], None] | None = None,
) -> Accuracy:
    """Each window starts from an empty context."""
    rows = min(max(_LOGITS_HELD // runner.config.vocab, 1), _MAX_ROWS)
    total = sum(map(len, windows))
    done = agreed = 0
    loss = float_loss = 0.0  # the first adds multiples of LOGIT_SCALE, so it is exact in any order
    window_kl = []
    for ids in windows:
        kl = 0.0
        integer_rows = runner.logit_rows(runner.checked_ids(ids, "the text"))
        for index, floats in enumerate(reference.logit_chunks(ids, rows=rows)):
            if not np.isfinite(floats).all():
                raise ValueError("the float32 pass overflows on this model, so there is nothing to compare with")
            integers = np.array(list(islice(integer_rows, len(floats))))
            p, q = log_softmax(floats), log_softmax(integers * float(LOGIT_SCALE))
            kl += float(np.vdot(np.exp(p), p - q))
            agreed += int((floats.argmax(axis=1) == integers.argmax(axis=1)).sum())
            start = index * rows
            for row, following in enumerate(ids[start + 1 : start + 1 + rows]):
                loss -= log_probability(runner.backend, integers[row], following)
                float_loss -= p[row, following]
            done += len(floats)
            if progress:
                progress(done, total)
        window_kl.append(kl / len(ids))
    perplexity, float_perplexity = (_perplexity(nats, total - len(windows)) for nats in (loss, float_loss))
    mean_kl = float(np.average(window_kl, weights=[len(ids) for ids in windows]))
    return Accuracy(total, len(windows), mean_kl, agreed / total, perplexity, float_perplexity, window_kl)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

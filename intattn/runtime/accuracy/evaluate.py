"""How far the integer engine is from the float32 pass. These statistics are floats: no engine result uses them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...checks import integer
from ..engine.engine import LOGIT_SCALE, Engine
from ..engine.pages import as_tokens
from ..engine.runner import Runner
from .float_model import FloatModel

_LOGITS_HELD = 1 << 22  # at a time, on each side
_MAX_ROWS = 256


class Accuracy(NamedTuple):
    tokens: int
    windows: int
    kl: float  # mean KL(float32 || integer) over every position, in nats
    top1_agreement: float
    perplexity: float  # of each token but a window's first
    float_perplexity: float
    window_kl: list[float]


def split_windows(ids: Sequence[int], window: int, windows: int | None, context: int) -> list[np.ndarray]:
    """Consecutive runs of `window` tokens from the start. The last may be shorter."""
    integer(window, "window (which the model's context limits)", 2, context)
    if len(ids) < 2:
        raise ValueError(f"the text must have at least 2 tokens, not {len(ids)}")
    starts = range(0, len(ids) - 1, window)[: None if windows is None else integer(windows, "windows", 1, 2**31)]
    return [np.array(ids[start : start + window], np.int64) for start in starts]


def evaluate(
    engine: Engine,
    reference: FloatModel,
    windows: Sequence[np.ndarray],
    progress: Callable[[int, int], None] | None = None,
) -> Accuracy:
    """Each window starts from an empty context, and overwrites the engine's first pages."""
    rows = min(max(_LOGITS_HELD // engine.config.vocab, 1), _MAX_ROWS)
    total, done, agreed, losses, window_kl = sum(map(len, windows)), 0, 0, np.zeros(2), []
    for ids in windows:
        kl = 0.0
        chunks = zip(reference.logit_chunks(ids, rows=rows), _logit_chunks(engine, ids, rows), strict=True)
        for index, (floats, integers) in enumerate(chunks):
            if not np.isfinite(floats).all():
                raise ValueError("the float32 pass overflows on this model, so there is nothing to compare with")
            p, q = log_softmax(floats), log_softmax(integers * float(LOGIT_SCALE))
            kl += float(np.vdot(np.exp(p), p - q))
            agreed += int((floats.argmax(axis=1) == integers.argmax(axis=1)).sum())
            following = ids[index * rows + 1 :][:rows]
            losses -= [side[np.arange(len(following)), following].sum() for side in (q, p)]
            done += len(floats)
            if progress:
                progress(done, total)
        window_kl.append(kl / len(ids))
    perplexity, float_perplexity = np.exp(np.minimum(losses / (total - len(windows)), 700)).tolist()
    mean_kl = float(np.average(window_kl, weights=[len(ids) for ids in windows]))
    return Accuracy(total, len(windows), mean_kl, agreed / total, perplexity, float_perplexity, window_kl)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _logit_chunks(engine: Engine, ids: np.ndarray, rows: int) -> Iterator[np.ndarray]:
    logits = Runner(engine).logit_rows(as_tokens(ids.tolist()))
    while chunk := list(islice(logits, rows)):
        yield np.array(chunk)

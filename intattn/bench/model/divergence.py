"""Each engine's mean KL from the float32 pass, over the same tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...backend import Array
from ...runtime.accuracy.evaluate import log_softmax, split_windows
from ...runtime.accuracy.float_model import FloatModel
from ...runtime.sources.checkpoint import Checkpoint
from ...runtime.text.tokenizer import Tokenizer
from ..harness.remote import RemoteError
from ..harness.report import Report
from ..harness.texts import python_manual
from ..harness.timing import wait_until_idle

_ROWS = 32  # in float64 at a time


class Sample(NamedTuple):
    """The tokens to compare on, as `intattn eval` cuts them."""

    text: str | None  # None is Python's manual
    window: int
    windows: int

    def split(self, checkpoint: Checkpoint) -> list[list[int]]:
        text = python_manual() if self.text is None else self.text
        context = checkpoint.config.context
        return split_windows(Tokenizer(checkpoint.text_assets), text, min(self.window, context), self.windows, context)


def total_kl(floats: Array, logits: Array) -> float:
    """KL(float32 || engine) in nats, summed over the rows."""
    total = 0.0
    for start in range(0, len(floats), _ROWS):
        p, q = (log_softmax(x[start : start + _ROWS]) for x in (floats, logits))
        total += float(np.vdot(np.exp(p), p - q))
    return total


def mean_kl(
    report: Report,
    checkpoint: Checkpoint,
    windows: Sequence[list[int]],
    engines: Mapping[str, Callable[[list[int]], Array]],
) -> dict[str, float]:
    """`engines` give a window's logits in nats. One that cannot is left out, and the report is told why."""
    reference, totals = FloatModel(checkpoint), dict.fromkeys(engines, 0.0)
    for number, ids in enumerate(windows, 1):
        report.progress(f"KL from float32: window {number} of {len(windows)}")
        floats = reference.logits(ids)
        for name in list(totals):
            try:
                totals[name] += total_kl(floats, engines[name](ids))
                if not np.isfinite(totals[name]):
                    raise ValueError("its logits, or the float32 pass's, are not finite")
            except (ValueError, RemoteError) as reason:
                report.skipped[f"KL of {name}"] = str(reason)
                del totals[name]
    wait_until_idle()  # BLAS's threads spin too
    return {name: total / sum(map(len, windows)) for name, total in totals.items()}

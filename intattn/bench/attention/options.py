"""`bench attention --parts options`: what a mask, a softcap and `wide` cost, and what threads gain on one KV head."""

import numpy as np

from ..harness.report import Report
from .cases import at_shape
from .entrants import ours


def run(report: Report, shape: str, tokens: int, keys: int) -> None:
    prefill, decode = at_shape(shape, [tokens], [keys])
    plain = prefill.problem()
    shown = np.arange(tokens) >= min(
        7, tokens - 1
    )  # few keys are hidden, so that skipping them cannot pay for the mask
    problems = {
        "plain": plain,
        "padding mask": plain._replace(mask=shown),
        "float padding mask": plain._replace(mask=np.where(shown, 0, -1e9).astype(np.float32)),
        "softcap": plain._replace(softcap=50.0),
    }
    report.compare(prefill.name, [ours(report, name, problem) for name, problem in problems.items()])
    for case in (prefill, decode):
        precisions = [
            ours(report, name, case.problem(), cached=case.cached, precision=name) for name in ("int8", "wide")
        ]
        report.compare(case.name, precisions)
    if report.threads > 1:
        single = decode._replace(group=decode.heads).problem()
        counts = {"1 thread": 1, f"{report.threads} threads": report.threads}
        threaded = [ours(report, name, single, cached=True, threads=count) for name, count in counts.items()]
        report.compare(f"{decode.name}, one KV head", threaded)
    else:
        report.skipped["one KV head on all threads"] = "this run has one thread"

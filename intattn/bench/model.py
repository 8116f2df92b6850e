"""`bench model`: prefill and decode by depth beside llama.cpp, where the time goes, and how near the limits it is."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from . import limits, serving, threads
from .model_peers import Peer, start_peers
from .ours import Metered, Ours, Source
from .report import OURS, Record, Report
from .session import CHUNK
from .timing import Contestant

DECODE_TOKENS = 8  # in one sample
_SPEED = "One token. A peer's ratio is its time over ours; our row has that of the fastest peer"
_LIMITS = "Our share of the multiply-add peak (whole, and within two stages) and of the memory bandwidth"


class Case(NamedTuple):
    kind: str
    depth: int
    tokens: int
    chunk: int


def cases(depths: Sequence[int], tokens: int) -> list[Case]:
    """A decode on an empty cache, then a prefill at each depth and a decode after it: no context is filled twice."""
    found = [Case("decode", 0, DECODE_TOKENS, 1)]
    for depth in sorted(set(depths)):
        found += [Case("prefill", depth, tokens, CHUNK), Case("decode", depth + tokens, DECODE_TOKENS, 1)]
    return found


def limit_shares(
    need: limits.Demand, weight_bytes: int | None, seconds: float, stages: dict[str, float], peak: limits.Limits
) -> Record:
    """`weight_bytes` is None for a prefill, which reads the weights once for many tokens."""
    possible = seconds * peak.multiply_adds
    read = None if weight_bytes is None else (weight_bytes + need.cache_bytes) / seconds / peak.bytes_read
    return {
        "peak_share": (need.linear + need.attention + need.head) / possible,
        "linear_peak_share": need.linear / (possible * stages["linear"]),
        "attention_peak_share": need.attention / (possible * stages["attention"]),
        "bandwidth_share": read,
        "peak_G_per_second": peak.multiply_adds / 1e9,
        "bandwidth_GB_per_second": peak.bytes_read / 1e9,
    }


def _time_case(report: Report, ours: Ours, peers: list[Peer], case: Case) -> None:
    kind, depth, tokens, chunk = case
    advance = Metered(ours.engine, partial(ours.advance, tokens, chunk))
    contestants = [Contestant(OURS, advance, report.tier, tokens, before=partial(ours.seek, depth))]
    contestants += [peer.contestant(depth, tokens, chunk) for peer in peers]
    filling = depth > ours.length
    for contestant in contestants:
        if filling:
            report.progress(f"Filling a context of {depth} tokens: {contestant.name} ({contestant.setting})")
        for prepare in filter(None, (contestant.before, contestant.after)):
            prepare()
    probes = limits.probes(ours.engine)
    timings = report.race(f"{kind} at depth {depth}", contestants + probes)
    peak = limits.Limits(*(1 / timings.pop(probe.name).seconds for probe in probes))

    label = {"model": ours.label, "case": kind, "depth": depth}
    report.standings(report.table("model", _SPEED), label, timings)
    seconds, shares = timings[OURS].seconds, advance.shares()
    stages = {f"{stage}_ms": 1e3 * seconds * share for stage, share in shares.items()}
    report.table("stages", "Where a token's time goes").rows.append(label | stages)
    need = limits.demand(ours.engine.config, depth, tokens, chunk)
    weight_bytes = ours.engine.weight_bytes if kind == "decode" else None
    report.table("limits", _LIMITS).rows.append(label | limit_shares(need, weight_bytes, seconds, shares, peak))


def run(
    report: Report, source: Source, *, tokens: int, depths: Sequence[int], peers: Sequence[str], parts: Sequence[str]
) -> None:
    report.progress(f"Loading {source.name}")
    ours = Ours(source, report.tier, report.threads)
    room = max(max(depths) + tokens + DECODE_TOKENS, min(tokens, serving.RECEIPT_TOKENS) + 2 * serving.BATCH)
    if room > (context := ours.engine.config.context):
        raise ValueError(f"--depths and --lengths need a context of {room} tokens, but the model has {context}")
    if "speed" in parts:
        with ExitStack() as stack:
            started = start_peers(report, stack, source, ours, peers, room)
            for case in cases(depths, tokens):
                _time_case(report, ours, started, case)
    if "serving" in parts:
        serving.run(report, ours, tokens)
    if "threads" in parts:
        threads.run(report, source, ours, tokens, DECODE_TOKENS)

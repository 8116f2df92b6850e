"""`bench model`: prefill and decode by depth beside the peers, where the time goes, and how near the limits it is."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from ..runtime.config import Weights
from ..runtime.loading import converted_file, load
from . import divergence, formats, limits, serving, speculation, threads
from .model_peers import KINDS, Peer, model_files, start_peers
from .ours import Metered, Ours, Source
from .report import OURS, Record, Report
from .session import CHUNK
from .shapes import SHAPES
from .timing import Contestant, Timing, wait_until_idle

DECODE_TOKENS = 8  # in one sample
_SPEED = (
    "One token. A peer's ratio is its time over ours; "
    "our row has that of the fastest peer in a prefill, and of the fastest 8-bit peer in a decode"
)
_LEAD = "Our speed over the fastest peer of any precision, and over the fastest with 8-bit weights"
_ACCURACY = "Mean KL from the float32 pass, in nats, over the same tokens"
_LIMITS = "Our share of the multiply-add peak (whole, and within two stages) and of the memory bandwidth"


class Case(NamedTuple):
    kind: str
    depth: int
    tokens: int
    chunk: int


class Plan(NamedTuple):
    lengths: Sequence[int]  # of the prefills
    depths: Sequence[int]
    parts: Sequence[str]
    peers: Sequence[str] = ()
    one_setting: bool = False
    sample: divergence.Sample | None = None  # None skips KL
    weights: Sequence[Weights] = ()  # our other formats to race
    draft: str | None = None
    replies: speculation.Replies = speculation.Replies(48)


def cases(depths: Sequence[int], lengths: Sequence[int]) -> list[Case]:
    """A decode on an empty cache, each prefill at each depth, and a decode after the longest: none fills twice."""
    found = [Case("decode", 0, DECODE_TOKENS, 1)]
    for depth in sorted(set(depths)):
        found += [Case("prefill", depth, tokens, CHUNK) for tokens in sorted(lengths)]
        found.append(Case("decode", depth + max(lengths), DECODE_TOKENS, 1))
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


def _windows(report: Report, source: Source, sample: divergence.Sample | None) -> list[list[int]]:
    try:
        return sample.split(source.checkpoint()) if sample else []
    except ValueError as reason:
        if sample and sample.text is not None:  # it was asked for by name
            raise ValueError(f"--text cannot be used: {reason}") from None
        report.skipped["KL"] = str(reason)
        return []


def _accuracy(
    report: Report, source: Source, ours: Ours, fitted: dict[str, Ours], peers: list[Peer], windows: list[list[int]]
) -> dict[str, float]:
    """Each peer in the first of its settings that works."""
    usual: dict[str, Peer] = {}
    for peer in peers:
        usual.setdefault(peer.name, peer)
    engines = {OURS: ours.logits} | {name: other.logits for name, other in (fitted | usual).items()}
    kl = divergence.mean_kl(report, source.checkpoint(), windows, engines)
    for name in engines:
        row = {"model": ours.label, "engine": name, "setting": usual[name].setting if name in usual else report.tier}
        report.table("accuracy", _ACCURACY).rows.append(row | {"tokens": sum(map(len, windows)), "kl": kl.get(name)})
    return kl


def record_speeds(report: Report, label: Record, timings: dict[str, Timing], kl: dict[str, float]) -> None:
    peers = [name for name in timings if name != OURS]
    bytewide = [name for name in peers if KINDS[name].bits == 8]
    # A decode is bound by the bytes of the weights, so 4-bit peers are in another class.
    unranked = set(peers) - set(bytewide) if label["case"] == "decode" else set()
    table = report.table("model", _SPEED)
    title = "{model} {case} of {tokens} at {depth}" if label["case"] == "prefill" else "{model} {case} at {depth}"
    report.standings(table, label, timings, unranked=unranked, title=title.format(**label))
    for row in table.rows[-len(timings) :]:
        row |= {"weights": KINDS[row["engine"]].weights if row["engine"] in peers else "int8"}
        if kl:
            row["kl"] = kl.get(row["engine"])
    if not peers:
        return
    lead = label | {"per_second": 1 / timings[OURS].seconds}
    for column, names in (("any", peers), ("8_bit", bytewide)):
        best = min(names, key=lambda name: timings[name].seconds, default=None)
        lead[f"fastest_{column}"] = best
        lead[f"{column}_ratio"] = timings[best].seconds / timings[OURS].seconds if best else None
    report.table("lead", _LEAD).rows.append(lead)


def _time_case(
    report: Report, ours: Ours, fitted: dict[str, Ours], peers: list[Peer], case: Case, kl: dict[str, float]
) -> None:
    kind, depth, tokens, chunk = case
    advance = Metered(ours.engine, partial(ours.advance, tokens, chunk))
    seek = partial(ours.seek, depth)
    contestants = [Contestant(OURS, advance, report.tier, tokens, before=seek, after=wait_until_idle)]
    for name, other in fitted.items():
        run, before = partial(other.advance, tokens, chunk), partial(other.seek, depth)
        contestants.append(Contestant(name, run, report.tier, tokens, before=before, after=wait_until_idle))
    contestants += [peer.contestant(depth, tokens, chunk) for peer in peers]
    filling = depth > ours.length
    for contestant in contestants:
        if filling:
            report.progress(f"Filling a context of {depth} tokens: {contestant.name} ({contestant.setting})")
        for prepare in filter(None, (contestant.before, contestant.after)):
            prepare()
    probes = limits.probes(ours.engine)
    timings = report.race(f"{kind} of {tokens} at depth {depth}", contestants + probes)
    peak = limits.Limits(*(1 / timings.pop(probe.name).seconds for probe in probes))

    label = {"model": ours.label, "case": kind, "depth": depth, "tokens": tokens}
    if fitted:
        formats.record(report, label, {OURS: ours} | fitted, timings, kl)
    record_speeds(report, label, {name: timing for name, timing in timings.items() if name not in fitted}, kl)
    seconds, shares = timings[OURS].seconds, advance.shares()
    stages = {f"{stage}_ms": 1e3 * seconds * share for stage, share in shares.items()}
    report.table("stages", "Where a token's time goes").rows.append(label | stages)
    need = limits.demand(ours.engine.config, depth, tokens, chunk)
    weight_bytes = ours.engine.weight_bytes if kind == "decode" else None
    report.table("limits", _LIMITS).rows.append(label | limit_shares(need, weight_bytes, seconds, shares, peak))


def _beside_peers(report: Report, source: Source, ours: Ours, fitted: dict[str, Ours], plan: Plan, room: int) -> None:
    windows = _windows(report, source, plan.sample)
    files = model_files(report, source, plan.peers)  # all before any peer starts, since converting takes much memory
    with ExitStack() as stack:
        peers = start_peers(report, stack, ours, files, max([room, *map(len, windows)]), one_setting=plan.one_setting)
        kl = _accuracy(report, source, ours, fitted, peers, windows) if windows else {}
        peers = [peer for peer in peers if peer.process.is_alive()]
        for case in cases(plan.depths, plan.lengths) if "speed" in plan.parts else ():
            _time_case(report, ours, fitted, peers, case, kl)


def _fitted(report: Report, source: Source, formats: Sequence[Weights]) -> dict[str, Ours]:
    if formats and source.name not in SHAPES and converted_file(source.name):
        report.skipped["other formats"] = f"they need a float checkpoint, which {source.name} is not"
        return {}
    return {f"{OURS} {weights}": Ours(source, report.tier, report.threads, weights) for weights in formats}


def _speculation(report: Report, source: Source, contestants: list[Ours], plan: Plan) -> None:
    draft = None if plan.draft is None else load(plan.draft, tier=report.tier, threads=report.threads)
    for ours in contestants:
        drafted = draft and Ours(source, report.tier, report.threads, ours.engine.config.weights, draft).model
        speculation.run(report, ours.label, ours.model, drafted, plan.replies)


def run(report: Report, source: Source, plan: Plan) -> None:
    report.progress(f"Loading {source.name}")
    ours, tokens, parts = Ours(source, report.tier, report.threads), max(plan.lengths), plan.parts
    room = max(max(plan.depths) + tokens + DECODE_TOKENS, min(tokens, serving.RECEIPT_TOKENS) + 2 * serving.BATCH)
    if room > (context := ours.engine.config.context):
        raise ValueError(f"--depths and --lengths need a context of {room} tokens, but the model has {context}")
    fitted = _fitted(report, source, plan.weights if {"speed", "accuracy", "speculation"} & set(parts) else ())
    if "speed" in parts or "accuracy" in parts:
        _beside_peers(report, source, ours, fitted, plan, room)
    if "speculation" in parts:
        _speculation(report, source, [ours, *fitted.values()], plan)
    if "serving" in parts:
        serving.run(report, ours, tokens)
    if "threads" in parts:
        threads.run(report, source, ours, tokens, DECODE_TOKENS)

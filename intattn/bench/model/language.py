"""`bench model`: prefill and decode by depth beside the peers, where the time goes, and how near the limits it is."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from ...runtime.architectures.config import Weights
from ...runtime.loading.loader import load
from ...runtime.loading.places import converted_file
from ..harness.limits import multiply_probe, read_probe
from ..harness.report import FAST, OURS, Report
from ..harness.session import CHUNK
from ..harness.shapes import SHAPES
from ..harness.timing import Contestant, wait_until_idle
from . import divergence, footprint, overheads, speculation, tables, threads
from .demand import Limits
from .entrants import Peer, model_files, start_peers
from .ours import Metered, Ours, Source

DECODE_TOKENS = 8  # in one sample
_ACCURACY = "Mean KL from the float32 pass, in nats, over the same tokens"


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
    fast: bool = False  # whether to race that precision too
    draft: str | None = None
    replies: speculation.Replies = speculation.Replies(48)


def cases(depths: Sequence[int], lengths: Sequence[int]) -> list[Case]:
    """A decode on an empty cache, each prefill at each depth, and a decode after the longest: none fills twice."""
    found = [Case("decode", 0, DECODE_TOKENS, 1)]
    for depth in sorted(set(depths)):
        found += [Case("prefill", depth, tokens, CHUNK) for tokens in sorted(lengths)]
        found.append(Case("decode", depth + max(lengths), DECODE_TOKENS, 1))
    return found


def _windows(report: Report, source: Source, sample: divergence.Sample | None) -> list[list[int]]:
    try:
        return sample.split(source.checkpoint()) if sample else []
    except ValueError as reason:
        if sample and sample.text is not None:  # it was asked for by name
            raise ValueError(f"--text cannot be used: {reason}") from None
        report.skipped["KL"] = str(reason)
        return []


def _accuracy(
    report: Report, source: Source, variants: dict[str, Ours], peers: list[Peer], windows: list[list[int]]
) -> dict[str, float]:
    """Each peer in the first of its settings that works."""
    usual: dict[str, Peer] = {}
    for peer in peers:
        usual.setdefault(peer.name, peer)
    engines = {name: engine.logits for name, engine in (variants | usual).items()}
    kl = divergence.mean_kl(report, source.checkpoint(), windows, engines)
    for name in engines:
        row = {
            "model": variants[OURS].label,
            "engine": name,
            "setting": usual[name].setting if name in usual else report.tier,
        }
        report.table("accuracy", _ACCURACY).rows.append(row | {"tokens": sum(map(len, windows)), "kl": kl.get(name)})
    return kl


def _time_case(report: Report, variants: dict[str, Ours], peers: list[Peer], case: Case, kl: dict[str, float]) -> None:
    (kind, depth, tokens, chunk), default = case, variants[OURS]
    meters = {name: Metered(ours.engine, partial(ours.advance, tokens, chunk)) for name, ours in variants.items()}
    contestants = [
        Contestant(name, meters[name], report.tier, tokens, before=partial(ours.seek, depth), after=wait_until_idle)
        for name, ours in variants.items()
    ]
    contestants += [peer.contestant(depth, tokens, chunk) for peer in peers]
    filling = depth > default.length
    for contestant in contestants:
        if filling:
            report.progress(f"Filling a context of {depth} tokens: {contestant.name} ({contestant.setting})")
        for prepare in filter(None, (contestant.before, contestant.after)):
            prepare()
    machine = report.tier, report.threads
    probes = [multiply_probe(*machine), read_probe(*machine, default.engine.weight_bytes)]
    timings = report.race(f"{kind} of {tokens} at depth {depth}", contestants + probes)
    peak = Limits(*(1 / timings.pop(probe.name).seconds for probe in probes))

    label = {"model": default.label, "case": kind, "depth": depth, "tokens": tokens}
    tables.record_speeds(report, label, variants, timings, kl)
    for name, ours in variants.items():
        tables.record_costs(
            report, label | {"engine": name}, ours.engine, chunk, timings[name].seconds, meters[name].shares(), peak
        )


def _beside_peers(report: Report, source: Source, variants: dict[str, Ours], plan: Plan, room: int) -> None:
    windows = _windows(report, source, plan.sample)
    files = model_files(report, source, plan.peers)  # all before any peer starts, since converting takes much memory
    with ExitStack() as stack:
        room = max([room, *map(len, windows)])
        peers = start_peers(report, stack, variants[OURS], files, room, one_setting=plan.one_setting)
        kl = _accuracy(report, source, variants, peers, windows) if windows else {}
        peers = [peer for peer in peers if peer.process.is_alive()]
        for case in cases(plan.depths, plan.lengths) if "speed" in plan.parts else ():
            _time_case(report, variants, peers, case, kl)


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
    room = max(max(plan.depths) + tokens + DECODE_TOKENS, min(tokens, overheads.RECEIPT_TOKENS) + 2 * overheads.BATCH)
    if room > (context := ours.engine.config.context):
        raise ValueError(f"--depths and --lengths need a context of {room} tokens, but the model has {context}")
    fitted = _fitted(report, source, plan.weights if {"speed", "accuracy", "speculation"} & set(parts) else ())
    is_other = plan.fast and ours.engine.precision != "fast"
    if "speed" in parts or "accuracy" in parts:
        fast = {FAST: Ours(source, report.tier, report.threads, precision="fast")} if is_other else {}
        _beside_peers(report, source, {OURS: ours} | fast | fitted, plan, room)
    if "memory" in parts:
        footprint.run(report, source, ours, is_other, plan.peers, tokens)
    if "speculation" in parts:
        _speculation(report, source, [ours, *fitted.values()], plan)
    if "serving" in parts:
        overheads.run(report, ours, tokens)
    if "threads" in parts:
        threads.run(report, source, ours, tokens, DECODE_TOKENS)

"""The tables that one race of `bench model` fills."""

from ...runtime.engine.engine import Engine
from ..harness.report import OURS, STANDINGS, Record, Report
from ..harness.timing import Timing
from ..peers.decoder_kinds import KINDS
from .demand import Limits, demand, limit_shares
from .ours import Ours

_SPEED = f"One token. {STANDINGS}, which in a decode must have 8-bit weights"
_VARIANTS = "Our variants: the bytes that a token reads, and speed over the default and over the fastest peers"
_LIMITS = "Our share of the multiply-add peak (whole, and within two stages) and of the memory bandwidth"


def record_speeds(
    report: Report, label: Record, variants: dict[str, Ours], timings: dict[str, Timing], kl: dict[str, float]
) -> None:
    peers = {name: KINDS[name] for name in timings if name not in variants}
    weights = {name: ours.engine.config.weights for name, ours in variants.items()} | {
        n: k.weights for n, k in peers.items()
    }
    is_decode, table = label["case"] == "decode", report.table("model", _SPEED)
    # A decode is bound by the bytes of the weights, so 4-bit peers are in another class.
    unranked = [name for name, kind in peers.items() if is_decode and kind.bits != 8]
    title = "{model} {case} at {depth}" if is_decode else "{model} {case} of {tokens} at {depth}"
    report.standings(table, label, timings, unranked=unranked, title=title.format(**label))
    for row in table.rows[-len(timings) :]:
        row |= {"weights": weights[row["engine"]]} | ({"kl": kl.get(row["engine"])} if kl else {})
    if is_decode and not label["depth"]:
        for name in timings.keys() & kl.keys():
            shown = name if name in variants else f"{name.partition('-')[0]} {weights[name]}"
            table.points[shown] = 1 / timings[name].seconds, kl[name]
    for name, ours in variants.items():
        seconds = timings[name].seconds
        row = {"engine": name, "MB": ours.engine.weight_bytes / 1e6, "per_second": 1 / seconds}
        row["default_ratio"] = timings[OURS].seconds / seconds
        for bits in (8, 4):
            times = [timings[peer].seconds for peer, kind in peers.items() if kind.bits == bits]
            row[f"{bits}_bit_ratio"] = min(times) / seconds if times else None
        report.table("variants", _VARIANTS).rows.append(label | row)


def record_costs(
    report: Report, label: Record, engine: Engine, chunk: int, seconds: float, shares: dict[str, float], peak: Limits
) -> None:
    """`seconds` are one token's, and `shares` each stage's part of them."""
    stages = {f"{stage}_ms": 1e3 * seconds * share for stage, share in shares.items()}
    report.table("stages", "Where a token's time goes").rows.append(label | stages)
    need = demand(engine.config, label["depth"], label["tokens"], chunk)
    weight_bytes = engine.weight_bytes if label["case"] == "decode" else None
    report.table("limits", _LIMITS).rows.append(label | limit_shares(need, weight_bytes, seconds, shares, peak))

"""Our weight formats beside each other, and beside the peers with 4-bit weights."""

from .model_peers import KINDS
from .ours import Ours
from .report import OURS, Record, Report
from .timing import Timing

_TITLE = "Our weight formats: the bytes that a token reads, and speed over the first and over the fastest 4-bit peer"


def record(
    report: Report, label: Record, ours: dict[str, Ours], timings: dict[str, Timing], kl: dict[str, float]
) -> None:
    table = report.table("formats", _TITLE)
    four_bit = [timing.seconds for name, timing in timings.items() if name not in ours and KINDS[name].bits == 4]
    for name, contestant in ours.items():
        seconds, engine = timings[name].seconds, contestant.engine
        row: Record = {"weights": engine.config.weights, "MB": engine.weight_bytes / 1e6, "per_second": 1 / seconds}
        row["own_ratio"] = timings[OURS].seconds / seconds
        row["4_bit_ratio"] = min(four_bit) / seconds if four_bit else None
        table.rows.append(label | row | ({"kl": kl.get(name)} if kl else {}) | {"settled": timings[name].settled})
    if label["case"] == "decode" and not label["depth"]:
        names = {name: f"{OURS} {contestant.engine.config.weights}" for name, contestant in ours.items()}
        for name in timings.keys() & kl.keys():
            shown = names.get(name) or f"{name.partition('-')[0]} {KINDS[name].weights}"
            table.points[shown] = 1 / timings[name].seconds, kl[name]

"""A report's ratios as a picture."""

from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

from .render import heading
from .report import Report, is_ours

Bars = dict[str, dict[str, float]]  # by label, then by series


def _series(groups: Bars) -> list[str]:
    return list(dict.fromkeys(name for bars in groups.values() for name in bars))


def _grouped_bars(groups: Bars, baseline: str, axes: Any) -> None:
    series = _series(groups)
    for index, name in enumerate(series):
        offset = (index - (len(series) - 1) / 2) / (len(series) + 1)
        speeds = {place + offset: bars[name] for place, bars in enumerate(groups.values()) if name in bars}
        drawn = axes.barh(list(speeds), list(speeds.values()), 1 / (len(series) + 1), label=name)
        axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlabel(f"speed relative to {baseline} (longer is faster)")
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.figure.legend(loc="outside lower center", ncols=min(len(series), 4), frameon=False)


def _trade_off(points: dict[str, tuple[float, float]], axes: Any) -> None:
    for place, (name, (speed, kl)) in enumerate(sorted(points.items(), key=lambda point: point[1][1])):
        colour, marker = ("tab:blue", "o") if is_ours(name) else ("tab:gray", "s")
        axes.scatter(speed, kl, color=colour, marker=marker)
        offset = (0, 6 if place % 2 else -12)  # neighbours' labels take turns above and below
        axes.annotate(name, (speed, kl), xytext=offset, textcoords="offset points", fontsize=8, ha="center")
    axes.set_yscale("log")
    axes.margins(y=0.12)
    axes.set_xlim(0, 1.2 * max(speed for speed, _ in points.values()))
    axes.set_xlabel("tokens a second, decoding from an empty context")
    axes.set_ylabel("mean KL from float32 (lower is closer)")


def plot(report: Report, file: BinaryIO, file_format: str) -> None:
    """A panel for each of the tables' points, leads and bars."""
    from matplotlib.figure import Figure

    leads = {label: bars for table in report.tables.values() for label, bars in table.leads.items()}
    groups = {label: bars for table in report.tables.values() for label, bars in table.bars.items()}
    panels: list[tuple[float, Callable[[Any], None]]] = []  # each with its height in inches
    if points := {name: point for table in report.tables.values() for name, point in table.points.items()}:
        panels.append((3.6, partial(_trade_off, points)))
    for bars, baseline in (
        (leads, "the fastest peer"),
        (groups, "scalar" if report.benchmark == "sites" else "intattn"),
    ):
        if bars:
            panels.append((0.5 + 0.14 * len(bars) * (len(_series(bars)) + 1), partial(_grouped_bars, bars, baseline)))
    if not panels:
        raise ValueError("--plot has nothing to draw: no peer ran")
    heights = [height for height, _ in panels]
    figure = Figure(figsize=(9, 1.1 + sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (_, draw) in zip(column, panels, strict=True):
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(heading(report), fontsize=10)
    figure.savefig(file, format=file_format)

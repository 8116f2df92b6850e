"""A report's ratios as a picture."""

from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

from .render import heading
from .report import OURS, Report


def _grouped_bars(groups: dict[str, dict[str, float]], series: list[str], baseline: str, axes: Any) -> None:
    for index, name in enumerate(series):
        offset = (index - (len(series) - 1) / 2) / (len(series) + 1)
        speeds = {place + offset: bars[name] for place, bars in enumerate(groups.values()) if name in bars}
        drawn = axes.barh(list(speeds), list(speeds.values()), 1 / (len(series) + 1), label=name)
        axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlabel(f"speed relative to {baseline} (longer is faster)")
    axes.figure.legend(loc="outside lower center", ncols=min(len(series), 4), frameon=False)


def _lead_bars(leads: dict[str, float], axes: Any) -> None:
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in leads.values()]
    drawn = axes.barh(list(leads), list(leads.values()), 0.7, color=colours)
    axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_ylim(len(leads) - 0.5, -0.5)
    axes.set_xlim(0, 1.1 * max(1, *leads.values()))
    axes.set_xlabel("intattn's speed over the faster float32 peer")


def _trade_off(points: dict[str, tuple[float, float]], axes: Any) -> None:
    for place, (name, (speed, kl)) in enumerate(sorted(points.items(), key=lambda point: point[1][1])):
        is_ours = name.startswith(OURS)
        axes.scatter(speed, kl, color="tab:blue" if is_ours else "tab:gray", marker="o" if is_ours else "s")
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

    leads = {label: ratio for table in report.tables.values() for label, ratio in table.leads.items()}
    groups = {label: bars for table in report.tables.values() for label, bars in table.bars.items()}
    series = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    panels: list[tuple[float, Callable[[Any], None]]] = []  # each with its height in inches
    if points := {name: point for table in report.tables.values() for name, point in table.points.items()}:
        panels.append((3.6, partial(_trade_off, points)))
    if leads:
        panels.append((0.27 * len(leads), partial(_lead_bars, leads)))
    if groups:
        baseline = "scalar" if report.benchmark == "sites" else "intattn"
        height = 0.5 + 0.17 * len(groups) * (len(series) + 1)
        panels.append((height, partial(_grouped_bars, groups, series, baseline)))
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

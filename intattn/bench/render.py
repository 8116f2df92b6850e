"""A report as tables on the terminal, or as a plot."""

from typing import BinaryIO

from .report import Report


def _cell(column: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if column.endswith("share"):
        return f"{value:.1%}"
    if column.endswith("ratio"):
        return f"{value:.2f}x"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _heading(report: Report) -> str:
    return ", ".join(f"{name}: {value}" for name, value in report.machine().items())


def print_tables(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(_heading(report))
    for table in report.tables.values():
        columns = list(dict.fromkeys(column for row in table.rows for column in row))
        grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in columns:
            is_text = any(isinstance(row.get(column), str) for row in table.rows)
            grid.add_column(column.replace("_", "\n"), justify="left" if is_text else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*(_cell(column, row.get(column)) for column in columns))
        console.print(f"\n{table.title}", style="bold")
        console.print(grid)
    for name, reason in report.skipped.items():
        console.print(f"skipped {name}: {reason}")


def plot(report: Report, file: BinaryIO, file_format: str) -> None:
    """Grouped bars of relative speed, one group a case."""
    from matplotlib.figure import Figure

    groups = {label: bars for table in report.tables.values() for label, bars in table.bars.items()}
    series = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    figure = Figure(figsize=(9, 1.6 + 0.17 * len(groups) * (len(series) + 1)), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(series):
        offset = (index - (len(series) - 1) / 2) / (len(series) + 1)
        speeds = {place + offset: bars[name] for place, bars in enumerate(groups.values()) if name in bars}
        drawn = axes.barh(list(speeds), list(speeds.values()), 1 / (len(series) + 1), label=name)
        axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlabel(f"speed relative to {'scalar' if report.benchmark == 'sites' else 'intattn'} (longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_heading(report), fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(file, format=file_format)

"""A report as tables on the terminal."""

from .report import Report


def _cell(column: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None and column == "kl":
        return "absent"
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if column.endswith("share"):
        return f"{value:.1%}"
    if column == "error":
        return f"{value:.2%}" if value >= 1e-4 else f"{value:.0e}"
    if column.endswith(("cosine", "correlation")):
        return f"{value:.5f}"
    if column.endswith("ratio"):
        return f"{value:.2f}x"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(report: Report) -> str:
    return ", ".join(f"{name}: {value}" for name, value in report.machine().items())


def print_tables(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(heading(report))
    for table in report.tables.values():
        longest_first = sorted(table.rows, key=len, reverse=True)  # so that an optional column keeps its place
        columns = list(dict.fromkeys(column for row in longest_first for column in row))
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

"""The records of a CSV or TSV file with a header, taken as its lines arrive."""

import csv
from collections.abc import Iterator
from itertools import chain

DELIMITERS = ",\t;|"


def columns_of(header: str, delimiter: str) -> list[str]:
    try:
        return [name.strip() for name in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # a name past the library's limit of size
        return [header]


def place_of(name: str, columns: list[str]) -> int | None:
    """Of the one column with that name, or else of the one that has it in another case."""
    for spell in (str, str.casefold):
        if places := [place for place, column in enumerate(columns) if spell(column) == spell(name)]:
            return places[0] if len(places) == 1 else None
    return None


def delimiter_of(header: str, field: str, usual: str) -> str:
    """Spreadsheets choose one by their locale. It is the one that parts the field, or else the most columns."""

    def merit(delimiter: str) -> tuple[bool, int]:
        columns = columns_of(header, delimiter)
        return place_of(field, columns) is not None, len(columns)

    return max(usual + DELIMITERS, key=merit)


def rows(lines: Iterator[tuple[int, str]], header: str, delimiter: str, limit: int) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record after the header, with its first line's number. A blank line has none."""
    csv.field_size_limit(limit)
    width, is_padded = len(columns_of(header, delimiter)), f"{delimiter} " in header
    taken: list[tuple[int, str]] = []

    def take(first: tuple[int, str]) -> Iterator[str]:
        for number, text in chain([first], lines):
            taken.append((number, text))
            if len(text) > limit:
                raise ValueError(f"line {number} is longer than the limit of {limit} characters")
            yield text + "\n"

    for number, text in lines:
        if not text.strip():
            yield number, []
            continue
        taken.clear()
        try:
            reader = csv.reader(take((number, text)), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
            yield number, next(reader)
        except csv.Error as error:
            # Many TSV files know no quoting. There a line is a record, and a quotation mark is text.
            literal = [(number, text.split(delimiter)) for number, text in taken if text.strip()]
            if delimiter != "\t" or any(len(cells) != width for _, cells in literal):
                remedy = "a quoted cell must be closed, and double each quotation mark within it"
                raise ValueError(f"the record on line {number} is malformed ({error}): {remedy}") from None
            yield from literal

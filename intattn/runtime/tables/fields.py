"""Writing and checking stored JSON by a table of its fields. versions.py has the tables."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Field(NamedTuple):
    """One of version 1 is always there. A later one is left out where it has the value `absent`."""

    kind: str  # a key of _KINDS
    since: int = 1  # the version that brought it, or 1 if it came with the object that holds it
    absent: Any = None
    fields: "Fields | None" = None  # of an object, or of each in a list; None where they are not the format's
    choices: Mapping[str, int] | None = None  # the names that it may hold, each with the version that brought it


Fields = dict[str, Field]


class NewerError(ValueError):
    """It may be sound, but only a later release can read it."""

    @classmethod
    def about(cls, subject: str, finding: str) -> "NewerError":
        return cls(f"{subject} is newer than this release of intattn, so upgrade: it has {finding}")


def _one_of(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types) and isinstance(value, bool) == (bool in types)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


_is_integer, _is_real, _is_text = _one_of(int), _one_of(int, float), _one_of(str)


def _is_bias(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and _is_integer(value[0]) and _is_real(value[1])


_KINDS = {
    "integer": (_is_integer, "an integer"),
    "real": (_is_real, "a number"),
    "flag": (_one_of(bool), "true or false"),
    "text": (_is_text, "a string"),
    "text or null": (_one_of(str, type(None)), "a string or null"),
    "object": (_one_of(Mapping), "an object"),
    "objects": (_list_of(_one_of(Mapping)), "a list of objects"),
    "integers": (_list_of(_is_integer), "a list of integers"),
    "reals": (_list_of(_is_real), "a list of numbers"),
    "texts": (_list_of(_is_text), "a list of strings"),
    "biases": (_list_of(_is_bias), "a list of pairs, each a token id and a number"),
}


def stored_fields(record: Any, table: Fields) -> dict[str, Any]:
    """The attributes that the table names, as JSON data."""
    stored = {}
    for name, field in table.items():
        value = getattr(record, name)
        if field.since == 1 or value != field.absent:
            stored[name] = _as_json(value, field.fields)
    return stored


def _as_json(value: Any, table: Fields | None) -> Any:
    if type(value) is tuple:  # a named one is an object
        return [_as_json(item, table) for item in value]
    return stored_fields(value, table) if table and not isinstance(value, dict) else value


def _objects(
    stored: Mapping[str, Any], table: Fields, path: str = ""
) -> Iterator[tuple[Mapping[str, Any], Fields, str]]:
    """It and each object within it, with its table and the start of its fields' paths. Any may be malformed."""
    yield stored, table, path
    for name, field in table.items():
        if field.fields:
            value = stored.get(name)
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Mapping):
                    yield from _objects(item, field.fields, f"{path}{name}.")


def refuse_newer(subject: str, stored: Mapping[str, Any], table: Fields) -> None:
    """Raises NewerError for a field, or a name among its choices, that this release does not know."""
    for values, known, path in _objects(stored, table):
        for name, value in values.items():
            if name not in known:
                raise NewerError.about(subject, f"the unknown field {f'{path}{name}'!r:.60}")
            if (choices := known[name].choices) and isinstance(value, str) and value not in choices:
                raise NewerError.about(subject, f"the unknown {path}{name} {value!r:.40}")


def check_fields(subject: str, stored: Mapping[str, Any], table: Fields) -> None:
    """Raises NewerError, or else ValueError for a field that is missing or of the wrong kind."""
    refuse_newer(subject, stored, table)
    for values, known, path in _objects(stored, table):
        for name, field in known.items():
            test, wanted = _KINDS[field.kind]
            if name not in values:
                if field.since == 1:
                    raise ValueError(f"{subject} lacks the field '{path}{name}'")
            elif not test(values[name]):
                raise ValueError(f"the field '{path}{name}' of {subject} must be {wanted}")
            elif field.choices and values[name] == field.absent:
                raise ValueError(f"{subject} must leave out the field '{path}{name}' where it is {field.absent!r}")


def lowest_version(stored: Mapping[str, Any], table: Fields) -> int:
    """Of data that has passed `check_fields`."""
    present = [(known[name], value) for values, known, _ in _objects(stored, table) for name, value in values.items()]
    return max(max(field.since, field.choices[value] if field.choices else 1) for field, value in present)

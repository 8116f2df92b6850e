"""Writes the tables of intattn/runtime/tables/ out for C and for the page: `python native/tools/make_formats.py`."""

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from intattn.files import MAX_BYTES
from intattn.fixed import ARITHMETIC_VERSION
from intattn.runtime.architectures.config import EXCLUSIVE_FIELDS, Need
from intattn.runtime.tables import forms, limits, versions
from intattn.runtime.tables.fields import Fields
from intattn.runtime.tables.setting_table import CONSTRAINTS, SETTING_RULES, TAGS
from intattn.runtime.tables.weight_formats import PLAIN_WEIGHTS, WEIGHT_FORMATS

NATIVE = Path(__file__).resolve().parents[1]
ORIGIN = "Written by native/tools/make_formats.py, from the tables in intattn/runtime/tables/."
LIMITS = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
# The characters that a JSON value of each kind may start with.
OPENINGS = {"integer": "-0123456789", "real": "-0123456789", "flag": "tf", "text": '"', "text or null": '"n'}
OPENINGS |= {"object": "{", "objects": "[", "integers": "[", "texts": "[", "reals": "["}


def c_rows(declaration: str, rows: Iterable[str]) -> str:
    return "\n".join([f"static const {declaration}[] = {{", *(f"    {{{row}}}," for row in rows), "    {0}};"])


def c_macro(name: str, rows: Iterable[str]) -> str:
    return " \\\n    ".join([f"#define {name}", *rows])


def c_fields(label: str, table: Fields) -> Iterator[str]:
    """The tables that it refers to, and then its own."""
    rows = []
    for name, field in sorted(table.items()):
        inner = f"{label.removesuffix('_FIELDS')}_{name.upper()}"
        if field.fields:
            yield from c_fields(inner, field.fields)
        if field.choices:
            stored = {choice: 0 if choice == field.absent else since for choice, since in field.choices.items()}
            yield c_rows(f"stored_choice {inner}", (f'"{choice}", {since}' for choice, since in stored.items()))
        parts = (inner if part else "0" for part in (field.fields, field.choices))
        rows.append(f'"{name}", {json.dumps(OPENINGS[field.kind])}, {field.since}, {", ".join(parts)}')
    yield c_rows(f"stored_field {label}", rows)


def ordinal(number: float) -> str:
    """As `ordinal_of` in settings.c."""
    (bits,) = struct.unpack("<q", struct.pack("<d", abs(number)))
    return f"{-bits if number < 0 else bits:#x}"


def c_settings() -> Iterator[str]:
    def of_kind(kind: str) -> list[tuple[str, Any]]:
        return [(name, rule) for name, rule in SETTING_RULES.items() if rule.kind == kind]

    later = {name: rule.kind for name, rule in SETTING_RULES.items() if rule.since > 1}
    if unfit := [name for name in later if SETTING_RULES[name].default]:
        raise ValueError(
            f"the default of {unfit[0]} must be zero or empty, as it is in a C program that never names it"
        )
    bias = SETTING_RULES["logit_bias"]
    yield c_macro("DEFAULT_SETTINGS", [", ".join(f".{n} = {r.default}" for n, r in SETTING_RULES.items() if r.default)])
    yield c_macro("INTEGER_SETTINGS(X)", (f"X({name}, {r.low}u, {r.high}u)" for name, r in of_kind("integer")))
    yield "/* The bounds of real numbers are their ordinals. */"
    yield c_macro(
        "REAL_SETTINGS(X)", (f"X({name}, {ordinal(r.low)}, {ordinal(r.high)})" for name, r in of_kind("real"))
    )
    yield f"#define BIAS_BOUNDS {ordinal(bias.low)}, {ordinal(bias.high)}"
    yield c_macro("CONSTRAINTS(X)", (f"X({name})" for name in CONSTRAINTS))
    yield c_macro("TAGS(X)", (f"X({name})" for name in TAGS))
    yield "/* In the order of the chain. */"
    chained = sorted((later | {"context": "integer"}).items())
    yield c_macro("LATER_SETTINGS(X)", (f"X({name}, {kind})" for name, kind in chained))


def c_config() -> Iterator[str]:
    flags = (name for name, field in versions.CONFIG_FIELDS.items() if field.kind == "flag")
    yield c_macro("CONFIG_FLAGS(X)", (f"X({name})" for name in flags))
    yield c_macro("EXCLUSIVE_FIELDS(X)", (f"X({first}, {second})" for first, second in EXCLUSIVE_FIELDS))
    yield from (f"#define NEED_{need.name} {need.value}" for need in Need)
    yield f"#define ALL_NEEDS {sum(Need)}"


def c_header() -> str:
    formats = (
        f'"{name}", {w.layer_bits}, {w.table_bits}, {int(w.method == "fitted")}' for name, w in WEIGHT_FORMATS.items()
    )
    lines = [
        f"/* {ORIGIN} */",
        "/* clang-format off */",
        "#pragma once",
        '#include "fields.h"',
        f"#define NEWEST_MODEL_FILE_VERSION {max(versions.MODEL_FILE_VERSIONS)}",
        f"#define NEWEST_SAVED_STATE_VERSION {max(versions.SAVED_STATE_VERSIONS)}",
        *(f"#define {name} {value}" for name, value in LIMITS.items()),
        f'#define PLAIN_WEIGHTS "{PLAIN_WEIGHTS}"',
        c_rows("weight_format WEIGHT_FORMATS", formats),
        *c_fields("MODEL_FILE_FIELDS", versions.MODEL_FILE_FIELDS),
        *c_config(),
        *c_settings(),
    ]
    return "\n".join(lines) + "\n"


def script_object(members: dict[str, str], indent: str = "") -> str:
    return "".join(["{\n", *(f"{indent}  {name}: {text},\n" for name, text in members.items()), indent, "}"])


def script_fields(table: Fields, indent: str = "") -> str:
    rows = {}
    for name, field in table.items():
        parts = [f"kind: {json.dumps(field.kind)}", f"since: {field.since}"]
        parts += [f"absent: {json.dumps(field.absent)}"] if field.since > 1 else []
        parts += [f"choices: {json.dumps(field.choices)}"] if field.choices else []
        parts += [f"fields: {script_fields(field.fields, indent + '  ')}"] if field.fields else []
        rows[name] = f"{{ {', '.join(parts)} }}"
    return script_object(rows, indent)


def script() -> str:
    def number(value: Any) -> str:
        if hasattr(value, "_asdict"):
            return row(value)
        return f"{value}n" if isinstance(value, int) and value > 2**53 else json.dumps(value)

    def row(values: Any) -> str:
        return "{ " + ", ".join(f"{name}: {number(value)}" for name, value in values._asdict().items()) + " }"

    constants = {
        "ARITHMETIC_VERSION": str(ARITHMETIC_VERSION),
        "NEWEST_RECEIPT_VERSION": str(max(versions.RECEIPT_VERSIONS)),
        "LIMITS": script_object({name: str(value) for name, value in (LIMITS | {"MAX_FILE_BYTES": MAX_BYTES}).items()}),
        "PLAIN_WEIGHTS": json.dumps(PLAIN_WEIGHTS),
        "PLAIN_PRECISION": json.dumps(versions.PLAIN_PRECISION),
        "WEIGHT_FORMATS": script_object({name: row(weights) for name, weights in WEIGHT_FORMATS.items()}),
        "SETTING_RULES": script_object({name: row(rule) for name, rule in SETTING_RULES.items()}),
        "CONSTRAINTS": json.dumps(CONSTRAINTS),
        "TAGS": json.dumps(TAGS),
        "CALL_FORMS": script_object({json.dumps(name): row(form) for name, form in forms.CALL_FORMS.items()}),
        "THINKING_FORMS": f"[{', '.join(map(row, forms.THINKING_FORMS))}]",
        "RECEIPT_FIELDS": script_fields(versions.RECEIPT_FIELDS),
    }
    return f"// {ORIGIN}\n\n" + "".join(f"const {name} = {text};\n" for name, text in constants.items())


def generated() -> dict[Path, str]:
    return {NATIVE / "src/runtime/formats.h": c_header(), NATIVE / "verifier/formats.js": script()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "ascii", newline="\n")

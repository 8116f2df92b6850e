"""Prints the C tables: `python native/tools/make_tables.py > native/src/kernels/constants.h`."""

import textwrap
from collections.abc import Iterable

from intattn import fixed


def array(declaration: str, values: Iterable[int]) -> str:
    body = textwrap.fill(", ".join(map(str, values)), 120, initial_indent="    ", subsequent_indent="    ")
    return f"static const {declaration}[] = {{\n{body}}};"


def header() -> str:
    lines = [
        "/* Written by make_tables.py; intattn/fixed.py has the formulas. */",
        "/* clang-format off */",
        "#pragma once",
        "#include <stdint.h>",
        f"#define ARITHMETIC_VERSION {fixed.ARITHMETIC_VERSION}",
        f"#define LOG2E_Q30 {fixed.LOG2E_Q30}",
        f"#define LN2_Q31 {fixed.LN2_Q31}",
        f"#define EXP_DROP_Q16 {fixed.EXP_DROP_Q16}",
        array("uint16_t EXP_WORDS", fixed.exp_table()),
        array("uint8_t EXP_LOW_BYTES", (entry & 255 for entry in fixed.exp_table())),
        array("uint8_t EXP_HIGH_BYTES", (entry >> 8 for entry in fixed.exp_table())),
        array("uint32_t EXP_POLYNOMIAL", fixed.exp_polynomial()),
        array("uint16_t SILU_TABLE", fixed.gate_table("silu")),
        array("uint16_t GELU_TABLE", fixed.gate_table("gelu_tanh")),
        array("int32_t SOFTCAP_TABLE", [*fixed.softcap_table(), 0]),  # entries are loaded in fours
        array("int32_t ROTATION_FLIPS", (sign >> 1 for sign in fixed.rotation_signs())),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(header())

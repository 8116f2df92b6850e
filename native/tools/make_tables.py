"""Prints the C tables: `python native/tools/make_tables.py > native/src/kernels/constants.h`."""

import textwrap
from bisect import bisect_right
from collections.abc import Iterable

from intattn import fixed
from intattn.backend import CODEBOOKS, FRACTION_BITS


def array(declaration: str, values: Iterable[int]) -> str:
    body = textwrap.fill(", ".join(map(str, values)), 120, initial_indent="    ", subsequent_indent="    ")
    return f"static const {declaration}[] = {{\n{body}}};"


def codebooks() -> list[str]:
    """A weight is a code plus a bias. A 6-bit one is its index less INNER, plus ORIGIN, plus a jump from INNER on."""
    four_bit_bias, six_bit_bias, inner = 32, 64, 48
    weights = [code + six_bit_bias for code in CODEBOOKS[6].codes]
    origin = weights[0] + inner
    return [
        f"#define WEIGHT_FRACTION_BITS {FRACTION_BITS}",
        f"#define FOUR_BIT_BIAS {four_bit_bias}",
        f"#define SIX_BIT_BIAS {six_bit_bias}",
        f"#define SIX_BIT_INNER {inner}",
        f"#define SIX_BIT_ORIGIN {origin}",
        array("uint8_t FOUR_BIT_WEIGHTS", (code + four_bit_bias for code in CODEBOOKS[4].codes)),
        array("uint8_t SIX_BIT_JUMPS", ((weight - origin - i) % 256 for i, weight in enumerate(weights[inner:]))),
        array("int8_t FOUR_BIT_CODES", CODEBOOKS[4].codes),
        array("int8_t SIX_BIT_CODES", CODEBOOKS[6].codes),
    ]


def fast_model_constants() -> list[str]:
    lines = [
        f"#define INVERSE_ROOT_START {fixed.INVERSE_ROOT_START}",
        f"#define INVERSE_ROOT_SLOPE {fixed.INVERSE_ROOT_SLOPE}",
    ]
    for activation, (reach, root) in fixed.TAIL_CURVES.items():
        name = f"{activation.upper()}_TAIL"
        lines += [f"#define {name}_REACH {reach}", array(f"int16_t {name}_ROOT", root)]
    return lines


def fast_attention() -> list[str]:
    """The tables by a step's mantissa are bytes with 16 entries, for a look-up in registers."""
    reciprocals = [[0] * 8 + list(table) for table in fixed.step_reciprocals()]
    return [
        f"#define HALF_LOG2E_Q15 {fixed.HALF_LOG2E_Q15}",
        array("uint16_t BYTE_EXP", fixed.BYTE_EXP),
        array("uint16_t BYTE_EXP_TABLE", fixed.byte_exp_table()),
        array("int32_t DITHER_PAIRS", (entry * 0x10001 for entry in fixed.dither_table())),
        array("uint8_t STEP_LOGS", [0] * 8 + list(fixed.step_logs())),
        array("uint8_t RECIPROCAL_LOW_BYTES", (entry & 255 for table in reciprocals for entry in table)),
        array("uint8_t RECIPROCAL_HIGH_BYTES", (entry >> 8 for table in reciprocals for entry in table)),
    ]


def hash_constants() -> list[str]:
    """The first 32 bits after the point, in the square roots of 8 primes and in the cube roots of 64."""
    primes = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, n))]

    def fraction_bits(prime: int, power: int) -> int:
        return (bisect_right(range(1 << 36), prime << 32 * power, key=lambda root: root**power) - 1) % 2**32

    return [
        array("uint32_t SHA256_START", (fraction_bits(prime, 2) for prime in primes[:8])),
        array("uint32_t SHA256_ROUNDS", (fraction_bits(prime, 3) for prime in primes)),
    ]


def header() -> str:
    lines = [
        "/* Written by make_tables.py, from intattn/fixed.py and intattn/backend/codebooks.py. */",
        "/* clang-format off */",
        "#pragma once",
        "#include <stdint.h>",
        f"#define ARITHMETIC_VERSION {fixed.ARITHMETIC_VERSION}",
        f"#define LOG2E_Q30 {fixed.LOG2E_Q30}",
        f"#define LN2_Q31 {fixed.LN2_Q31}",
        f"#define EXP_DROP_Q16 {fixed.EXP_DROP_Q16}",
        f"#define GELU_REACH {fixed.GELU_REACH}",
        array("uint16_t GELU_ROOT", fixed.GELU_ROOT),
        array("uint16_t EXP_WORDS", fixed.exp_table()),
        array("uint8_t EXP_LOW_BYTES", (entry & 255 for entry in fixed.exp_table())),
        array("uint8_t EXP_HIGH_BYTES", (entry >> 8 for entry in fixed.exp_table())),
        array("uint32_t EXP_POLYNOMIAL", fixed.exp_polynomial()),
        array("uint16_t SILU_TABLE", fixed.gate_table("silu")),
        array("uint16_t GELU_TABLE", fixed.gate_table("gelu_tanh")),
        array("int32_t SOFTCAP_TABLE", [*fixed.softcap_table(), 0]),  # entries are loaded in fours
        array("int32_t ROTATION_FLIPS", (sign >> 1 for sign in fixed.rotation_signs())),
        *fast_model_constants(),
        *fast_attention(),
        *codebooks(),
        *hash_constants(),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(header())

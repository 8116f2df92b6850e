"""The numbers in a JSON schema that llguidance takes without a word, and gets wrong."""

import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_LEAST_EXPONENT = -308  # its table of powers ends there
_MOST_MULTIPLE = (2**32 - 10) // 10  # it multiplies a remainder by ten in 32 bits
BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # with the way inwards


def is_fatal(constant: Any, is_integer: bool) -> bool:
    """Whether a const or an enum with it would crash the library, or never compile."""
    return isinstance(constant, float) and ((is_integer and constant <= -(2**63)) or 0 < abs(constant) < 1e-308)


def number_fault(node: dict[str, Any], constants: Iterable[Any], has_integers: bool) -> str | None:
    """`constants` are all that the node's const and enum hold. `has_integers` says if any part asks for that type."""
    for value in constants:
        if isinstance(value, float) and has_integers and abs(value) > 2**53:
            return f"const or enum holds {value}, an integer past 2^53, which would be rounded"
        if isinstance(value, float) and _as_read(value) != value:
            return f"const or enum holds {value}, which would be rounded"
    step: Any = node.get("multipleOf")
    if _is_number(step) and (_digits(step)[0] if step % 1 else step) > _MOST_MULTIPLE:
        return f"multipleOf {step} has too many digits: they may spell {_MOST_MULTIPLE} at most"
    return None


def tighter_bounds(node: dict[str, Any]) -> dict[str, float]:
    """To replace those of its bounds that would let a number outside them through."""
    given = {key: node[key] for key in BOUNDS if _is_number(node.get(key))}
    bounds = {key: _never_laxer(bound, BOUNDS[key]) for key, bound in given.items()}
    for key, sign in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
        if key not in given or given[key] % 1 or sign * given[key] < 0 or node.get("type") == "integer":
            continue
        # Where both bounds have one whole part, it allows that whole number, even as an exclusive bound.
        spans = [sign * (Fraction(far) - Fraction(given[key])) for name, far in given.items() if BOUNDS[name] != sign]
        if 0 < min(spans, default=1) < 1:
            moved = float(Fraction(given[key]) + sign * min(spans) / 10**6)
            bounds[key] = _never_laxer(moved if moved % 1 else math.nextafter(moved, sign * math.inf), sign)
    return {key: bound for key, bound in bounds.items() if bound != given[key]}


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _never_laxer(bound: Any, sign: int) -> Any:
    """Past 2^53 the library is stricter than any bound that it accepts."""
    moved = bound
    while isinstance(moved, float) and abs(moved) < 2**53 and sign * _as_read(moved) < sign * bound:
        moved = math.nextafter(moved, sign * math.inf)
    return moved


def _digits(number: float) -> tuple[int, int]:
    """As JSON spells it: the digits as a whole number, and the power of ten."""
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    return int("".join(map(str, digits))), int(exponent)


def _as_read(number: float) -> float:
    """The library rounds the digits, the power of ten, and then their product. Each is done here exactly."""
    if not _is_number(number) or (exponent := _digits(number)[1]) < _LEAST_EXPONENT:
        return number
    digits, power = Fraction(float(_digits(number)[0])), Fraction(float(10 ** abs(exponent)))
    try:
        return math.copysign(float(digits / power if exponent < 0 else digits * power), number)
    except OverflowError:
        return math.inf

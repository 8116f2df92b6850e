"""Where llguidance lets JSON run on or mislead: numbers that never end or fit no double, and keys spelled by escapes.

A mask changes only once a reply has come that far, so every other reply keeps its bits.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

from ..text.vocabulary import Vocabulary

TAIL_BYTES = 128  # of the reply, which hold any number
_SIGNIFICANT_DIGITS = 17  # tell all doubles apart
_NEAR_DIGITS = 12  # a token more still leaves no more than 15, which no double rounds away
_MOST_DIGITS = 40
_MOST_EXPONENT = 260  # so that no number of those digits leaves a double's range
_NUMBER = re.compile(rb"(?<![\w.])(\d+)(?:\.(\d*))?(?:[eE][+-]?(\d*))?\Z")
_ESCAPE = re.compile(rb"\\u([0-7]{0,3})\Z")
_CONTROL_CODE = re.compile(rb"(?:0|00|00[017]|00[01].+|007[fF].*)\Z", re.DOTALL)
_DIGITS = re.compile(rb"\d*")
# If a mask allows one of these, the reply is in a string or in free text.
_PROSE = (b"x", b'"', b"'", b"/")


def tightened(mask: bytes, tail: bytes, vocabulary: Vocabulary, has_exclusive_bound: bool) -> bytes:
    """After a reply that ends on `tail`: by the first rule that leaves any token."""
    if not (rules := list(_rules(tail, has_exclusive_bound))):
        return mask
    if any(mask[token >> 3] >> (token & 7) & 1 for token in map(vocabulary.token_of, _PROSE) if token is not None):
        return mask
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    tokens = np.flatnonzero(allowed)
    for rule in rules:
        allowed[tokens] = [rule(vocabulary.table[token]) for token in tokens.tolist()]
        if allowed.any():
            return np.packbits(allowed, bitorder="little").tobytes()
    return mask


def _rules(tail: bytes, has_exclusive_bound: bool) -> Iterator[Callable[[bytes], bool]]:
    """Each says whether a token's bytes may come next."""
    if escape := _ESCAPE.search(tail):
        yield lambda data: bool(_CONTROL_CODE.match(escape[1] + data))
    if not (number := _NUMBER.search(tail)):
        return
    whole, fraction, exponent = number.groups()
    if exponent is not None:
        yield lambda data: len(digits := exponent + _digits(data)) <= 3 and int(digits or 0) <= _MOST_EXPONENT
        return
    digits = whole + (fraction or b"")
    significant = len(digits.lstrip(b"0")) if fraction else 0
    is_full = len(digits) >= _MOST_DIGITS or significant >= _SIGNIFICANT_DIGITS
    if is_full:
        yield lambda data: not _digits(data)
    # A longer run of these would be read as the bound that it creeps up on, if it ended at all.
    if has_exclusive_bound and tail.endswith((b"0", b"9")) and (is_full or significant >= _NEAR_DIGITS):
        yield lambda data: not data.startswith(tail[-1:])


def _digits(data: bytes) -> bytes:
    found = _DIGITS.match(data)
    return found[0] if found else b""

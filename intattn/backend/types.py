"""The plain data of a call to a tier."""

from typing import NamedTuple

import numpy as np

Array = np.ndarray
Pair = tuple[int, int]
Spans = list[tuple[int, ...]]  # the fields of a Span, for each sequence

SITES = ("tables", "prob_v", "requant", "softmax", "score")
SCORE_KINDS = (None, "raw", "capped", "softmax")
NO_SCORE = -(2**63)  # stands for the score of a key that is not finite

INPUT_EXPONENT_LIMIT = 256  # attention reads a magnitude of 2^256 or more as infinite
EXPONENT_LIMIT = 400  # of a stored step
STEP_BIAS = 512  # a step is stored as (exponent + STEP_BIAS) << 16 | mantissa, so that steps compare as integers
BAD_KEY, BAD_VALUE = 1 << 30, 1 << 29  # flags on the key's step

QUERY_NOT_FINITE = "q holds NaN, infinity or a magnitude past 2^256"
KEY_NOT_FINITE = "k holds NaN, infinity or a magnitude past 2^256 in a key that a query sees"
VALUE_NOT_FINITE = "v holds NaN, infinity or a magnitude past 2^256 in a value that a query sees"
SCORE_OUT_OF_RANGE = "q, k and scale give a row whose best score is past the limit of 2e10 in magnitude"


class Rows(NamedTuple):
    """codes [rows, width], and int32 scales [rows, 2] as mantissa and exponent."""

    codes: Array
    scales: Array


class Vector(NamedTuple):
    codes: Array  # int32
    scale: Pair


class DrawRule(NamedTuple):
    """Which tokens a draw may give, and with what weights."""

    scale: Pair  # nats for one unit of a logit, over the temperature
    top_k: int  # 0 for all
    top_p: int  # Q30
    min_weight: int  # Q30, of the best token's


class Span(NamedTuple):
    """One sequence of an attention call. Calls take plain tuples, which are quicker to make."""

    batch: int  # of q, the mask and the output
    first_query: int
    queries: int
    keys: int
    offset: int  # the first query's position among the keys
    first_page: int  # where its page numbers begin


def entry_spans(spans: Spans | int, batch: int, queries: int, keys: int) -> Spans:
    """A span for each batch entry. An integer stands for whole entries, with their first queries at that offset."""
    return [(entry, 0, queries, keys, spans, entry) for entry in range(batch)] if isinstance(spans, int) else spans


class Layout(NamedTuple):
    spans: Spans
    pages: Array  # int64 page numbers
    page_size: int


class Attended(NamedTuple):
    y: Array
    scores: Array | None  # from a tier, int64: Q24 nats, or Q60 shares
    wide_rows: Array | None  # bool [batch, heads, queries]


class Options(NamedTuple):
    scale: float
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    sinks: Array | None = None  # float64 [heads]
    mask: Array | None = None  # bool, float32 or float64 [batch or 1, heads or 1, queries or 1, up to keys]
    scores: str | None = None
    scalar_sites: frozenset[str] = frozenset()  # the sites whose fast path the tier's declaration refuses

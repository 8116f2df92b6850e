"""Keys and values kept in integers: a pool of pages for many sequences, and a growing cache for one."""

import math
from typing import Any

import numpy as np

from . import floats, tiers
from .backend import Array, Layout, Options, Spans, StoreShape, arithmetic_of, padded_width, window_start
from .checks import integer
from .options import MAX_KEYS, check_heads, make_options
from .tiers.registry import MAX_HEAD_DIM
from .tiers.selection import check_page_size

MAX_SLOTS = 2**31
_PAGE_SIZE = 16  # of a KVCache
_FREE_REWIND = 256  # tokens that a KVCache keeps beyond its window


class _Slots:
    """A tier's store behind the checks that both caches need."""

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int | None,
        page_size: int,
        precision: str,
        key_ratios: Any,
        tier: str | None,
        threads: int | None,
    ) -> None:
        if precision not in ("auto", "int8", "wide", "fast"):
            raise ValueError(f"precision must be auto, int8, wide or fast for a cache, not {precision!r}")
        kv_heads, head_dim = integer(kv_heads, "kv_heads", 1, 2**16), integer(head_dim, "head_dim", 1, MAX_HEAD_DIM)
        v_head_dim = head_dim if v_head_dim is None else integer(v_head_dim, "v_head_dim", 1, MAX_HEAD_DIM)
        self.page_size = check_page_size(page_size)
        self._tier, self.threads = tiers.select(tier), tiers.thread_count(threads)
        self._precision, ratios, self._ratio_lift = arithmetic_of(precision), None, 0
        if key_ratios is not None:
            if precision in ("wide", "fast"):
                raise ValueError(f"key_ratios go with int8 keys, not with precision {precision!r}")
            self._precision, (ratios, self._ratio_lift) = "q31", _lifted_ratios(key_ratios, kv_heads, head_dim)
        residuals = precision in ("auto", "fast") and ratios is None  # keys that come as int8 lose nothing
        shape = StoreShape(kv_heads, head_dim, v_head_dim, arithmetic_of(precision), ratios, residuals)
        self.store = tiers.backend_of(self._tier).store(shape)

    def options(self, q: Array, heads: int, scale: float | None, softcap: float, left: int, sinks: Any) -> Options:
        head_dim = self.store.shape.head_dim
        options = make_options(
            self._tier, q.dtype, heads, head_dim, self._precision, self.page_size, scale, softcap, left, 0, sinks
        )
        if self._ratio_lift:
            options = options._replace(scale=math.ldexp(options.scale, -self._ratio_lift))
        return options

    def checked(self, k: Any, v: Any, token_axis: int) -> tuple[Array, Array]:
        """Returns both with their tokens first."""
        shape = self.store.shape
        k = floats.as_floats(k, "k") if shape.ratios is None else floats.as_array(k, "k")
        if shape.ratios is not None and k.dtype != np.int8:
            raise TypeError(f"k must be int8 in a pool with key_ratios, not {k.dtype}")
        v = floats.as_floats(v, "v")
        k = _tokens_first(k, "k", shape.kv_heads, shape.head_dim, token_axis)
        v = _tokens_first(v, "v", shape.kv_heads, shape.v_head_dim, token_axis)
        if len(k) != len(v):
            raise ValueError(f"k has {len(k)} tokens, but v has {len(v)}")
        return k, v

    def checked_query(self, q: Any, token_axis: int) -> tuple[Array, int]:
        """Returns it with the number of its heads."""
        q, shape = floats.as_floats(q, "q"), self.store.shape
        sizes = q.shape
        if len(sizes) != 3 or sizes[2] != shape.head_dim:
            raise ValueError(f"q must be {_axes('heads', shape.head_dim, token_axis)}, not {sizes}")
        heads = sizes[1 - token_axis]
        check_heads(heads, shape.kv_heads)
        return q, heads


class PagePool:
    """Pages of quantised keys and values. The caller decides which sequence owns which page, through block tables.

    Slot s is token s % page_size of page s // page_size. Sequences share a prefix by naming the same pages, and one
    is truncated by passing a shorter length. docs/cache.md has the details.
    """

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        *,
        pages: int = 0,
        page_size: int = 16,
        v_head_dim: int | None = None,
        precision: str = "auto",
        key_ratios: Any = None,
        tier: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._slots = _Slots(kv_heads, head_dim, v_head_dim, page_size, precision, key_ratios, tier, threads)
        self._store, self._page_size = self._slots.store, self._slots.page_size
        self._written = np.zeros((0, self._page_size), bool)
        self.grow(pages)

    @property
    def pages(self) -> int:
        return len(self._written)

    @property
    def page_size(self) -> int:
        return self._page_size

    def grow(self, pages: int) -> None:
        """Raises the number of pages to `pages`, keeping what they hold."""
        if integer(pages, "pages", 0, MAX_SLOTS // self._page_size) > self.pages:
            self._store.resize(pages * self._page_size)
            self._written = np.pad(self._written, [(0, pages - self.pages), (0, 0)])

    def write(self, k: Any, v: Any, slot_mapping: Any) -> None:
        """Stores k and v, [tokens, kv_heads, dim]: token i in slot_mapping[i], or nowhere if that is -1."""
        k, v = self._slots.checked(k, v, token_axis=0)
        slots = floats.as_integers(slot_mapping, "slot_mapping")
        if slots.shape != (len(k),):
            raise ValueError(f"slot_mapping must have shape ({len(k)},), one slot a token, not {slots.shape}")
        used = slots[slots != -1]
        _check_range(used, self._written.size, "slot_mapping", "slots")
        if len(set(used.tolist())) < len(used):
            raise ValueError("slot_mapping names a slot twice")
        self._store.write(k, v, slots, self._slots.threads)
        self._written.reshape(-1)[used] = True

    def copy_page(self, source: int, target: int) -> None:
        """For a shared page that one of its sequences is about to write to."""
        source, target = integer(source, "source", 0, self.pages - 1), integer(target, "target", 0, self.pages - 1)
        self._store.copy_pages(np.array([source]), np.array([target]), self._page_size)
        self._written[target] = self._written[source]

    def attend(
        self,
        q: Any,
        block_tables: Any,
        seq_lens: Any,
        *,
        query_lens: Any = None,
        scale: float | None = None,
        softcap: float = 0.0,
        left_window_size: int = -1,
        sinks: Any = None,
    ) -> Array:
        """Causal attention for many sequences. q is [tokens, heads, dim]: each sequence's newest tokens in turn.

        `query_lens` says how many that is, one each by default. A block table's entries past its length are ignored,
        and so are those before the band of 64 tokens in which a window starts, whose pages may thus be freed.
        """
        q, heads = self._slots.checked_query(q, token_axis=0)
        lengths = floats.as_integers(seq_lens, "seq_lens")
        counts = None if query_lens is None else floats.as_integers(query_lens, "query_lens")
        counts_shape = lengths.shape if counts is None else counts.shape
        if lengths.ndim != 1 or counts_shape != lengths.shape:
            raise ValueError(f"seq_lens and query_lens must be equally long lists, not {lengths.shape}, {counts_shape}")
        _check_range(lengths, MAX_KEYS + 1, "seq_lens", "possible lengths")
        keys, queries = lengths.tolist(), [1] * len(lengths) if counts is None else counts.tolist()
        if counts is not None and not all(0 <= count <= length for count, length in zip(queries, keys, strict=True)):
            raise ValueError("query_lens must lie between 0 and each sequence's length in seq_lens")
        if sum(queries) != len(q):
            raise ValueError(f"q has {len(q)} tokens, but query_lens (by default one a sequence) sum to {sum(queries)}")
        sized = hasattr(block_tables, "__len__") and getattr(block_tables, "ndim", 1) > 0
        if not sized or len(block_tables) != len(lengths):
            raise ValueError(f"block_tables must hold one table for each of the {len(lengths)} sequences")
        options = self._slots.options(q, heads, scale, softcap, left_window_size, sinks)
        tables = [
            self._checked_table(table, window_start(length - count, options.left), length)
            for table, count, length in zip(block_tables, queries, keys, strict=True)
        ]
        layout = causal_layout(queries, keys, tables, self._page_size)
        return self._store.attend(q, layout, options, self._slots.threads)

    def _checked_table(self, table: Any, start: int, length: int) -> Array:
        table, needed = floats.as_integers(table, "block_tables"), -(-length // self._page_size)
        if table.ndim != 1 or len(table) < needed:
            raise ValueError(f"block_tables: {length} tokens need a list of {needed} pages, not shape {table.shape}")
        table, (skipped, within) = table[:needed], divmod(start, self._page_size)
        _check_range(table[skipped:], self.pages, "block_tables", "pages")
        if not self._written.take(table[skipped:], 0).ravel()[within : within + length - start].all():
            raise ValueError(f"seq_lens holds {length}, which reaches slots that were never written")
        return table


class KVCache:
    """One sequence's keys and values, growing as needed. With a `window`, it frees the keys that have left that."""

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        precision: str = "auto",
        window: int | None = None,
        tier: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._slots = _Slots(kv_heads, head_dim, v_head_dim, _PAGE_SIZE, precision, None, tier, threads)
        self._window = -1 if window is None else integer(window, "window", 0, MAX_KEYS)
        self._length = self._capacity = 0
        self._first = 0  # the token in slot 0
        self._oldest = 0  # that it promises to have. It may have more, but no call should depend on that

    def __len__(self) -> int:
        return self._length

    def append(self, k: Any, v: Any) -> None:
        """k and v are [kv_heads, tokens, dim]."""
        k, v = self._slots.checked(k, v, token_axis=1)
        end = self._length + len(k)
        if self._window >= 0:
            self._oldest = max(self._oldest, window_start(self._length - _FREE_REWIND, self._window))
            self._slide(end)
        if (slots := integer(end - self._first, "the cache's length", 0, MAX_KEYS)) > self._capacity:
            self._resize(max(padded_width(slots, _PAGE_SIZE), 2 * self._capacity))
        self._slots.store.write(k, v, np.arange(slots - len(k), slots), self._slots.threads)
        self._length = end

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        if length := integer(length, "length", 0, self._length):
            self._check_kept(length, self._window, f"truncate({length}) needs")
        else:
            self._first = self._oldest = 0
        self._length = length

    def attend(
        self, q: Any, *, scale: float | None = None, softcap: float = 0.0, left_window_size: int = -1, sinks: Any = None
    ) -> Array:
        """Causal attention of the newest tokens' queries, [heads, tokens, dim]. Any before the first key give zeros.

        By default a query sees all that the cache's own window allows.
        """
        slots = self._slots
        q, heads = slots.checked_query(q, token_axis=1)
        options = slots.options(q, heads, scale, softcap, left_window_size, sinks)
        if self._window >= 0:
            if options.left > self._window:
                raise ValueError(f"left_window_size ({options.left}) is more than the cache's window, {self._window}")
            if options.left < 0:
                options = slots.options(q, heads, scale, softcap, self._window, sinks)
            self._check_kept(self._length - q.shape[1], options.left, f"the first of q's {q.shape[1]} tokens needs")
        return slots.store.attend_newest(q, self._length - self._first, options, slots.threads)

    def _check_kept(self, position: int, window: int, subject: str) -> None:
        if window_start(position, window) < self._oldest:
            raise ValueError(
                f"{subject} keys from before token {self._oldest}, which the window has freed: "
                "truncate(0), and append the tokens again"
            )

    def _slide(self, end: int) -> None:
        """Once half of it is free. So moving costs no more than appending did, and overwrites nothing that it needs."""
        freed, kept = (self._oldest - self._first) // _PAGE_SIZE, -((self._oldest - self._length) // _PAGE_SIZE)
        if freed < max(kept, 1):
            return
        self._slots.store.copy_pages(np.arange(freed, freed + kept), np.arange(kept), _PAGE_SIZE)
        self._first = self._oldest
        if 8 * (end - self._first) < self._capacity:  # after a long prompt
            self._resize(padded_width(2 * (end - self._first), _PAGE_SIZE))

    def _resize(self, capacity: int) -> None:
        self._capacity = min(self._capacity, capacity)
        self._slots.store.resize(capacity)
        self._capacity = capacity


def causal_layout(query_lens: list[int], seq_lens: list[int], tables: list[Array], page_size: int) -> Layout:
    spans: Spans = []
    first_query = first_page = 0
    for queries, keys, table in zip(query_lens, seq_lens, tables, strict=True):
        spans.append((0, first_query, queries, keys, keys - queries, first_page))
        first_query, first_page = first_query + queries, first_page + len(table)
    pages = tables[0] if len(tables) == 1 else np.concatenate([*tables, np.arange(0)])
    return Layout(spans, pages, page_size)


def _tokens_first(array: Array, name: str, heads: int, dim: int, token_axis: int) -> Array:
    sizes = array.shape
    if len(sizes) != 3 or sizes[1 - token_axis] != heads or sizes[2] != dim:
        raise ValueError(f"{name} must be {_axes(heads, dim, token_axis)}, not {sizes}")
    return array.swapaxes(0, token_axis)


def _axes(heads: int | str, dim: int, token_axis: int) -> str:
    return f"[{heads}, tokens, {dim}]" if token_axis else f"[tokens, {heads}, {dim}]"


def _check_range(indices: Array, count: int, name: str, unit: str) -> None:
    outside = indices[indices.view(np.uint64) >= count]  # a negative one reads as huge
    if len(outside):
        raise ValueError(f"{name} holds {outside[0]}, which is outside the {count} {unit}")


def _lifted_ratios(key_ratios: Any, kv_heads: int, head_dim: int) -> tuple[Array, int]:
    """Shifted left until the largest is near 2^31, since a score is rounded to a whole number; and that shift."""
    ratios = floats.as_integers(key_ratios, "key_ratios")
    if ratios.shape not in ((head_dim,), (kv_heads, head_dim)):
        raise ValueError(f"key_ratios must have shape ({head_dim},) or ({kv_heads}, {head_dim}), not {ratios.shape}")
    _check_range(ratios, 2**32, "key_ratios", "values of 32 bits")
    lift = max(31 - max(int(ratios.max()) - 1, 0).bit_length(), 0)
    return np.ascontiguousarray(np.broadcast_to(ratios << lift, (kv_heads, head_dim))), lift

"""An engine that threads and forked processes can share, and passes over it in slices short enough to interrupt."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ... import floats
from ...backend import Array, Rows
from ..text.long_text import TooLongError
from .budget import tokens_in
from .engine import Engine
from .locks import fork_safe_lock
from .pages import Pages
from .past import Keeping, Past, Tokens, as_tokens

# Both are multiples of every tier's tile height.
TOKENS_A_THREAD = 48  # in a pass: enough for each thread to keep its own tokens throughout
LOGIT_ROWS = 48
_OWNERS = 4, 16  # the threads that a pass is sized for: few would waste reads of the weights, and many memory
_SLICE_NANOSECONDS = 250_000_000  # neither Ctrl-C nor another thread gets a turn inside a slice


T = TypeVar("T")


class Addition(NamedTuple):
    """New tokens for one sequence."""

    past: Past
    tokens: Tokens
    keeping: Keeping = Keeping()


class Runner:
    def __init__(self, engine: Engine, context: int | None = None, memory: int | None = None) -> None:
        self.engine, self.config, self.backend = engine, engine.config, engine.backend
        self.context = self.config.checked_context(context)
        self.chunk_tokens = TOKENS_A_THREAD * min(max(engine.threads, _OWNERS[0]), _OWNERS[1])
        self.pages = Pages(engine, memory, self.chunk_tokens)
        self.most_tokens = self.pages.budget.most_tokens  # that the budget holds, once a draft has given way
        self.lock = fork_safe_lock()  # over the engine and the pages
        self.pace = _SLICE_NANOSECONDS  # of one token through one layer, as last seen
        self._memory = memory
        self._draft: Runner | None = None  # one that has part of that memory

    def share_memory(self, draft: "Runner") -> None:
        """Before either has run. Each starts with room for as many tokens."""
        if self._memory is None:
            return
        own, its = self.pages.budget, draft.pages.budget
        tokens = tokens_in(self._memory, own, its)
        spare = self._memory - own.bytes_for(tokens) - its.bytes_for(tokens)
        self._draft = draft
        self._give_draft(its.bytes_for(tokens) + spare * its.bytes_for(tokens) // (self._memory - spare or 1))

    def checked_ids(self, ids: Any, name: str, *, after: int = 0, context: int | None = None) -> Tokens:
        """A private copy of token ids that are to follow `after` others, within this context or the runner's."""
        vocab, context = self.config.vocab, context or self.context
        is_one_int = type(ids) is list and len(ids) == 1 and type(ids[0]) is int  # as a decoding loop passes
        if is_one_int and 0 <= ids[0] < vocab and after < context:
            return as_tokens(ids)
        if isinstance(ids, str | bytes):
            raise TypeError(f"{name} must be token ids, not {type(ids).__name__}")
        tokens = floats.as_integers(ids, name)
        if tokens.ndim != 1:
            raise ValueError(f"{name} must be a flat list of token ids, not of shape {tokens.shape}")
        if not len(tokens):
            raise ValueError(f"{name} is empty: it needs at least one token")
        if after + len(tokens) > context:
            remedy = self.longer_context(context)
            raise TooLongError(
                f"{name} needs {after + len(tokens)} tokens, but the model's context is {context}{remedy}"
            )
        if tokens.view(np.uint64).max() >= vocab:
            bad = tokens[tokens.view(np.uint64) >= vocab][0]
            raise ValueError(f"{name} holds token id {bad}, out of range for a vocabulary of {vocab}")
        return as_tokens(tokens.tobytes())

    def longer_context(self, context: int) -> str:
        """The end of a message about too many tokens: the remedy, if there is one."""
        longest = max(self.config.longest_context, self.config.long_context)
        return f" (context= or --context raises it, up to {longest})" if longest > context else ""

    def reserve(self, past: Past, length: int, *, insist: bool = True) -> Past:
        """Room for tokens that many passes may bring, so that they fail early if they cannot fit.

        Unless `insist` is off, a draft gives up as much of its memory as this needs.
        """
        return self._with_room(self.pages.reserve, past, length, insist)

    def prepare(self, past: Past, length: int, *, insist: bool = True) -> Past:
        """The same for one pass, and with all else that it needs."""
        return self._with_room(self.pages.prepare, past, length, insist)

    def adopt(self, tokens: Tokens, first_key: int) -> Past:
        """On pages that the caller fills: the windows' from that key on."""
        return self._with_room(lambda first, _: self.pages.adopted(tokens, first), first_key, len(tokens))

    def _with_room(self, take: Callable[[T, int], Past], given: T, length: int, insist: bool = True) -> Past:
        while length <= self.most_tokens:
            try:
                with self.lock:
                    return take(given, length)
            except MemoryError:
                if not (insist and self._take_from_draft(length)):
                    break
        raise self._shortage(length)

    def _take_from_draft(self, length: int) -> bool:
        """By an eighth at least, since growing copies the pools."""
        budget = self.pages.budget
        if self._draft is None or self._memory is None or budget.memory == self._memory:
            return False
        wanted = max(budget.bytes_for(length), budget.memory + budget.memory // 8 + budget.bytes_for(1))
        return self._give_draft(max(self._memory - wanted, 0))

    def _give_draft(self, memory: int) -> bool:
        """It never holds both locks, as `fork` takes all."""
        assert self._draft is not None and self._memory is not None
        with self._draft.lock:
            if not self._draft.pages.budget.change(memory):
                return False
            self._draft.most_tokens = self._draft.pages.budget.most_tokens
        with self.lock:
            return self.pages.budget.change(self._memory - memory)

    def _shortage(self, length: int) -> MemoryError:
        budget, groups = self.pages.budget, self.engine.groups
        need = f"the caches of {length} tokens need {budget.bytes_for(length) / 2**20:.2f} MiB"
        if length > self.most_tokens:
            return MemoryError(f"{need}, but memory= or --memory leaves room for {self.most_tokens} tokens")
        if groups.bytes_held + budget.bytes_for(1) > budget.memory:
            room = f"memory= or --memory leaves {budget.memory / 2**20:.2f} MiB"
            return MemoryError(f"{need}; {room}, but other sequences hold too much of it")
        return MemoryError(f"{need}, which is not there")

    def passes(self, past: Past, tokens: Tokens, keeping: Keeping, *, ends_only: bool = False) -> Iterator["Pass"]:
        """One for each chunk. The caller finishes each before it asks for the next."""
        if len(tokens) > self.chunk_tokens:
            past = self.reserve(past, past.length + len(tokens))
        for start in range(0, len(tokens), self.chunk_tokens):
            current = Pass(
                self, [Addition(past, tokens[start : start + self.chunk_tokens], keeping)], ends_only=ends_only
            )
            yield current
            (past,) = current.pasts

    def after(self, past: Past, tokens: Tokens, keeping: Keeping) -> Past:
        """Runs tokens whose logits nobody wants."""
        for current in self.passes(past, tokens, keeping, ends_only=True):
            current.run()
            (past,) = current.pasts
        return past

    def logit_rows(self, tokens: Tokens, first: int = 0) -> Iterator[Array]:
        """The logits of tokens[first:], from a prefill of its own that holds only a few rows at a time."""
        past = self.after(self.reserve(Past(), len(tokens)), tokens[:first], Keeping())
        passes = self.passes(past, tokens[first:], Keeping())
        del past  # whose window and state would else be held to the end
        for current in passes:
            current.run()
            yield from current.logit_rows(0, current.rows)


class Pass:
    """New tokens of some sequences, on their way through the layers. Its rows are those tokens in order.

    It writes only beyond each past's end, so dropping it changes nothing. One that has raised must be dropped.
    With `ends_only` it gives logits for each sequence's last row alone, and spares the others whatever stores nothing.
    `drafts` of its rows are guesses, which need their logits too.
    """

    def __init__(self, runner: Runner, additions: list[Addition], *, ends_only: bool = False, drafts: int = 0) -> None:
        self._runner, self._engine, self._ends_only = runner, runner.engine, ends_only
        self.pasts: list[Past] = []  # valid once no layer is left
        self.ends: list[int] = []  # for each sequence, the row after its last
        self.rows, self.layers_left, self._advances = 0, self._engine.config.layers, []
        for before, tokens, keeping in additions:
            before = runner.prepare(before, before.length + len(tokens))
            with runner.lock:
                self._advances.append(advance := runner.pages.advance(before, tokens, keeping))
            self.pasts.append(advance.past)
            self.rows += len(tokens)
            self.ends.append(self.rows)
        self._epoch = -1  # of the pages' numbers in its placement
        self._is_decoding = self.rows == len(self.pasts) + drafts  # so every row is likely to be asked for its logits
        self._all_logits: Array | None = None

    def run(self, layers: int | None = None) -> int:
        """Advances by up to that many layers, or by all, and returns how many it was."""
        runner = self._runner
        left = total = self.layers_left if layers is None else min(layers, self.layers_left)
        while left:
            fitting = _SLICE_NANOSECONDS // (runner.pace * self.rows)
            count = left if left <= fitting else max(fitting, 1)
            with runner.lock:
                start = time.monotonic_ns()
                self._run_slice(count)
                runner.pace = (time.monotonic_ns() - start) // (count * self.rows) + 1
            left -= count
        return total

    def logits(self, rows: list[int]) -> Array:
        """int32 [rows, vocab] in units of LOGIT_SCALE, once no layer is left. The rows are in rising order."""
        if self._all_logits is not None:
            return self._all_logits if len(rows) == self.rows else self._all_logits[rows]
        if self._ends_only and not {row + 1 for row in rows} <= set(self.ends):
            raise ValueError("this pass has logits only for the last row of each sequence")
        hidden = Rows(self._hidden.codes[rows], self._hidden.scales[rows])
        with self._runner.lock:
            return self._engine.forward.logits(hidden, self._engine.threads)

    def logit_rows(self, start: int, end: int) -> Iterator[Array]:
        """Those rows' logits, of which it holds only a few at a time."""
        for row in range(start, end, LOGIT_ROWS):
            yield from self.logits(list(range(row, min(row + LOGIT_ROWS, end))))

    def _run_slice(self, count: int) -> None:
        forward, threads, layers = self._engine.forward, self._engine.threads, self._engine.config.layers
        first, pages = layers - self.layers_left, self._runner.pages
        if self._epoch != (epoch := pages.epoch):
            self._placement = self._engine.placer.placement(list(map(pages.chunk, self._advances)), self._ends_only)
            self._epoch = epoch
        if self._is_decoding and count == layers:
            # One call, since Python starts from cold caches after each that reads weights.
            self._all_logits = forward.decode(self._placement, threads)
        else:
            if not first:
                self._hidden = forward.embed(self._placement.tokens)
            forward.run(self._hidden, self._placement, first, first + count, threads)
        self.layers_left -= count

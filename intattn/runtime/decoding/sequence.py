"""A run of tokens with its caches, for callers that drive the model themselves."""

from collections.abc import Iterable
from typing import Any, NoReturn, cast

import numpy as np

from ...backend import Array
from ...checks import integer
from ..engine.past import Keeping, Past, Tokens, as_tokens
from ..engine.runner import Addition, Pass, Runner
from ..engine.saving import exported, imported
from ..formats.saved_state import Owner, read_state, write_state

KEEPING = Keeping(spares=3)  # since its owner may rewind to anywhere


def checked_budget(count: int | None, name: str) -> int | None:
    return None if count is None else integer(count, name, 1, 2**63 - 1)


class SequenceState:
    """What a sequence shares with the feeds and the requests that extend it.

    Its past may lack its last tokens, as after a rewind. They are `pending`, and go with whatever is fed next.
    """

    def __init__(self, runner: Runner, past: Past, pending: Iterable[int] = (), logits: Array | None = None) -> None:
        self.runner = runner
        self.replace(past, pending, logits)

    @property
    def past(self) -> Past:
        return self._contents[0]

    @property
    def pending(self) -> Tokens:
        return self._contents[1]

    @property
    def length(self) -> int:
        return self.past.length + len(self.pending)

    @property
    def tokens(self) -> Tokens:
        return self.past.tokens + self.pending

    def replace(self, past: Past, pending: Iterable[int] = (), logits: Array | None = None) -> None:
        """Abandons any feed."""
        self.writer: object = None  # stands for the one Feed that may write past the end
        self._contents = past, as_tokens(pending), logits  # one assignment, so that an interrupt cannot part them

    def past_of(self, length: int) -> Past:
        """Of the first tokens. Running any again rewrites their keys and values as they are, which disturbs no feed."""
        past = self.past.cut(length)
        return self.runner.after(past, self.tokens[past.length : length], KEEPING)

    def logits(self) -> Array:
        """The last token's."""
        if (logits := self._contents[2]) is None:
            past = self.past.cut(self.length - 1)
            for again in self.runner.passes(past, self.tokens[past.length :], KEEPING, ends_only=True):
                again.run()
            logits = again.logits([again.rows - 1])[0]
            self._contents = again.pasts[0] if self.pending else self.past, as_tokens(), logits
        return logits

    def fork(self) -> "SequenceState":
        past, pending, logits = self._contents
        return SequenceState(self.runner, past.share(past.length), pending, logits)


class Sequence:
    """From `Model.sequence` or `Model.restore`. For one thread at a time; a call that raises leaves it as it was."""

    def __init__(self, state: SequenceState, owner: Owner) -> None:
        self._state, self._owner = state, owner

    def __len__(self) -> int:
        return self._state.length

    def __repr__(self) -> str:
        return f"<Sequence of {len(self)} tokens for {self._owner.identity.name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sequence cannot be pickled or copied: use save() and Model.restore(), or fork()")

    @property
    def tokens(self) -> list[int]:
        return self._state.tokens.tolist()

    @property
    def logits(self) -> Array:
        """int32 [vocab], the last token's. After a rewind they cost a pass."""
        if not len(self):
            raise ValueError("an empty sequence has no logits")
        return self._state.logits().copy()

    def feed(self, ids: Any) -> Array:
        """Appends tokens, and returns the last one's logits as int32 [vocab]."""
        return cast(Array, self.begin(ids).step())

    def begin(self, ids: Any) -> "Feed":
        """`feed`, to be spread over several calls. Any other change to the sequence abandons it."""
        return Feed(self._state, self._state.runner.checked_ids(ids, "ids", after=len(self)))

    def fork(self) -> "Sequence":
        """An independent sequence with the same tokens. The two share their pages until one writes."""
        return Sequence(self._state.fork(), self._owner)

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens. Its next use computes again what a window or a state has forgotten."""
        if (length := integer(length, "length", 0, len(self))) < len(self):
            past = self._state.past.cut(length)
            self._state.replace(past, self._state.tokens[past.length : length])

    def save(self) -> bytes:
        """What `Model.restore` takes. The bytes depend only on the model and the tokens."""
        state = self._state
        logits = state.logits() if len(self) else np.zeros(0, np.int32)
        _, cached, first_key = self._owner.extent(len(self))
        caches = exported(state.runner, state.past_of(cached), first_key)
        return write_state(self._owner, np.array(state.tokens), logits, caches)


def restored(runner: Runner, owner: Owner, blob: Any) -> Sequence:
    """Checks all of the blob before it takes a page."""
    tokens, logits, caches, (_, cached, first_key) = read_state(owner, blob)
    if not len(tokens):
        return Sequence(SequenceState(runner, Past()), owner)
    ids = runner.checked_ids(tokens, "blob")
    past = imported(runner, ids[:cached], caches, first_key) if cached else Past()
    return Sequence(SequenceState(runner, past, ids[cached:], logits.astype(np.int32)), owner)


def checked_state(sequence: Any, runner: Runner) -> SequenceState:
    """Of a sequence that a request is to use as its cache."""
    if not isinstance(sequence, Sequence):
        raise TypeError(f"sequence must be a Sequence, not {type(sequence).__name__}")
    if sequence._state.runner is not runner:
        raise ValueError("sequence belongs to another Model")
    return sequence._state


class Feed:
    """Tokens that join a sequence once `step` has taken them through every layer."""

    def __init__(self, state: SequenceState, tokens: Tokens) -> None:
        self._state, self._tokens = state, state.pending + tokens
        self._past, self._end = state.past, state.length + len(tokens)  # the past grows with each finished pass
        self._current: Pass | None = None
        self._claim = state.writer = object()

    def step(self, layers: int | None = None, tokens: int | None = None) -> Array | None:
        """Runs up to that many layers on up to that many tokens, or all that is left.

        Returns the logits when it is done, and None until then.
        """
        layers, tokens, state = checked_budget(layers, "layers"), checked_budget(tokens, "tokens"), self._state
        if state.writer is not self._claim:
            raise ValueError("this feed is over: it finished or was interrupted, or its sequence has changed")
        running = state.writer = object()  # an exception leaves this in place, which ends the feed
        while layers != 0 and tokens != 0:
            current = self._current = self._current or self._next_pass(tokens)
            done = current.run(layers)
            if state.writer is not running:
                raise ValueError("another thread changed this sequence during a feed")
            layers = None if layers is None else layers - done
            tokens = None if tokens is None else max(tokens - current.rows, 0)
            if not current.layers_left:
                self._past, self._current = current.pasts[0], None
                if self._past.length == self._end:
                    logits = current.logits([current.rows - 1])[0]
                    state.replace(self._past, (), logits)
                    return logits.copy()
        state.writer = self._claim
        return None

    def _next_pass(self, most: int | None) -> Pass:
        runner, left = self._state.runner, self._end - self._past.length
        size = min(most or left, runner.chunk_tokens)
        if size < left:  # all its pages at once, so that a feed which cannot fit fails early
            self._past = runner.reserve(self._past, self._end)
        first = len(self._tokens) - left
        return Pass(runner, [Addition(self._past, self._tokens[first : first + size], KEEPING)], ends_only=True)

"""A run of tokens with its keys and values, for callers that drive the model themselves."""

from typing import Any, NoReturn, cast

import numpy as np

from ...backend import Array
from ...checks import integer
from ..engine.pages import Past, Tokens
from ..engine.runner import Pass, Runner
from ..formats.saved_state import Owner, read_state, write_state


def checked_budget(count: int | None, name: str) -> int | None:
    return None if count is None else integer(count, name, 1, 2**63 - 1)


class SequenceState:
    """What a sequence shares with the feeds and the requests that extend it."""

    def __init__(self, runner: Runner, past: Past, logits: Array | None = None) -> None:
        self.runner = runner
        self.replace(past, logits)

    @property
    def past(self) -> Past:
        return self._contents[0]

    def replace(self, past: Past, logits: Array | None = None) -> None:
        """Abandons any feed."""
        self.writer: object = None  # stands for the one Feed that may write past the end
        self._contents = past, logits  # one assignment, so that an interrupt cannot part them

    def logits(self) -> Array:
        """The last token's. Running it again rewrites its keys and values as they are, which disturbs no feed."""
        past, logits = self._contents
        if logits is None:
            again = Pass(self.runner, [(past.cut(past.length - 1), past.log[past.length - 1 : past.length])])
            again.run()
            logits = again.logits([0])[0]
            self._contents = past, logits
        return logits

    def fork(self) -> "SequenceState":
        past, logits = self._contents
        return SequenceState(self.runner, past.share(past.length), logits)


class Sequence:
    """From `Model.sequence` or `Model.restore`. For one thread at a time; a call that raises leaves it as it was."""

    def __init__(self, state: SequenceState, owner: Owner) -> None:
        self._state, self._owner = state, owner

    def __len__(self) -> int:
        return self._state.past.length

    def __repr__(self) -> str:
        return f"<Sequence of {len(self)} tokens for {self._owner.identity.name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sequence cannot be pickled or copied: use save() and Model.restore(), or fork()")

    @property
    def tokens(self) -> list[int]:
        return self._state.past.tokens.tolist()

    @property
    def logits(self) -> Array:
        """int32 [vocab], the last token's. After a rewind they cost one pass."""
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
        """Keeps the first `length` tokens."""
        if integer(length, "length", 0, len(self)) < len(self):
            self._state.replace(self._state.past.cut(int(length)))

    def save(self) -> bytes:
        """What `Model.restore` takes. The bytes depend only on the model and the tokens."""
        state = self._state
        logits = state.logits() if len(self) else np.zeros(0, np.int32)
        return write_state(self._owner, np.array(state.past.tokens), logits, state.runner.export(state.past))


def restored(runner: Runner, owner: Owner, blob: Any) -> Sequence:
    """Checks all of the blob before it takes a page."""
    tokens, logits, layers = read_state(owner, blob)
    if not len(tokens):
        return Sequence(SequenceState(runner, Past()), owner)
    past = runner.restore(runner.checked_ids(tokens, "blob"), layers)
    return Sequence(SequenceState(runner, past, logits.astype(np.int32)), owner)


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
        self._state, self._tokens = state, tokens
        self._past, self._end = state.past, state.past.length + len(tokens)  # the past grows with each finished pass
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
                    state.replace(self._past, logits)
                    return logits.copy()
        state.writer = self._claim
        return None

    def _next_pass(self, most: int | None) -> Pass:
        runner, left = self._state.runner, self._end - self._past.length
        size = min(most or left, runner.chunk_tokens)
        if size < left:  # all its pages at once, so that a feed which cannot fit fails early
            self._past = runner.reserve(self._past, self._end)
        first = len(self._tokens) - left
        return Pass(runner, [(self._past, self._tokens[first : first + size])], ends_only=True)

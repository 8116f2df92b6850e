"""A run of tokens with its keys and values, for callers that drive the model themselves."""

from typing import Any, NoReturn, cast

from ...backend import Array
from ...checks import integer
from ..engine.pages import Past, Tokens
from ..engine.runner import Flight, Runner
from ..formats import saved_state
from ..identity import Identity


def checked_layers(layers: int | None) -> int | None:
    return None if layers is None else integer(layers, "layers", 1, 2**63 - 1)


class Sequence:
    """From `Model.sequence` or `Model.restore`. For one thread at a time; a call that raises leaves it as it was."""

    def __init__(self, runner: Runner, identity: Identity, past: Past, logits: Array | None = None) -> None:
        self._runner, self._identity = runner, identity
        self._set(past, logits)

    def __len__(self) -> int:
        return len(self._past.tokens)

    def __repr__(self) -> str:
        return f"<Sequence of {len(self)} tokens for {self._identity.name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sequence cannot be pickled or copied: use save() and Model.restore(), or fork()")

    @property
    def tokens(self) -> list[int]:
        return self._past.tokens.tolist()

    @property
    def logits(self) -> Array:
        """int32 [vocab], the last token's. After a rewind they cost one step."""
        past, logits = self._state
        if not len(past.tokens):
            raise ValueError("an empty sequence has no logits")
        if logits is None:
            return cast(Array, Feed(self, past.cut(len(past.tokens) - 1), past.tokens[-1:]).step())
        return logits.copy()

    def feed(self, ids: Any) -> Array:
        """Appends tokens, and returns the last one's logits as int32 [vocab]."""
        return cast(Array, self.begin(ids).step())

    def begin(self, ids: Any) -> "Feed":
        """`feed`, to be spread over several calls. Any other change to the sequence abandons it."""
        return Feed(self, self._past, self._runner.checked_ids(ids, "ids", after=len(self)))

    def fork(self) -> "Sequence":
        """An independent sequence with the same tokens. The two share their pages until one writes."""
        past, logits = self._state
        return Sequence(self._runner, self._identity, past.share(len(past.tokens)), logits)

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        if integer(length, "length", 0, len(self)) < len(self):
            self._set(self._past.cut(int(length)))

    def save(self) -> bytes:
        """What `Model.restore` takes. The bytes depend only on the model and the tokens."""
        logits = self.logits if len(self) else None
        return saved_state.save(self._runner, self._identity, self._past, logits)

    @property
    def _past(self) -> Past:
        return self._state[0]

    def _set(self, past: Past, logits: Array | None = None) -> None:
        self._writer: object = None  # stands for the one Feed that may write past the end
        self._state = past, logits  # one assignment, so that an interrupt cannot part them


class Feed:
    """Tokens that join a sequence once `step` has taken them through every layer."""

    def __init__(self, sequence: Sequence, past: Past, tokens: Tokens) -> None:
        self._sequence, self._flights = sequence, sequence._runner.flights(past, tokens)
        self._end = len(past.tokens) + len(tokens)
        self._flight: Flight | None = None
        self._claim = sequence._writer = object()

    def step(self, layers: int | None = None) -> Array | None:
        """Runs that many layers, or all that are left. Returns the logits when it is done, and None until then."""
        budget, sequence = checked_layers(layers), self._sequence
        if sequence._writer is not self._claim:
            raise ValueError("this feed is over: it finished or was interrupted, or its sequence has changed")
        running = sequence._writer = object()  # an exception leaves this in place, which ends the feed
        while budget != 0:
            if self._flight is None or not self._flight.layers_left:
                self._flight = next(self._flights)
            flight = self._flight
            done = flight.run(budget)
            if sequence._writer is not running:
                raise ValueError("another thread changed this sequence during a feed")
            if not flight.layers_left and len(flight.pasts[0].tokens) == self._end:
                logits = flight.logits([flight.rows - 1])[0]
                sequence._set(flight.pasts[0], logits)
                return logits.copy()
            budget = None if budget is None else budget - done
        sequence._writer = self._claim
        return None

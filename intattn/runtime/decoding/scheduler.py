"""Generating for many requests at once. A single request is a batch of one."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend import Array
from ...checks import integer
from ..engine.pages import Past, as_tokens
from ..engine.runner import CHUNK_TOKENS, Flight, Runner
from .generation import Generation
from .sequence import Sequence, checked_layers
from .transcript import Transcript

MAX_BATCH_SIZE = 128
_NO_LOGITS = np.empty((0, 0), np.int32)
_RESERVED_TOKENS = 256  # of a reply; reserving them keeps batch mates' pages from interleaving


class _Request:
    def __init__(self, runner: Runner, transcript: Transcript, sequence: Sequence | None, prefix_cache: bool) -> None:
        self._runner, self.transcript, self._sequence = runner, transcript, sequence
        # A sequence may come from a blob, whose pages no other request should trust.
        self._cached = prefix_cache and sequence is None
        self.past: Past | None = None  # it holds pages only while it runs
        self.unfed = as_tokens(transcript.prompt)

    def start(self) -> Past:
        """Takes over what is known of the prompt. Its last token always runs, to give the first logits."""
        runner, prompt, past = self._runner, self.unfed, Past()
        if self._sequence is not None:
            known = self._sequence._past
            length = min(len(known.tokens), len(prompt) - 1)
            differing = np.flatnonzero(np.not_equal(known.tokens[:length], prompt[:length]))
            past = known.share(int(differing.min(initial=length)))
        elif self._cached:
            with runner.lock:
                past = runner.pages.recall(prompt[:-1])
        past = runner.reserve(past, len(prompt) + min(self.transcript.limit, _RESERVED_TOKENS))
        self.past, self.unfed = past, prompt[len(past.tokens) :]
        return past

    def land(self, past: Past, count: int, logits: Array | None) -> None:
        """Takes in a finished pass over `count` of its tokens; there are logits if those were the last."""
        transcript = self.transcript
        if transcript.result is not None:  # cancelled in flight
            return
        try:
            self.past = past
            if not transcript.tokens:
                self._remember(past)
            self.unfed = self.unfed[count:] if logits is None else as_tokens([transcript.advance(logits)])
        except BaseException:  # it may be between two states, so it cannot go on
            self.cancel()
            raise
        if transcript.result is not None:
            self._remember(past)
            if self._sequence is not None and logits is not None:
                self._sequence._set(past.cut(len(past.tokens)), logits.copy())
            self.past = None

    def cancel(self) -> None:
        self.transcript.finish("cancelled")
        self.past = None

    def _remember(self, past: Past) -> None:
        if self._cached:
            with self._runner.lock:
                self._runner.pages.remember(past)


_Share = tuple[_Request, int, bool]  # its tokens in a pass, and whether they are the last that it has to feed


class Batch:
    """Requests that share each pass over the weights; none changes another's result. For one thread at a time."""

    def __init__(self, runner: Runner, prepare: Callable[..., Transcript], size: int) -> None:
        self._runner, self._prepare, self._size = runner, prepare, integer(size, "size", 1, MAX_BATCH_SIZE)
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._unfinished: tuple[Flight, list[_Share]] | None = None

    def __len__(self) -> int:
        """The requests that have not finished."""
        return sum(request.transcript.result is None for request in {*self._running, *self._waiting})

    def __bool__(self) -> bool:
        return any(request.transcript.result is None for queue in (self._running, self._waiting) for request in queue)

    def add(
        self,
        prompt: Any,
        *,
        logprobs: bool = False,
        prefix_cache: bool = True,
        sequence: Sequence | None = None,
        **settings: Any,
    ) -> "Stream":
        """A request joins at the next step that has room. The arguments are those of `Model.generate`."""
        if sequence is not None:
            if not isinstance(sequence, Sequence):
                raise TypeError(f"sequence must be a Sequence, not {type(sequence).__name__}")
            if sequence._runner is not self._runner:
                raise ValueError("sequence belongs to another Model")
        request = _Request(self._runner, self._prepare(prompt, settings, logprobs), sequence, prefix_cache)
        self._waiting.append(request)
        return Stream(self, request)

    def step(self, layers: int | None = None) -> None:
        """One pass: a token for each running request, or a chunk of its prompt. Or only that many layers of it."""
        layers = checked_layers(layers)
        work, self._unfinished = self._unfinished or self._plan(), None  # so that an interrupted pass starts over
        if work is None:
            return
        flight, shares = work
        flight.run(layers)
        if flight.layers_left:
            self._unfinished = work
            return
        rows, end = [], 0
        for _, count, is_last in shares:
            end += count
            if is_last:
                rows.append(end - 1)
        logits, row = flight.logits(rows) if rows else _NO_LOGITS, 0
        for index, (request, count, is_last) in enumerate(shares):
            request.land(flight.pasts[index], count, logits[row] if is_last else None)
            row += is_last

    def _plan(self) -> tuple[Flight, list[_Share]] | None:
        running = []
        for request in self._running:
            if request.transcript.result is None:
                running.append(request)
        self._running = running
        while self._waiting and len(running) < self._size:
            if self._waiting[0].transcript.result is None and self._waiting[0] not in running:
                running.append(self._waiting[0])
            self._waiting.popleft()  # only now, so that an interrupt cannot lose it
        # Prompts are served in order, so the requests that decode come first, and prompts get the rest of the chunk.
        shares, feeds, room = [], [], CHUNK_TOKENS
        for request in running:
            if room:
                past = request.start() if request.past is None else request.past
                tokens = request.unfed[:room]
                feeds.append((past, tokens))
                shares.append((request, len(tokens), len(tokens) == len(request.unfed)))
                room -= len(tokens)
        return (Flight(self._runner, feeds), shares) if feeds else None


class Stream:
    """A request under way. Iterating runs its batch, and gives pieces that join to `result.text`."""

    def __init__(self, batch: Batch, request: _Request) -> None:
        self._batch, self._request = batch, request
        self._given = 0

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (piece := self.read()):
            if self.result is not None:
                raise StopIteration
            self._batch.step()
        return piece

    @property
    def tokens(self) -> list[int]:
        """Those chosen so far."""
        return list(self._request.transcript.tokens)

    @property
    def result(self) -> Generation | None:
        """None until the request ends."""
        return self._request.transcript.result

    def read(self) -> str:
        """The text that has arrived since the last piece, which may be none. This does not run the model."""
        piece = self._request.transcript.settled_text()[self._given :]
        self._given += len(piece)
        return piece

    def wait(self) -> Generation:
        """Runs the batch until this request ends."""
        while (result := self.result) is None:
            self._batch.step()
        return result

    def cancel(self) -> None:
        """Leaves the batch. `result` then holds what there is so far."""
        self._request.cancel()

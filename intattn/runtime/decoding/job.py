"""One request's share of the engine: its pages, and the tokens that it has yet to feed."""

import numpy as np

from ...backend import Array
from ..engine.pages import Past, Tokens, as_tokens
from ..engine.runner import Runner
from .sequence import SequenceState
from .transcript import Transcript

_RESERVED_TOKENS = 256  # of a reply; reserving them keeps batch mates' pages from interleaving


class Job:
    def __init__(
        self, runner: Runner, transcript: Transcript, sequence: SequenceState | None, prefix_cache: bool
    ) -> None:
        self._runner, self.transcript, self._sequence = runner, transcript, sequence
        # A sequence may come from a blob, whose pages no other request should trust.
        self._uses_prefix_cache = prefix_cache and sequence is None
        self._tokens = as_tokens(transcript.request.prompt)  # and then the reply's
        self.past: Past | None = None  # it holds pages only while it runs
        self.crowded_out = False  # there was no memory to start it beside its batch mates
        self.error: MemoryError | None = None

    @property
    def is_done(self) -> bool:
        return self.transcript.result is not None

    def next_tokens(self, room: int) -> tuple[Past, Tokens]:
        """Up to `room` tokens to feed, and the past that they follow, with pages for them."""
        past = self._start() if self.past is None else self.past
        tokens = self._tokens[past.length : past.length + room]
        self.past = self._runner.reserve(past, past.length + len(tokens))
        return self.past, tokens

    def is_fed(self, past: Past) -> bool:
        """Whether that past holds all of its tokens, so that the logits after it choose the next."""
        return past.length == len(self._tokens)

    def land(self, past: Past, logits: Array | None) -> None:
        """Takes in a finished pass. There are logits if it is fed."""
        if self.is_done:  # cancelled during the pass
            return
        try:
            self.past = past
            # From the last chunk but one, which a batch mate that starts beside the last can then use.
            if not self.transcript.tokens and len(self._tokens) - past.length <= self._runner.chunk_tokens:
                self._remember()
            if logits is not None:
                self._tokens.append(self.transcript.advance(logits))
        except BaseException:  # it may be between two states, so it cannot go on
            self._end("cancelled")
            raise
        if self.is_done and logits is not None:
            self._remember()
            if self._sequence is not None:
                self._sequence.replace(past.cut(past.length), logits.copy())
            self.past = None

    def cancel(self) -> None:
        self._remember()
        self._end("cancelled")

    def fail(self, error: MemoryError) -> None:
        self.error = error.with_traceback(None)  # whose frames hold pages
        self._end("error")

    def _end(self, ending: str) -> None:
        self.past = None
        self.transcript.finish(ending)

    def _start(self) -> Past:
        """Takes over what is known of the prompt. Its last token always runs, to give the first logits."""
        runner, prompt, past = self._runner, self._tokens, Past()
        if self._sequence is not None:
            known = self._sequence.past
            length = min(known.length, len(prompt) - 1)
            differing = np.flatnonzero(np.not_equal(known.log[:length], prompt[:length]))
            past = known.share(int(differing.min(initial=length)))
        elif self._uses_prefix_cache:
            with runner.lock:
                past = runner.pages.recall(prompt[:-1])
        return runner.reserve(past, len(prompt) + min(self.transcript.limit, _RESERVED_TOKENS))

    def _remember(self) -> None:
        if self._uses_prefix_cache and self.past is not None:
            with self._runner.lock:
                self._runner.pages.remember(self.past)

"""One request's share of the engine: its pages, the tokens that it has yet to feed, and those it has yet to give."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...backend import Array
from ..engine.pages import Past, Tokens, as_tokens
from ..engine.runner import Runner
from .drafting import Follower, Lookup
from .sequence import SequenceState
from .speculation import MAX_DRAFTS, Drafting
from .transcript import Transcript

_RESERVED_TOKENS = 256  # of a reply; reserving them keeps batch mates' pages from interleaving


class Drafts(NamedTuple):
    checked: int = 0
    kept: int = 0


class Job:
    """Right drafts choose several tokens in one pass. They are given one at each step, as without drafts."""

    def __init__(
        self, runner: Runner, transcript: Transcript, sequence: SequenceState | None, prefix_cache: bool
    ) -> None:
        self._runner, self.transcript, self._sequence = runner, transcript, sequence
        # A sequence may come from a blob, whose pages no other request should trust.
        self._uses_prefix_cache = prefix_cache and sequence is None
        self._tokens = as_tokens(transcript.request.prompt)  # and then every token chosen
        self._prompt_length = len(self._tokens)
        self.in_hand: deque[tuple[int, Array]] = deque()  # chosen but not given, with the logits that chose them
        self._lookup: Lookup | None = None
        self._follower: Follower | None = None
        self.drafts = Drafts()
        self.past: Past | None = None  # it holds pages only while it runs
        self.crowded_out = False  # there was no memory to start it beside its batch mates
        self.error: MemoryError | None = None

    @property
    def is_done(self) -> bool:
        return self.transcript.result is not None

    @property
    def is_decoding(self) -> bool:
        return len(self._tokens) > self._prompt_length

    @property
    def speculates(self) -> bool:
        return self._lookup is not None

    @property
    def may_run_ahead(self) -> bool:
        """Whether it can use a pass, although it has tokens in hand. A stop string may make that work vain."""
        return self.speculates and len(self.in_hand) <= MAX_DRAFTS and not self._has_chosen_last()

    def speculate(self, draft: Runner | None, prefix_cache: bool) -> None:
        self._lookup = Lookup(self._tokens)
        if draft is not None:
            vocab = self._runner.engine.config.vocab
            self._follower = Follower(draft, self._tokens, self.transcript.sampler, vocab, prefix_cache)

    def stop_speculating(self) -> None:
        self._lookup = self._follower = None

    def drafting(self) -> Drafting:
        room = self._prompt_length + self.transcript.limit - len(self._tokens) - 1
        return Drafting(self._lookup, self._follower, len(self.in_hand) + 1, room)

    def next_tokens(self, room: int) -> tuple[Past, Tokens]:
        """Up to `room` tokens to feed, and the past that they follow, with pages for them."""
        past = self._start() if self.past is None else self.past
        tokens = self._tokens[past.length : past.length + room]
        self.past = self._runner.reserve(past, past.length + len(tokens))
        return self.past, tokens

    def rows_to_choose_from(self, past: Past) -> int:
        """The last rows of the pass that ends on that past: none within the prompt, else one and the drafts."""
        return max(past.length - len(self._tokens) + 1, 0)

    def land(self, past: Past, logits: Array) -> None:
        """Takes in a finished pass, with the logits of those rows. Each chooses a token, until one is not the draft."""
        if self.is_done:  # cancelled during the pass
            return
        try:
            self.past, known = past, len(self._tokens)
            # From the last chunk but one, which a batch mate that starts beside the last can then use.
            if not self.is_decoding and known - past.length <= self._runner.chunk_tokens:
                self._remember()
            for position, row in enumerate(logits, known):
                token = self.transcript.sampler.next_token(row)
                self._tokens.append(token)
                self.in_hand.append((token, row))
                if position == past.length or token != past.log[position] or self._has_chosen_last():
                    break
            if len(logits) > 1:
                self.past = past.rewound(len(self._tokens) - 1)
                checked, kept = self.drafts
                self.drafts = Drafts(checked + len(logits) - 1, kept + len(self._tokens) - known - 1)
        except BaseException:  # it may be between two states, so it cannot go on
            self._end("cancelled")
            raise

    def give(self) -> None:
        """Moves one token in hand, if there is one, to the transcript."""
        if self.is_done or not self.in_hand:
            return
        try:
            token, logits = self.in_hand.popleft()
            self.transcript.accept(token, logits)
        except BaseException:
            self._end("cancelled")
            raise
        if self.is_done:
            self._remember()
            if self._sequence is not None and self.past is not None:
                self._sequence.replace(self._given_past(self.past), logits.copy())
            self._release()

    def cancel(self) -> None:
        self._remember()
        self._end("cancelled")

    def fail(self, error: MemoryError) -> None:
        self.error = error.with_traceback(None)  # whose frames hold pages
        self._end("error")

    def _has_chosen_last(self) -> bool:
        is_full = len(self._tokens) - self._prompt_length == self.transcript.limit
        return is_full or self.transcript.is_stop_token(self._tokens[-1])

    def _given_past(self, past: Past) -> Past:
        return past.cut(past.length - len(self.in_hand))

    def _release(self) -> None:
        self.past = None
        self.in_hand.clear()
        self.stop_speculating()

    def _end(self, ending: str) -> None:
        self._release()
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
                self._runner.pages.remember(self._given_past(self.past))
        if self._follower is not None:
            self._follower.remember()

"""The job of generating: the tokens that it has chosen, those that it has yet to give, and its drafts."""

from collections import deque
from typing import NamedTuple

from ...backend import Array
from ..engine.past import Past, as_tokens
from ..engine.runner import Pass, Runner
from .constraint import ConstraintError
from .drafting import Follower, Lookup
from .guide import Guide
from .job import Job
from .sequence import SequenceState
from .shares import Party
from .speculation import MAX_DRAFTS, Drafting
from .transcript import Transcript

MASK_SECONDS = 0.003  # that a step waits for masks from other threads


class Drafts(NamedTuple):
    checked: int = 0
    kept: int = 0


class ReplyJob(Job):
    """Right drafts choose several tokens in one pass. They are given one at each step, as without drafts."""

    def __init__(
        self,
        runner: Runner,
        transcript: Transcript,
        guide: Guide | None,
        sequence: SequenceState | None,
        party: Party,
        prefix_cache: bool,
    ) -> None:
        super().__init__(runner, as_tokens(transcript.request.prompt), sequence, party, prefix_cache)
        self.transcript, self._guide = transcript, guide
        if guide:
            guide.work_on(party.helper)
        self._prompt_length = len(self._tokens)  # every token chosen follows
        self._in_hand: deque[tuple[int, Array]] = deque()  # chosen but not given, with the logits that chose them
        self._lookup: Lookup | None = None
        self._follower: Follower | None = None
        self._is_abandoned = False
        self.drafts = Drafts()

    @property
    def is_done(self) -> bool:
        return self._is_abandoned or self.transcript.result is not None

    @property
    def is_ahead(self) -> bool:
        return bool(self._in_hand)

    @property
    def is_decoding(self) -> bool:
        """Whether it has only the tokens that it chose last to feed. A state goes back to before its right drafts."""
        past = self.past
        return past is not None and self._prompt_length <= past.length and 0 < self.unfed <= MAX_DRAFTS + 1

    @property
    def mask_bytes(self) -> int:
        return self._guide.bytes_held if self._guide else 0

    @property
    def speculates(self) -> bool:
        return self._lookup is not None

    @property
    def may_run_ahead(self) -> bool:
        """Whether it can use a pass, although it has tokens in hand. A stop string may make that work vain."""
        return self.speculates and len(self._in_hand) <= MAX_DRAFTS and not self._has_chosen_last() and self.is_ready()

    def is_ready(self, seconds: float = 0) -> bool:
        return self._guide is None or self._guide.is_ready(seconds)

    def speculate(self, draft: Runner | None, prefix_cache: bool) -> None:
        self._lookup = Lookup(self._tokens)
        if draft is not None:
            vocab = self._runner.config.vocab
            self._follower = Follower(
                draft, self._tokens, self.transcript.sampler, vocab, self.party.cache if prefix_cache else None
            )

    def stop_speculating(self) -> None:
        self._lookup = self._follower = None

    def drop_draft_pages(self) -> bool:
        did, self._follower = self._follower is not None, None
        return did

    def drafting(self) -> Drafting:
        """It starts with the tokens that a constraint forces, which always pay."""
        room = min(self._tokens_to_come() - 1, MAX_DRAFTS)
        forced = self._guide.forced()[:room] if self._guide and self.speculates else []
        return Drafting(self._lookup, self._follower, len(self._in_hand) + 1 + len(forced), room, forced)

    def rows_to_choose_from(self, past: Past) -> int:
        """None within the prompt, else one and the drafts."""
        return max(past.length - len(self._tokens) + 1, 0)

    def land(self, past: Past, logits: Array, current: Pass, end: int) -> None:
        """Each row chooses a token, until one is not the draft."""
        if self.is_done:  # cancelled during the pass
            return
        try:
            self.past, known = past, len(self._tokens)
            if known == self._prompt_length <= past.length:
                self.remember()
            for position, row in enumerate(logits, known):
                token = self.transcript.sampler.next_token(row)
                self._tokens.append(token)
                self._in_hand.append((token, row))
                if position == past.length or token != past.log[position] or self._has_chosen_last():
                    break
                if not self.is_ready(MASK_SECONDS):
                    break
            if len(logits) > 1:
                self.past = past.rewound(len(self._tokens) - 1)
                checked, kept = self.drafts
                self.drafts = Drafts(checked + len(logits) - 1, kept + len(self._tokens) - known - 1)
        except (ConstraintError, MemoryError) as error:
            while self._in_hand:
                self.transcript.accept(*self._in_hand.popleft())
            self.fail(error)
        except BaseException:  # it may be between two states, so it cannot go on
            self._end("cancelled")
            raise

    def give(self) -> None:
        """Moves one token in hand, if there is one, to the transcript."""
        if self.is_done or not self._in_hand:
            return
        try:
            token, logits = self._in_hand.popleft()
            self.transcript.accept(token, logits)
        except BaseException:
            self._end("cancelled")
            raise
        if self.is_done:
            self.remember()
            if self._sequence is not None and self.past is not None:
                past = self._settled_past(self.past)
                self._sequence.replace(past, self._tokens[past.length : self._settled_length()], logits.copy())
            self._release()

    def abandon(self) -> None:
        """As `cancel`, but it makes no result, which for many long replies would hold up the batch."""
        self.remember()
        self._release()
        self._is_abandoned = True

    def set_aside(self) -> None:
        self.stop_speculating()
        super().set_aside()

    def _has_chosen_last(self) -> bool:
        return not self._tokens_to_come() or self.transcript.is_stop_token(self._tokens[-1])

    def _tokens_to_come(self) -> int:
        return self._prompt_length + self.transcript.limit - len(self._tokens)

    def _first_wanted(self) -> int:
        return len(self._tokens) - 1

    def _settled_length(self) -> int:
        """Up to the last token that it has given, which needs no caches."""
        return max(len(self._tokens) - len(self._in_hand) - 1, self._prompt_length)

    def _settled_past(self, past: Past) -> Past:
        return past.cut(min(past.length, self._settled_length()))

    def _release(self) -> None:
        self.past = None
        self._in_hand.clear()
        if self._guide:
            self._guide.close()
        self.stop_speculating()

    def _end(self, ending: str) -> None:
        self._release()
        self.transcript.finish(ending)

    def remember(self) -> None:
        super().remember()
        if self._follower is not None:
            self._follower.remember()

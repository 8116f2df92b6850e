"""One request from logits to result: its tokens, its end and its receipt. Generating and verifying share it."""

from dataclasses import replace
from typing import cast

from ...backend import Array
from ..formats import receipt
from ..formats.chain import first_link, hash_logits, next_link
from ..formats.masks import Masks
from ..formats.receipt import Reading, Receipt
from ..text.calls.writing import call_id
from ..text.parts import Parts, ReplyLayout, Splitter
from ..text.released_reply import ReleasedReply
from ..text.reply import Reply, Stops
from .constraint import library_version
from .generation import Generation
from .guide import MaskSource
from .request import Intake, Request
from .sampling import Sampler
from .scores import Scores


def with_parts(result: Generation, layout: ReplyLayout) -> Generation:
    splitter = Splitter(layout)
    reasoning, answer = Parts.of(splitter.push(result.text, is_last=True))
    calls = [
        {"id": call_id(f"{result.digest} {index}"), "type": "function", "function": call._asdict()}
        for index, call in enumerate(splitter.calls)
    ]
    thought = reasoning if splitter.thought.has_thought else None
    return replace(result, answer_only=answer, reasoning=thought, tool_calls=calls or None)


class Transcript:
    def __init__(self, intake: Intake, request: Request, masks: MaskSource | None, scores: Scores | None) -> None:
        self._engine, self._tokenizer, self._identity = intake.runner.engine, intake.tokenizer, intake.identity
        self.request, self._settings = request, request.settings
        self._has_text = intake.has_text
        self.limit = self._limit_within(request.context)
        self.masks, self.scores = masks, scores
        self.sampler = Sampler(self._engine.backend, request.settings, request.prompt, masks)
        self._reply = self._new_reply(request.reading)
        self.tokens: list[int] = []
        self._logits_hashes: list[bytes] = []
        self.result: Generation | None = None
        if not self.limit:
            self.finish("length")

    def advance(self, logits: Array) -> int:
        """Takes the logits of the last token so far, and chooses the next."""
        token = self.sampler.next_token(logits)
        self.accept(token, logits)
        return token

    def accept(self, token: int, logits: Array) -> None:
        """The second half of `advance`, for a caller that has asked the sampler itself."""
        self._logits_hashes.append(hash_logits(logits))
        if self.scores is not None:
            self.scores.add(logits, token)
        self.tokens.append(token)  # last, so that an interrupt leaves no token without its hash
        if self._settings.stop:
            self._follow()
        if ending := self._ending(self._reply):
            self.finish(ending)

    def link_after(self, link: bytes, index: int) -> bytes:
        """The chain's next, for the token at that index."""
        mask = self.masks.masks[index] if self.masks else None
        return next_link(link, self._logits_hashes[index], self.tokens[index], mask)

    def is_stop_token(self, token: int) -> bool:
        return token in self._settings.stop_tokens or token in self.request.turn_ends

    def settled_pieces(self) -> list[str]:
        """The start of the final text, as far as it is certain."""
        if self._has_text:
            self._follow()
        return cast(Reply, self._reply).pieces  # only verifying reads by the released rules, and it does not stream

    def finish(self, ending: str) -> None:
        """Ends the request: by "stop", by "length", or early, as "cancelled" or with an "error"."""
        if self.result is not None:
            return
        text, reason = self._outcome(self._reply, ending)
        # A receipt names only what decided its result, so that equal results have equal digests.
        settings = self._deciding_settings()
        context = self.request.context if self._context_decided(ending) else None
        reading = None if self._first_reading_agrees(ending, text, reason) else self.request.reading
        links = [first_link(self._identity, settings, context, self.request.prompt)]
        count, scores = len(self.tokens), self.scores
        for index in range(count):
            links.append(self.link_after(links[-1], index))
        chain = [link.hex() for link in links]
        masks = None
        if self.masks:
            first = self.masks.first_tightened
            masks = Masks.packed(library_version(), self.masks.masks[:count], first is not None and first < count)
        prompt = self.request.prompt
        record = Receipt(self._identity, settings, prompt, self.tokens[:], text, reason, chain, context, reading, masks)
        logprobs = scores.logprobs[:count] if scores else None
        candidates = scores.candidates[:count] if scores and scores.candidates is not None else None
        result = Generation(text, self.tokens[:], reason, chain[-1], logprobs, receipt.write(record), candidates)
        self.result = with_parts(result, self.request.layout) if self.request.layout else result

    def _limit_within(self, context: int) -> int:
        return min(self._settings.max_tokens, context - len(self.request.prompt))

    def _new_reply(self, reading: Reading | None, stops: Stops | None = None) -> Reply | ReleasedReply:
        if reading is None:
            return ReleasedReply(self._tokenizer.unamended, self._settings.stop)
        tokenizer = self._tokenizer if reading.amended else self._tokenizer.unamended
        prompt = self.request.prompt if reading.continues else ()
        return Reply(tokenizer, stops or self._settings.stops, prompt, verbatim=self.masks is not None)

    def _follow(self) -> None:
        """Only callers that stream or give stop strings pay for decoding at each token."""
        try:
            self._reply.follow(self._spoken())
        except BaseException:  # an interrupt may have left it between two states
            self._reply = self._new_reply(self.request.reading)
            raise

    def _ends_on_stop_token(self) -> bool:
        return bool(self.tokens) and (self.tokens[-1] in self._settings.stop_tokens or self._cut_by_turn_end())

    def _cut_by_turn_end(self) -> bool:
        """At the limit it cuts nothing. The tokens are then those of plain `generate`, so the digest must be too."""
        last, settings = self.tokens[-1], self._settings
        return last in self.request.turn_ends and last not in settings.stop_tokens and len(self.tokens) < self.limit

    def _spoken(self) -> list[int]:
        return self.tokens[:-1] if self._ends_on_stop_token() else self.tokens

    def _ending(self, reply: Reply | ReleasedReply) -> str | None:
        """Why the request ends here, if it does, with a reply that has followed every token."""
        if reply.stopped or self._ends_on_stop_token():
            return "stop"
        return "length" if len(self.tokens) == self.limit else None

    def _outcome(self, reply: Reply | ReleasedReply, ending: str) -> tuple[str, str]:
        """The text and the finish reason. The end of the text may complete a stop string."""
        text, stopped = reply.final(self._spoken()) if self._has_text else ("", False)
        return text, "stop" if stopped and ending == "length" else ending

    def _deciding_settings(self) -> dict[str, object]:
        """The end of a turn is among the stop tokens if the reply ended on it."""
        settings = self._settings
        if self.tokens and self._cut_by_turn_end():
            settings = replace(settings, stop_tokens=tuple(sorted({*settings.stop_tokens, *self.request.turn_ends})))
        if settings.think_end and not settings.has_masks and not self._thought_decided():
            settings = replace(settings, think_start=None, think_end=None)
        return settings.to_stored()

    def _thought_decided(self) -> bool:
        """Whether a stop string would have ended the reply within its thought."""
        plain = self._new_reply(self.request.reading, self._settings.stops._replace(thinking=None))
        return plain.final(self._spoken()) != self._reply.final(self._spoken())

    def _context_decided(self, ending: str) -> bool:
        """Whether the model's own context would have refused the request, or ended it elsewhere."""
        own = self._engine.config.context
        own_limit, count = self._limit_within(own), len(self.tokens)
        return len(self.request.prompt) >= own or count > own_limit or (ending == "length" and count < own_limit)

    def _first_reading_agrees(self, ending: str, text: str, reason: str) -> bool:
        """Whether the rules of receipt version 1 end on the same token, with the same text."""
        if self.request.reading is None or not self._has_text:
            return True
        reply = self._new_reply(None)
        if self._settings.stop:
            reply.follow(self.tokens[:-1])
            if reply.stopped:
                return False
            reply.follow(self._spoken())
        its_ending = self._ending(reply) if ending in ("stop", "length") else ending
        return its_ending is not None and self._outcome(reply, its_ending) == (text, reason)

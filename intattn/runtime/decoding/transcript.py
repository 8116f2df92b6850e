"""One request from logits to result: its tokens, its end and its receipt. Generating and verifying share it."""

from dataclasses import replace
from typing import cast

from ...backend import Array
from ..formats import receipt
from ..formats.chain import first_link, hash_logits, next_link
from ..formats.receipt import Reading, Receipt
from ..text.released_reply import ReleasedReply
from ..text.reply import Reply
from .generation import Generation
from .request import Intake, Request
from .sampling import Sampler, log_probability


class Transcript:
    def __init__(self, intake: Intake, request: Request, logprobs: bool = False) -> None:
        self._engine, self._tokenizer, self._identity = intake.runner.engine, intake.tokenizer, intake.identity
        self.request, self._settings = request, request.settings
        self._has_text = intake.tokenizer.assets.tokenizer_json is not None
        self.limit = self._limit_within(request.context)
        self.sampler = Sampler(self._engine.backend, request.settings, request.prompt)
        self._reply = self._new_reply(request.reading)
        self.tokens: list[int] = []
        self.logits_hashes: list[bytes] = []
        self._logprobs: list[float] | None = [] if logprobs else None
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
        self.logits_hashes.append(hash_logits(logits))
        if self._logprobs is not None:
            self._logprobs.append(log_probability(self._engine.backend, logits, token))
        self.tokens.append(token)  # last, so that an interrupt leaves no token without its hash
        if self._settings.stop:
            self._follow()
        if ending := self._ending(self._reply):
            self.finish(ending)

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
        for logits_hash, token in zip(self.logits_hashes, self.tokens, strict=False):
            links.append(next_link(links[-1], logits_hash, token))
        chain = [link.hex() for link in links]
        record = Receipt(
            self._identity, settings, self.request.prompt, list(self.tokens), text, reason, chain, context, reading
        )
        logprobs = None if self._logprobs is None else self._logprobs[: len(self.tokens)]
        self.result = Generation(text, list(self.tokens), reason, chain[-1], logprobs, receipt.write(record))

    def _limit_within(self, context: int) -> int:
        return min(self._settings.max_tokens, context - len(self.request.prompt))

    def _new_reply(self, reading: Reading | None) -> Reply | ReleasedReply:
        if reading is None:
            return ReleasedReply(self._tokenizer.unamended, self._settings.stop)
        tokenizer = self._tokenizer if reading.amended else self._tokenizer.unamended
        return Reply(tokenizer, self._settings.stop, self.request.prompt if reading.continues else ())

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
        return settings.to_stored()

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

"""One request from logits to result: its tokens, its digest chain and its end. Generating and verifying share it."""

import struct
import sys

from blake3 import blake3

from ...backend import Array
from ...fixed import ARITHMETIC_VERSION
from ..engine.engine import Engine
from ..engine.pages import Tokens
from ..identity import Identity
from ..text.reply import Reply, cut_at_stop
from ..text.tokenizer import Tokenizer
from .generation import Generation
from .sampling import Sampler, log_probability
from .settings import Settings, counted_ids

RECEIPT_FORMAT, RECEIPT_VERSION = "intattn receipt", 1


def hash_logits(logits: Array) -> bytes:
    return blake3((logits if sys.byteorder == "little" else logits.byteswap()).data.cast("B")).digest()


class Transcript:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        identity: Identity,
        prompt: Tokens,
        settings: Settings,
        logprobs: bool = False,
    ) -> None:
        context = engine.config.context
        if len(prompt) >= context:
            raise ValueError(f"prompt fills the model's context of {context} tokens, and leaves no room for a reply")
        self._has_text = tokenizer.assets.tokenizer_json is not None
        if settings.stop and not self._has_text:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        self._backend, self._tokenizer, self._identity, self._settings = engine.backend, tokenizer, identity, settings
        self.prompt: list[int] = prompt.tolist()
        self.limit = min(settings.max_tokens, context - len(prompt))
        self.tokens: list[int] = []
        self._sampler = Sampler(engine.backend, settings, self.prompt)
        self._reply = Reply(tokenizer, settings.stop)
        self._logprobs: list[float] | None = [] if logprobs else None
        head = RECEIPT_FORMAT.encode() + struct.pack("<II", RECEIPT_VERSION, ARITHMETIC_VERSION) + identity.key
        self.links = [blake3(head + settings.to_bytes() + counted_ids(self.prompt)).digest()]
        self.result: Generation | None = None
        if not self.limit:
            self.finish("length")

    def advance(self, logits: Array) -> int:
        """Takes the logits of the last token so far, and chooses the next."""
        token, settings = self._sampler.next_token(logits), self._settings
        self.links.append(blake3(self.links[-1] + hash_logits(logits) + token.to_bytes(4, "little")).digest())
        if self._logprobs is not None:
            self._logprobs.append(log_probability(self._backend, logits, token))
        self.tokens.append(token)  # last, so that an interrupt leaves no token without its link
        if token in settings.stop_tokens or (settings.stop and self._followed().stopped):
            self.finish("stop")
        elif len(self.tokens) == self.limit:
            self.finish("length")
        return token

    def settled_text(self) -> str:
        """The start of the final text, as far as it is certain."""
        if self.result is not None:
            return self.result.text
        return self._followed().text if self._has_text else ""

    def finish(self, reason: str) -> None:
        if self.result is not None:
            return
        tokens, settings = self.tokens, self._settings
        spoken = tokens[:-1] if tokens and tokens[-1] in settings.stop_tokens else tokens
        text, stopped = cut_at_stop(self._tokenizer.decode(spoken) if self._has_text else "", settings.stop)
        reason = "stop" if stopped and reason == "length" else reason
        links = [link.hex() for link in self.links[: len(tokens) + 1]]
        name, revision, digest, *_ = self._identity
        receipt = {
            "format": RECEIPT_FORMAT,
            "version": RECEIPT_VERSION,
            "arithmetic": ARITHMETIC_VERSION,
            "model": {"name": name, "revision": revision, "digest": digest},
            "settings": settings.to_dict(),
            "prompt": self.prompt,
            "tokens": list(tokens),
            "text": text,
            "finish_reason": reason,
            "chain": links,
        }
        logprobs = None if self._logprobs is None else self._logprobs[: len(tokens)]
        self.result = Generation(text, list(tokens), reason, links[-1], logprobs, receipt)

    def _followed(self) -> Reply:
        # Only callers that stream or give stop strings pay for decoding at each step.
        try:
            self._reply.follow(self.tokens)
        except BaseException:  # an interrupt may have left it between two states
            self._reply = Reply(self._tokenizer, self._settings.stop)
            raise
        return self._reply

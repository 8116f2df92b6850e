"""From what a caller asks for to all that decides its result, checked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..engine.runner import Runner
from ..formats.receipt import Reading, Receipt
from ..identity import Identity
from ..text.long_text import TooLongError
from ..text.tokenizer import Tokenizer
from .settings import Settings
from .speculation import Speculator

# For each token of the context. No tokenizer packs more, so longer text is refused unread.
MAX_CHARACTERS = 64


class Request(NamedTuple):
    prompt: list[int]
    settings: Settings
    context: int
    reading: Reading | None  # None for the rules of receipt version 1
    turn_ends: tuple[int, ...] = ()  # end a chat's reply, as the stop tokens do


class Intake:
    """Makes the requests of one model."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, identity: Identity, draft: Runner | None = None) -> None:
        self.runner, self.tokenizer, self.identity = runner, tokenizer, identity
        self.speculator = Speculator(runner, draft)

    def from_prompt(self, prompt: Any, given: dict[str, Any]) -> Request:
        settings, context = self._settings(given), self.runner.context
        if isinstance(prompt, str):
            with self._bounded(len(prompt), "prompt"):
                prompt = self.tokenizer.encode(prompt, limit=context)
        return Request(self._prompt(prompt, context), settings, context, self._reading(continues=True))

    def from_messages(self, messages: Any, template_options: dict[str, Any], given: dict[str, Any]) -> Request:
        settings, context = self._settings(given), self.runner.context
        prompt = self._prompt(self.encode_chat(messages, template_options, limit=context), context)
        turn_ends = self.tokenizer.turn_end_tokens if given.get("stop_tokens") is None else ()
        reachable = tuple(token for token in turn_ends if token < self.runner.engine.config.vocab)
        return Request(prompt, settings, context, self._reading(template_options["continue_last"]), reachable)

    def from_receipt(self, receipt: Receipt) -> Request:
        """Under the receipt's own context and rules of text, whatever this model was loaded with."""
        context = self.runner.engine.config.checked_context(receipt.context)
        return Request(
            self._prompt(receipt.prompt, context), self._settings(receipt.settings), context, receipt.reading
        )

    def encode_chat(self, messages: Any, template_options: dict[str, Any], limit: int | None = None) -> list[int]:
        listed = messages if isinstance(messages, list | tuple) else ()  # the tokenizer names any other fault
        contents = (message.get("content") for message in listed if isinstance(message, Mapping))
        with self._bounded(sum(len(content) for content in contents if isinstance(content, str)), "messages"):
            return self.tokenizer.encode_chat(messages, **template_options, limit=limit)

    def _settings(self, given: dict[str, Any]) -> Settings:
        config = self.runner.engine.config
        settings = Settings.checked(given, vocab=config.vocab, stop_tokens=config.stop_tokens)
        if settings.stop and self.tokenizer.assets.tokenizer_json is None:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        return settings

    def _prompt(self, ids: Any, context: int) -> list[int]:
        prompt = self.runner.checked_ids(ids, "prompt", context=context)
        if len(prompt) == context:
            remedy = self.runner.longer_context(context)
            raise ValueError(
                f"prompt fills the model's context of {context} tokens, and leaves no room for a reply{remedy}"
            )
        return prompt.tolist()

    def _reading(self, continues: bool) -> Reading:
        return Reading(bool(continues), amended=bool(self.tokenizer.assets.amendments))

    @contextmanager
    def _bounded(self, characters: int, name: str) -> Iterator[None]:
        """Around tokenizing a text, which may turn out too long. One that is far too long is not read at all."""
        context = self.runner.context
        try:
            if characters > MAX_CHARACTERS * context:
                raise TooLongError(f"{name} has {characters} characters, too long for the context of {context} tokens")
            yield
        except TooLongError as error:
            raise ValueError(f"{error}{self.runner.longer_context(context)}") from None

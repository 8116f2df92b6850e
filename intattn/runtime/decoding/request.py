"""From what a caller asks for to all that decides its result, checked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ..engine.runner import Runner
from ..formats.receipt import Reading, Receipt
from ..identity import Identity
from ..text.long_text import TooLongError
from ..text.parts import END_THINK, THINK, ReplyLayout
from ..text.schemas import exact_grammar, exact_schema
from ..text.tokenizer import Tokenizer
from ..text.tools import Toolset
from .constraint import Compiler, MaskSource
from .scores import Scores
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
    layout: ReplyLayout | None = None  # of a chat's reply
    masks: MaskSource | None = None  # for a constraint; they serve one reply


class ChatOptions(NamedTuple):
    """The arguments of `Model.encode_chat`, unchecked."""

    template_args: Mapping[str, Any] | None = None
    continue_last: bool = False
    control_tokens: bool = False
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def toolset(self) -> Toolset | None:
        return Toolset.checked(self.tools, self.tool_choice, self.parallel_tool_calls)


class Intake:
    """Makes the requests of one model."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, identity: Identity, draft: Runner | None = None) -> None:
        self.runner, self.tokenizer, self.identity = runner, tokenizer, identity
        self.config = runner.config
        self.speculator = Speculator(runner, draft)
        self.compiler = Compiler(tokenizer, self.config.vocab, self.config.stop_tokens)
        self.has_text = tokenizer.assets.tokenizer_json is not None

    def token_bytes(self, token: int) -> bytes:
        return self.compiler.vocabulary.bytes_of(token) if self.has_text else b""

    def scores(self, top: int) -> Scores:
        return Scores(self.runner.backend, self.token_bytes, top)

    def ids_of(self, text_or_ids: Any, name: str) -> Any:
        """Text as `encode` gives it. Anything else is the caller's to check."""
        if not isinstance(text_or_ids, str):
            return text_or_ids
        with self._bounded(len(text_or_ids), name):
            return self.tokenizer.encode(text_or_ids, limit=self.runner.context)

    def continuation(self, text_or_ids: Any, name: str) -> Any:
        """Text as the tokens that add exactly it."""
        if not isinstance(text_or_ids, str):
            return text_or_ids
        with self._bounded(len(text_or_ids), name):
            self.tokenizer.check_text(text_or_ids, name, self.runner.context)
            return self.compiler.vocabulary.spell(text_or_ids)

    def from_prompt(self, prompt: Any, given: dict[str, Any]) -> Request:
        settings, context = self._new_settings(given), self.runner.context
        ids = self._prompt(self.ids_of(prompt, "prompt"), context)
        masks = self.compiler.constraint(settings) if settings.constraint else None
        return Request(ids, settings, context, self._reading(continues=True), masks=masks)

    def from_messages(self, messages: Any, options: ChatOptions, given: dict[str, Any]) -> Request:
        asked, context, tools = self._new_settings(given), self.runner.context, options.toolset()
        prompt = self._prompt(self.encode_chat(messages, options, tools, limit=context), context)
        turn_ends = self.tokenizer.turn_end_tokens if given.get("stop_tokens") is None else ()
        reachable = tuple(token for token in turn_ends if token < self.config.vocab)
        settings, masks = self._with_tools(asked, tools) if tools and tools.functions else asked, None
        if settings.constraint:  # the masks allow every stop token, so the receipt must name them all
            settings = replace(settings, stop_tokens=tuple(sorted({*settings.stop_tokens, *reachable})))
            masks = self.compiler.constraint(settings, None if settings.constraint == asked.constraint else "tools")
        reading = self._reading(options.continue_last)
        return Request(prompt, settings, context, reading, reachable, self._layout(prompt, asked, tools), masks)

    def from_receipt(self, receipt: Receipt) -> Request:
        """Under the receipt's own context and rules of text, whatever this model was loaded with. It has no masks."""
        context = self.config.checked_context(receipt.context)
        return Request(
            self._prompt(receipt.prompt, context), self._settings(receipt.settings), context, receipt.reading
        )

    def encode_chat(
        self, messages: Any, options: ChatOptions, tools: Toolset | None, limit: int | None = None
    ) -> list[int]:
        listed = messages if isinstance(messages, list | tuple) else ()  # the tokenizer names any other fault
        contents = (message.get("content") for message in listed if isinstance(message, Mapping))
        with self._bounded(sum(len(content) for content in contents if isinstance(content, str)), "messages"):
            return self.tokenizer.encode_chat(
                messages,
                template_args=options.template_args,
                continue_last=options.continue_last,
                control_tokens=options.control_tokens,
                tools=tools,
                limit=limit,
            )

    def _with_tools(self, settings: Settings, tools: Toolset) -> Settings:
        """Calls are held to their tools by a grammar, which is a setting like any other."""
        if settings.constraint and settings.schema is None:
            raise ValueError(f"{settings.constraint[0]} cannot go with tools; a schema can")
        if tools.is_free and settings.schema is None:
            return settings
        if settings.stop:
            raise ValueError("stop cannot go with tools that are required, strict or not parallel: it could cut a call")
        form, special_token = self.tokenizer.call_form, self.compiler.vocabulary.special_token
        grammar = tools.grammar(form, special_token, settings.schema, self._takes_bare_calls(settings, tools))
        return replace(settings, schema=None, grammar=grammar)

    def _takes_bare_calls(self, asked: Settings, tools: Toolset) -> bool:
        """Small models often leave out the tags. No grammar could tell such a call from a JSON answer, or hold one
        that follows thinking.
        """
        return asked.schema is None and (tools.is_free or not self.tokenizer.knows_thinking)

    def _layout(self, prompt: list[int], asked: Settings, tools: Toolset | None) -> ReplyLayout:
        may_think = self.tokenizer.knows_thinking
        _, constraint = asked.constraint or ("", END_THINK)
        may_end_thinking = may_think and END_THINK in constraint and not (tools and tools.required)
        is_thinking = may_end_thinking and self.tokenizer.decode(prompt[-16:]).rstrip().endswith(THINK)
        if tools and tools.functions:
            return ReplyLayout(
                may_think,
                is_thinking,
                self.tokenizer.call_form,
                tools.functions.keys(),
                self._takes_bare_calls(asked, tools),
            )
        return ReplyLayout(may_think, is_thinking)

    def _new_settings(self, given: dict[str, Any]) -> Settings:
        settings = self._settings(given)
        if settings.grammar is not None:
            return replace(settings, grammar=exact_grammar(settings.grammar))
        return settings if settings.schema is None else replace(settings, schema=exact_schema(settings.schema))

    def _settings(self, given: dict[str, Any]) -> Settings:
        settings = Settings.checked(given, vocab=self.config.vocab, stop_tokens=self.config.stop_tokens)
        if settings.stop and not self.has_text:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        if settings.constraint and not self.has_text:
            raise ValueError(f"{settings.constraint[0]} needs a tokenizer, and this model has none")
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

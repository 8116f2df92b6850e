"""From what a caller asks for to all that decides its result, checked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..engine.runner import Runner
from ..formats.receipt import Reading, Receipt
from ..identity import Identity
from ..tables.forms import Thinking
from ..text.calls.grammar import CallGrammar
from ..text.calls.reading import Calling
from ..text.long_text import TooLongError
from ..text.parts import ReplyLayout
from ..text.schemas.loosening import first_enforceable
from ..text.schemas.mending import exact_grammar, exact_schema
from ..text.thinking import is_left_open
from ..text.tokenizer import Tokenizer
from ..text.tools import Toolset
from .constraint import Compiler
from .guide import Guide
from .scores import Scores
from .settings import Settings, checked_thinking_budget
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
    label: str | None = None  # what messages call its constraint, if not by the setting's name


class ChatOptions(NamedTuple):
    """The arguments of `Model.encode_chat`, unchecked."""

    template_args: Mapping[str, Any] | None = None
    continue_last: bool = False
    control_tokens: bool = False
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    schema: Any = None
    thinking_budget: int | None = None

    def toolset(self) -> Toolset | None:
        return Toolset.checked(self.tools, self.tool_choice, self.parallel_tool_calls, self.schema)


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
        if (budget := checked_thinking_budget(given.get("thinking_budget"))) is not None and self.has_text:
            settings = _with_thinking(settings, self._thinking_after(ids)[1], budget)
        return Request(ids, settings, context, self._reading(continues=True))

    def from_messages(self, messages: Any, given: dict[str, Any]) -> Request:
        """`given` has the chat's options among the settings."""
        options = ChatOptions(**{name: given[name] for name in ChatOptions._fields if name in given})
        own = {name: value for name, value in given.items() if name == "schema" or name not in ChatOptions._fields}
        context, tools = self.runner.context, options.toolset()
        settings = self._new_settings(own | {"stop": None} if tools and tools.schema else own)
        prompt = self._prompt(self.encode_chat(messages, options, tools, limit=context), context)
        turn_ends = self.tokenizer.turn_end_tokens if given.get("stop_tokens") is None else ()
        calling, label = None, None
        if tools and tools.functions:
            calling = tools.calling(self.tokenizer.call_form, self.tokenizer.thinking is not None)
            settings, label = self._with_tools(settings, tools, calling), "tools"
            waits_on = self.tokenizer.backend.token_to_id(calling.form.turn_end)
            turn_ends += () if waits_on is None or not turn_ends else (waits_on,)
        reachable = tuple(token for token in turn_ends if token < self.config.vocab)
        if settings.constraint:  # the masks allow every stop token, so the receipt must name them all
            settings = replace(settings, stop_tokens=tuple(sorted({*settings.stop_tokens, *reachable})))
        shown, free = self._thinking_after(prompt, messages[-1] if options.continue_last else None)
        settings = _with_thinking(settings, free, options.thinking_budget)
        layout = ReplyLayout(settings.thinking or shown, calling)
        return Request(prompt, settings, context, self._reading(options.continue_last), reachable, layout, label)

    def guide(self, request: Request, *, is_proven: bool = False) -> Guide | None:
        """It serves one reply."""
        settings = request.settings
        return Guide(self.compiler, settings, request.label, is_proven=is_proven) if settings.has_masks else None

    def from_receipt(self, receipt: Receipt) -> Request:
        """Under the receipt's own context and rules of text, whatever this model was loaded with."""
        context = self.config.checked_context(receipt.context)
        return Request(
            self._prompt(receipt.prompt, context), self._settings(receipt.settings), context, receipt.reading
        )

    def encode_chat(
        self, messages: Any, options: ChatOptions, tools: Toolset | None, limit: int | None = None
    ) -> list[int]:
        listed = messages if isinstance(messages, list | tuple) else ()  # the tokenizer names any other fault
        budget, arguments = checked_thinking_budget(options.thinking_budget), options.template_args
        thinking = self.tokenizer.thinking if budget is not None else None
        if thinking and isinstance(arguments, Mapping | None):
            arguments = {"enable_thinking": bool(budget), **(arguments or {})}
        with self._bounded(sum(_characters(one) for one in listed if isinstance(one, Mapping)), "messages"):
            if len(listed) > self.runner.context:
                raise TooLongError(f"{len(listed)} messages are too many for the context of {self.runner.context}")
            ids = self.tokenizer.encode_chat(
                messages,
                template_args=arguments,
                continue_last=options.continue_last,
                control_tokens=options.control_tokens,
                tools=tools,
                limit=limit,
            )
        if thinking and not budget and self._ends_on(ids, thinking.start):  # the template cannot be told not to think
            ids += self.compiler.vocabulary.tag_tokens(thinking.end)
        return ids

    def _with_tools(self, settings: Settings, tools: Toolset, calling: Calling) -> Settings:
        """Calls are held to their tools by a grammar, which is a setting like any other. No stop string cuts one."""
        if settings.constraint and settings.schema is None:
            raise ValueError(f"{settings.constraint[0]} cannot go with tools; a schema can")
        if tools.is_free:
            return settings
        writer = CallGrammar(calling, self.compiler.vocabulary.special_token)
        grammar = tools.grammar(writer, settings.schema, partial(self.compiler.check, "grammar"))
        stop = () if tools.is_required else settings.stop
        call_start = (calling.form.opening or "{") if stop else None
        return replace(settings, schema=None, grammar=grammar, stop=stop, call_start=call_start)

    def _thinking_after(self, prompt: list[int], continued: Any = None) -> tuple[Thinking | None, Thinking | None]:
        """The thought that a reply is split by; and the same again, unless the prompt has left no place for one."""
        if (form := self.tokenizer.thinking) is None:
            return None, None
        is_inside = continued is not None and is_left_open(form, repr(continued))
        if self._ends_on(prompt, form.start) or (is_inside and is_left_open(form, self.tokenizer.decode(prompt))):
            return (opened := form._replace(start="")), opened
        return form, None if continued is not None or self._ends_on(prompt, form.end) else form

    def _ends_on(self, prompt: list[int], tag: str) -> bool:
        return self.tokenizer.decode(prompt[-32:]).rstrip().endswith(tag)

    def _new_settings(self, given: dict[str, Any]) -> Settings:
        """Less the thinking's budget, which depends on the prompt."""
        if not isinstance(strict := given.get("strict", True), bool):
            raise TypeError(f"strict must be True or False, not {type(strict).__name__}")
        settings = self._settings({k: v for k, v in given.items() if k not in ("strict", "thinking_budget")})
        if settings.grammar is not None:
            return replace(settings, grammar=exact_grammar(settings.grammar))
        if settings.schema is None:
            return settings
        if strict:
            return replace(settings, schema=exact_schema(settings.schema))
        check = partial(self.compiler.check, "schema", name="schema")
        return replace(settings, schema=first_enforceable(settings.schema, "schema", False, check))

    def _settings(self, given: dict[str, Any]) -> Settings:
        settings = Settings.checked(given, vocab=self.config.vocab, stop_tokens=self.config.stop_tokens)
        if settings.stop and not self.has_text:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        if (settings.constraint or settings.think_end) and not self.has_text:
            raise ValueError(f"{(settings.constraint or ['think_end'])[0]} needs a tokenizer, and this model has none")
        return settings

    def _prompt(self, ids: Any, context: int) -> list[int]:
        prompt = self.runner.checked_ids(ids, "prompt", context=context)
        if len(prompt) == context:
            remedy = self.runner.longer_context(context)
            raise TooLongError(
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
            raise TooLongError(f"{error}{self.runner.longer_context(context)}") from None


def _characters(message: Mapping[str, Any]) -> int:
    """Of its text and of its calls' arguments, as far as they are plain strings."""
    texts = [message.get("content")]
    for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
        match call:
            case {"function": {"arguments": arguments}}:
                texts.append(arguments)
    return sum(len(text) for text in texts if isinstance(text, str))


def _with_thinking(settings: Settings, thinking: Thinking | None, budget: int | None) -> Settings:
    """A regex or a grammar that spells the thought's end has its own rules for the thought."""
    thinking = settings.thinking or thinking
    if thinking is None or not (settings.constraint or settings.stop or budget is not None):
        return settings
    if thinking.end in (settings.regex or settings.grammar or "") and not settings.thinking:
        if budget:
            raise ValueError(f"thinking_budget cannot go with a constraint that holds {thinking.end}")
        return settings
    if budget == 0 and settings.constraint and thinking.start:  # which alone keeps a thought out
        return settings
    limit = 0 if budget is None else max(budget, 1)
    return replace(settings, think_start=thinking.start or None, think_end=thinking.end, thinking_budget=limit)

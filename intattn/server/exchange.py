"""What the routes that generate share: their common fields, and the way from a body to its answer."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from ..runtime.decoding.generation import Generation
from ..runtime.decoding.scheduler import Batch
from ..runtime.decoding.settings import NAMES
from ..runtime.model import Model
from ..runtime.results.choices import ending, model_fields, usage
from ..runtime.tables.limits import MAX_TOP_LOGPROBS
from .worker import Order, Update

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Fields(BaseModel):
    """A field that is not listed is refused, since it might change the result. Null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(Fields):
    """The engine checks its own settings, so they are left as they come."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    temperature: Any = 1.0
    top_p: Any = None
    stop: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    # Ours.
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    stop_tokens: Any = None
    regex: Any = None
    grammar: Any = None
    receipt: bool = False
    # These change no result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    def settings(self, choice: int = 0) -> Json:
        given = {name: value for name, value in vars(self).items() if name in NAMES and value is not None}
        return given | {"seed": (self.seed + choice) % 2**64}


class ChatFields(Fields):
    tools: list[Json] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    # Ours. Other servers have taught clients the second name.
    template_args: Json | None = Field(
        default=None, validation_alias=AliasChoices("template_args", "chat_template_kwargs")
    )
    continue_last: bool = False

    def chat_options(self, messages: list[Json]) -> Json:
        options = {name: getattr(self, name) for name in ChatFields.model_fields}
        has_used_tools = any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        return options | {"tools": self.tools or ([] if has_used_tools else None)}


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced in any case
    json_schema: Json | None = Field(default=None, alias="schema")


class Format(NamedSchema):
    """Flat, as the Responses API has it."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    def settings(self) -> Json:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("a format of the type json_schema needs a schema")
        schemas = {"json_object": {"type": "object"}, "json_schema": self.json_schema}
        return {"schema": schemas[self.type]} if self.type in schemas else {}


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()

    def settings(self) -> Json:
        return Format(type=self.type, schema=self.json_schema.json_schema).settings()


def with_known_role(message: Json, where: str) -> Json:
    role = message.get("role")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"{where} must have the role system, developer, user, assistant or tool, not {role!r:.40}")
    for name in ("audio", "function_call"):
        if message.get(name) is not None:
            raise ValueError(f"{where}.{name} is not supported")
    return message | {"role": "system" if role == "developer" else role}


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


class Exchange(ABC):
    """One request and its answer."""

    id_prefix: str
    choices = 1

    def __init__(self, model: Model, body: Body) -> None:
        self.model, self._common = model, body
        self.order = Order(body.stream)
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())

    @abstractmethod
    def add_to(self, batch: Batch) -> None:
        """Puts each part in the order as it is added, so that a later refusal can cancel it."""

    @abstractmethod
    def whole(self, updates: list[Update]) -> Json:
        """The answer, from one update for each choice."""

    def opening(self) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def chunks(self, update: Update) -> Iterator[str]: ...

    @abstractmethod
    def closing(self) -> Iterator[str]: ...

    def failure(self, body: Json) -> str:
        """The last event of a stream that cannot go on."""
        return event(body)

    def receipt(self, result: Generation) -> Json:
        return {"receipt": result.receipt} if self._common.receipt else {}


class ChoicesExchange(Exchange):
    """For the two routes whose answers hold `choices`, `n` for each prompt."""

    whole_kind: str
    chunk_kind: str

    def __init__(self, model: Model, body: Body, n: int, prompts: int) -> None:
        super().__init__(model, body)
        self._n, self.choices = n, n * prompts

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """The fields that are the route's own."""

    def whole(self, updates: list[Update]) -> Json:
        choices = [self.framed(update, self.choice(update)) for update in updates]
        return self.envelope(self.whole_kind, choices) | {"usage": self._usage()}

    def chunk(self, choice: Json) -> str:
        usage = {"usage": None} if self._common.stream_options.include_usage else {}
        return event(self.envelope(self.chunk_kind, [choice]) | usage)

    def closing(self) -> Iterator[str]:
        if self._common.stream_options.include_usage:
            yield event(self.envelope(self.chunk_kind, []) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def framed(self, update: Update, fields: Json) -> Json:
        choice = {"index": update.choice, "logprobs": None, "finish_reason": None} | fields
        return choice | ending(update.result) | self.receipt(update.result) if update.result else choice

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created}
        return head | model_fields(self.model) | {"choices": choices}

    def _usage(self) -> Json:
        return usage([stream.result for stream in self.order.streams if stream.result], self._n)

"""The fields that the routes share, and the options of the Python API that they stand for."""

from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from ..runtime.decoding.settings import NAMES
from ..runtime.tables.limits import MAX_TOP_LOGPROBS
from ..runtime.text.conversation import text_of

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # else pydantic lists the faults of a million items
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

THINKING_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192, "xhigh": 32768, "max": 131072}
_UNKNOWN_FIELDS = 8  # that pydantic gets to see, aliases among them


class Fields(BaseModel):
    """A field that is not listed is refused, since it might change the result. Null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        others = islice((name for name in given if name not in known and given[name] is not None), _UNKNOWN_FIELDS)
        return {name: given[name] for name in (*known, *others) if given.get(name) is not None}


class Sampling(Fields):
    """The engine checks its own settings, so they are left as they come."""

    model: str | None = None
    stream: bool = False
    temperature: Any = 1.0
    top_p: Any = None
    # Ours, in one API or in both.
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    stop_tokens: Any = None
    regex: Any = None
    grammar: Any = None
    thinking_budget: Any = None
    receipt: bool = False
    # These change no result.
    metadata: Any = None
    service_tier: Any = None

    def settings(self) -> Json:
        """Other servers have taught clients that -1 is no limit, and that an empty string is no stop."""
        given = {name: value for name, value in vars(self).items() if name in NAMES and value is not None}
        if given.get("top_k") == -1:
            del given["top_k"]
        if isinstance(stop := given.get("stop"), str | list):
            given["stop"] = [string for string in ([stop] if isinstance(stop, str) else stop) if string != ""]
        return given | {"seed": self.seed % 2**64}


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(Sampling):
    """Of OpenAI's routes."""

    stream_options: StreamOptions = StreamOptions()
    stop: Any = None
    # These change no result.
    user: Any = None
    store: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None


class TemplateFields(Fields):
    # Ours. Other servers have taught clients the second name.
    template_args: Json | None = Field(
        default=None, validation_alias=AliasChoices("template_args", "chat_template_kwargs")
    )


class ChatFields(TemplateFields):
    tools: Items[Json] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    continue_last: bool = False  # ours

    def chat_options(self, messages: list[Json]) -> Json:
        return {name: getattr(self, name) for name in ChatFields.model_fields} | offered(self.tools, messages)


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = False
    json_schema: Json | None = Field(default=None, alias="schema")


class Format(NamedSchema):
    """Flat, as the Responses API has it."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    def settings(self) -> Json:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("a format of the type json_schema needs a schema")
        schemas = {"json_object": {"type": "object"}, "json_schema": self.json_schema}
        return {"schema": schemas[self.type], "strict": self.strict} if self.type in schemas else {}


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()

    def settings(self) -> Json:
        return Format(type=self.type, schema=self.json_schema.json_schema, strict=self.json_schema.strict).settings()


def offered(tools: list[Json] | None, messages: list[Json]) -> Json:
    """Earlier calls need an empty list at least, to be shown to the model."""
    has_used_tools = any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
    return {"tools": tools or ([] if has_used_tools else None)}


def budget_of(effort: str | None) -> Json:
    return {} if effort is None else {"thinking_budget": THINKING_BUDGETS[effort]}


def token_limit(given: Any, context: int) -> Json:
    return {"max_tokens": context if given is None or given == -1 else given}


def with_known_role(message: Json, where: str) -> Json:
    role = message.get("role")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"{where} must have the role system, developer, user, assistant or tool, not {role!r:.40}")
    for name in ("audio", "function_call"):
        if message.get(name) is not None:
            raise ValueError(f"{where}.{name} is not supported")
    return message | {"role": "system" if role == "developer" else role}


def with_one_system(messages: list[Json]) -> list[Json]:
    """Several are joined at the start, since some templates drop or refuse any but the first."""
    system = [message for message in messages if message["role"] == "system"]
    if len(system) < 2:
        return messages
    try:
        joined = "\n\n".join(map(text_of, system))
    except (KeyError, TypeError):
        raise ValueError("the content of a system or developer message must be text") from None
    return [{"role": "system", "content": joined}, *(message for message in messages if message["role"] != "system")]

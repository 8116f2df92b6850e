"""Rendering a checkpoint's chat template, in a sandbox and with no clock or randomness."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from ...files import one_line

# Templates that print today's date get this one, which Llama 3's templates also use when there is no clock.
TEMPLATE_DATE = datetime(2024, 7, 26)


def _strftime_now(pattern: str) -> str:
    """Names are filled in here, since strftime would take them from the locale."""
    names = {"%b": "Jul", "%B": "July", "%a": "Fri", "%A": "Friday", "%p": "AM"}
    for code, name in names.items():
        pattern = pattern.replace(code, name)
    return TEMPLATE_DATE.strftime(pattern)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationBlock(Extension):
        """{% generation %} marks the assistant's text for training; here it only passes its body through."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationBlock]
    )
    del environment.filters["random"], environment.globals["lipsum"]
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})


def _check_messages(messages: Any) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts with 'role' and 'content', not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages must not be empty")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"messages[{index}] must be a dict with 'role' and 'content', not {type(message).__name__}")
        for key in ("role", "content"):
            if key not in message:
                raise ValueError(f"messages[{index}] has no {key!r}")
            if not isinstance(message[key], str):
                raise TypeError(f"messages[{index}][{key!r}] must be a str, not {type(message[key]).__name__}")


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]) -> str:
    """The prompt for the assistant's next turn."""
    _check_messages(messages)
    variables = {"messages": [dict(message) for message in messages], "tools": None, "documents": None}
    try:
        return _compile(template).render({**special_tokens, **variables}, add_generation_prompt=True)
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the chat template failed on these messages: {one_line(error)}") from None

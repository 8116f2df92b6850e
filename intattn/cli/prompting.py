"""What the commands that generate share: sampling flags, prompts, and how results are shown."""

import argparse
import json
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from ..files import one_line
from ..runtime.decoding.settings import NAMES, Settings

if TYPE_CHECKING:
    from ..runtime.decoding.generation import Generation
    from ..runtime.decoding.scheduler import Stream
    from ..runtime.model import Model

_FLAGS = {
    "max_tokens": "the longest reply",
    "temperature": "0 takes the likeliest token",
    "top_k": "sample among the N likeliest tokens; 0 for all",
    "top_p": "sample among the likeliest tokens that make up this share",
    "min_p": "drop tokens less likely than this share of the likeliest",
    "repetition_penalty": "above 1, discourages tokens that are in the prompt or reply already",
    "seed": "a seed gives the same text on every machine",
}


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    group = parser.add_argument_group("sampling")
    for name, summary in _FLAGS.items():
        default = getattr(Settings, name)
        flag, metavar = "--" + name.replace("_", "-"), "N" if isinstance(default, int) else "X"
        group.add_argument(
            flag, type=type(default), default=default, metavar=metavar, help=f"{summary} (default: {default})"
        )
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply before this text; repeatable")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that a bad flag is reported before a model is downloaded."""
    options = {name: getattr(args, name) for name in NAMES if hasattr(args, name)}
    Settings.checked(options, vocab=1, stop_tokens=())
    return options


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def check_prompt(text: str, raw: bool, system: str | None) -> None:
    if raw and system is not None:
        raise ValueError("a system message needs the chat template, so it cannot go with a raw prompt")
    if not (text if raw else text.strip()):
        raise ValueError("the prompt is empty")


def prompt_for(model: "Model", text: str, raw: bool, system: str | None) -> str | list[int]:
    return text if raw else model.encode_chat([*opening(system), {"role": "user", "content": text}])


def print_stream(stream: "Stream") -> None:
    for piece in stream:
        sys.stdout.write(piece)
        sys.stdout.flush()
    print(flush=True)


def result_fields(result: "Generation") -> dict[str, Any]:
    names = ("text", "tokens", "finish_reason", "digest", "logprobs")
    return {name: getattr(result, name) for name in names if getattr(result, name) is not None}


def json_object(text: str, name: str) -> dict[str, Any]:
    """A repeated key is refused, since readers disagree on which one counts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key {key!r:.40} is repeated")
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""  # a batch line has a number of its own
        raise ValueError(f"{name} is not valid JSON: {error.msg} ({line}column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {one_line(error)}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not a {type(value).__name__}")
    return value

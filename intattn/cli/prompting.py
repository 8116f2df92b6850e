"""What the commands that generate share: sampling flags, prompts, and how results are shown."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from ..files import json_object
from ..quoting import printable
from ..runtime.decoding.settings import NAMES, Settings, checked_thinking_budget
from ..runtime.results.line import result_fields
from .common import add_draft_argument, print_json
from .stdio import read_input_text, report

if TYPE_CHECKING:
    from ..runtime.decoding.stream import Stream

_FLAGS = {
    "max_tokens": "the longest reply",
    "temperature": "0 takes the likeliest token",
    "top_k": "sample among the N likeliest tokens; 0 for all",
    "top_p": "sample among the likeliest tokens that make up this share",
    "min_p": "drop tokens less likely than this share of the likeliest",
    "repetition_penalty": "above 1, discourages tokens that are in the prompt or reply already",
    "presence_penalty": "lowers the logit of each token that is in the reply already, in nats",
    "frequency_penalty": "the same, for each time that it is there",
    "seed": "a seed gives the same text on every machine",
}


def add_prompting_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat template")
    group.add_argument("--system", metavar="TEXT", help="a system message")
    group.add_argument(
        "--template-args", type=_json_flag, metavar="JSON", help='its variables, such as {"enable_thinking": false}'
    )
    group.add_argument("--control-tokens", action="store_true", help="let messages spell the model's special tokens")
    group = parser.add_argument_group("sampling")
    for name, summary in _FLAGS.items():
        default = getattr(Settings, name)
        flag, metavar = "--" + name.replace("_", "-"), "N" if isinstance(default, int) else "X"
        group.add_argument(
            flag, type=type(default), default=default, metavar=metavar, help=f"{summary} (default: {default})"
        )
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply before this text; repeatable")
    group.add_argument(
        "--logit-bias", type=_json_flag, metavar="JSON", help='nats to add by token, such as {"13": -100}'
    )
    group.add_argument("--thinking-budget", type=int, metavar="N", help="the longest thought, in tokens; 0 for none")
    group = parser.add_argument_group("holding the reply to a form").add_mutually_exclusive_group()
    group.add_argument("--schema", metavar="FILE", help="a JSON schema: a file, or the JSON itself")
    group.add_argument("--regex", metavar="PATTERN", help="a regular expression")
    group.add_argument("--grammar", metavar="FILE", help="a grammar in Lark or GBNF")
    speed = parser.add_argument_group("speculation, which changes no result").add_mutually_exclusive_group()
    add_draft_argument(speed)
    speed.add_argument("--no-speculate", dest="speculate", action="store_false", help="check no drafts at all")


def _json_flag(text: str) -> dict[str, Any]:
    try:
        return json_object(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that a bad flag is reported before a model is downloaded."""
    options = {name: getattr(args, name) for name in NAMES if hasattr(args, name)}
    if args.schema is not None:
        is_inline = args.schema.lstrip().startswith("{")
        options["schema"] = json_object(*((args.schema, "--schema") if is_inline else read_input_text(args.schema)))
    if args.grammar is not None:
        options["grammar"] = read_input_text(args.grammar)[0].strip()  # so that an editor's last line keeps the digest
    checked_thinking_budget(args.thinking_budget)
    Settings.checked(options | {"thinking_budget": 0}, vocab=2**32, stop_tokens=())
    return options | {"speculate": args.speculate}


def chat_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"template_args": args.template_args, "control_tokens": args.control_tokens}


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def messages_for(text: str, system: str | None) -> list[dict[str, str]]:
    return [*opening(system), {"role": "user", "content": text}]


def check_prompt(text: str, raw: bool) -> None:
    if not (text if raw else text.strip()):
        raise ValueError("the prompt is empty")


def print_reply(stream: "Stream", max_tokens: int, *, as_json: bool) -> None:
    if as_json:
        print_json(result_fields(stream.wait()))
        return
    to_terminal = sys.stdout.isatty()
    for piece in stream:
        print(printable(piece, keep="\n\t") if to_terminal else piece, end="", flush=True)
    print(flush=True)
    result = stream.wait()
    if result.finish_reason == "length" and (to_terminal or sys.stderr.isatty()):
        cause = "--max-tokens allows no more" if len(result.tokens) == max_tokens else "the model's context is full"
        report(f"the reply was cut after {len(result.tokens)} tokens: {cause}")

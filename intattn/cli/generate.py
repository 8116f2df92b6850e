"""intattn generate"""

import argparse
import os
from typing import Any

from ..files import json_value
from ..runtime.text.tools import Toolset
from .batch_file import numbered_lines, run_lines
from .common import add_model_arguments, load_model
from .prompting import add_prompting_arguments, chat_options, check_prompt, messages_for, print_reply, sampling_options
from .receipt_file import check_destination, write_receipt
from .stdio import STDIN, input_is_waiting, read_input, read_input_text, report, same_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the user's message")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt-file", metavar="FILE", help="the prompt, or what follows it; - is standard input")
    source.add_argument("--batch", metavar="FILE", help='JSON Lines such as {"prompt": "Hi", "seed": 1}, in and out')
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming text")
    parser.add_argument("--logprobs", action="store_true", help="add each token's log-probability; implies --json")
    parser.add_argument(
        "--top-logprobs", type=int, default=0, metavar="N", help="and those of the N likeliest tokens; implies --json"
    )
    parser.add_argument(
        "--tools", metavar="FILE", help="a JSON list of functions that the reply may call; implies --json"
    )
    parser.add_argument("--tool-choice", default="auto", metavar="NAME", help="auto, none, required or a tool's name")
    parser.add_argument(
        "--receipt", metavar="FILE", help="write a receipt for `intattn verify`; - prints it as the last line"
    )
    add_prompting_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    options = sampling_options(args) | {"logprobs": args.logprobs, "top_logprobs": args.top_logprobs}
    chat = chat_options(args) | _tool_options(args)
    if args.batch is not None:
        lines = numbered_lines(*read_input(args.batch))
        return run_lines(load_model(args), lines, args, options, chat)
    _answer(args, options, chat)
    if not _is_prompt_file(STDIN, args) and input_is_waiting():  # asked last, which gives a slow writer the most time
        report("standard input was not read: --prompt-file - adds it to the prompt")
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.prompt is None and args.prompt_file is None and args.batch is None:
        raise argparse.ArgumentError(None, "give a PROMPT, --prompt-file (- is standard input) or --batch")
    if args.prompt is not None and args.batch is not None:
        raise argparse.ArgumentError(None, "a PROMPT cannot go with --batch")
    if args.batch is not None and args.receipt is not None:
        raise ValueError('--receipt takes one prompt; in a batch file, give a line "receipt": true')
    for flag, value in (("--system", args.system), ("--template-args", args.template_args), ("--tools", args.tools)):
        if args.raw and value is not None:
            raise ValueError(f"{flag} needs the chat template, so it cannot go with --raw")
    if [args.prompt_file, args.batch, args.schema, args.grammar, args.tools].count("-") > 1:
        raise ValueError("only one flag can read standard input")


def _tool_options(args: argparse.Namespace) -> dict[str, Any]:
    tools = None if args.tools is None else json_value(*read_input_text(args.tools))
    Toolset.checked(tools, args.tool_choice, True)  # before a model is downloaded
    return {"tools": tools, "tool_choice": args.tool_choice}


def _answer(args: argparse.Namespace, options: dict[str, Any], chat: dict[str, Any]) -> None:
    text = _prompt(args)
    if args.receipt is not None:
        if os.path.isfile(args.receipt) and _is_prompt_file(args.receipt, args):
            raise ValueError(f"cannot write the receipt to {args.receipt}: it is the prompt file")
        check_destination(args.receipt)
    model = load_model(args)
    if args.raw:
        stream = model.generate(text, stream=True, **options)
    else:
        stream = model.chat(messages_for(text, args.system), stream=True, **options, **chat)
    print_reply(stream, args.max_tokens, as_json=bool(args.json or args.logprobs or args.top_logprobs or args.tools))
    if args.receipt is not None:
        write_receipt(args.receipt, stream.wait().receipt)


def _is_prompt_file(file: str | int, args: argparse.Namespace) -> bool:
    return args.prompt_file is not None and same_file(file, STDIN if args.prompt_file == "-" else args.prompt_file)


def _prompt(args: argparse.Namespace) -> str:
    parts = []
    if args.prompt is not None:
        check_prompt(args.prompt, args.raw)
        parts.append(args.prompt)
    if args.prompt_file is not None:
        parts.append(_prompt_in(args.prompt_file, args.raw))
    return "\n\n".join(parts)


def _prompt_in(path: str, raw: bool) -> str:
    """What an editor adds must not change the reply: its kind of line end, and the one that closes the file."""
    text, name = read_input_text(path)
    text = text.removesuffix("\n") if raw else text.strip()
    if not text:
        raise ValueError(f"{name} is empty: it holds no prompt")
    return text

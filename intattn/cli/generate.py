"""intattn generate"""

import argparse
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from ..files import MAX_BYTES, decode_text, replacing
from .batch_file import numbered_lines, run_lines
from .common import add_engine_arguments, load_model, print_json
from .prompting import add_sampling_arguments, check_prompt, print_stream, prompt_for, result_fields, sampling_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="the user's message")
    source.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file; - is standard input")
    source.add_argument("--batch", metavar="FILE", help='JSON Lines such as {"prompt": "Hi", "seed": 1}, in and out')
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming text")
    parser.add_argument("--logprobs", action="store_true", help="add each token's log-probability; implies --json")
    parser.add_argument("--receipt", metavar="FILE", help="write a receipt for `intattn verify`")
    add_sampling_arguments(parser)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = sampling_options(args)
    if args.raw and args.system is not None:
        raise ValueError("--system needs the chat template, so it cannot go with --raw")
    if args.batch is not None:
        if args.receipt is not None:
            raise ValueError('--receipt takes one prompt; in a batch file, give a line "receipt": true')
        lines = numbered_lines(*_read(args.batch))
        return run_lines(load_model(args), lines, args, options)

    text = _prompt_in(args.prompt_file, args.raw) if args.prompt is None else args.prompt
    check_prompt(text, args.raw, args.system)
    if args.receipt is not None:
        _check_destination(Path(args.receipt))
    model = load_model(args)
    stream = model.generate(
        prompt_for(model, text, args.raw, args.system), stream=True, logprobs=args.logprobs, **options
    )
    if args.json or args.logprobs:
        print_json(result_fields(stream.wait()))
    else:
        print_stream(stream)
    if args.receipt is not None:
        with replacing(Path(args.receipt)) as file:
            file.write(json.dumps(stream.wait().receipt).encode() + b"\n")
    return 0


def _check_destination(path: Path) -> None:
    """Before the work, so that a mistyped path does not cost a long reply."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write the receipt to {path}: it is not a regular file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"cannot write the receipt to {path}: {path.parent} is not a writable folder")


def _read(path: str) -> tuple[bytes, str]:
    """The bytes, and what to call them in a message."""
    name = "standard input" if path == "-" else path
    with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return data, name


def _prompt_in(path: str, raw: bool) -> str:
    """What an editor adds must not change the reply: its kind of line end, and the one that closes the file."""
    data, name = _read(path)
    text = decode_text(data, name).replace("\r\n", "\n").replace("\r", "\n")
    text = text.removesuffix("\n") if raw else text.strip()
    if not text:
        raise ValueError(f"{name} is empty: it holds no prompt")
    return text

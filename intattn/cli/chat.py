"""intattn chat"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from .common import add_engine_arguments, load_model, print_json
from .prompting import add_sampling_arguments, opening, print_stream, result_fields, sampling_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each line is a turn. /reset starts over, and /exit or Ctrl-D ends. Ctrl-C cuts a reply short."
    parser.add_argument("--json", action="store_true", help="print each reply as one JSON object")
    add_sampling_arguments(parser)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options, interactive = sampling_options(args), sys.stdin.isatty()
    model = load_model(args)
    messages, cache = opening(args.system), model.sequence()
    if interactive:
        print(f"{model.name}: /reset starts over, /exit or Ctrl-D ends", file=sys.stderr)
    for line in _turns(interactive):
        if line == "/reset":
            messages = opening(args.system)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            stream = model.chat(asked, stream=True, sequence=cache, **options)
        except ValueError as error:
            if not interactive:
                raise
            print(f"intattn: {error} (/reset starts over)", file=sys.stderr)
            continue
        try:
            if args.json:
                print_json(result_fields(stream.wait()))
            else:
                print_stream(stream)
        except KeyboardInterrupt:
            if not interactive:
                raise
            stream.cancel()
            print()
        if stream.tokens:
            messages = [*asked, {"role": "assistant", "content": stream.wait().text}]
    return 0


def _turns(interactive: bool) -> Iterator[str]:
    editing = interactive and sys.stdout.isatty()  # else `input` would put its prompt among the results
    if editing:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and history)
    while True:
        if interactive and not editing:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if editing else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line:
            yield line

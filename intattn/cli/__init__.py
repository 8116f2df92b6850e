"""The `intattn` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import atexit
import gc
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import intattn

from . import stdio

# name: its module, and its summary
COMMANDS = {
    "generate": ("generate", "Answer a prompt, or a file of prompts"),
    "chat": ("chat", "Talk with a model"),
    "embed": ("embed", "Turn each line or record of a file into a vector"),
    "classify": ("classify", "Give each line or record of a file a label"),
    "serve": ("serve", "Answer OpenAI's and Anthropic's clients over HTTP"),
    "convert": ("convert", "Write a checkpoint as one integer model file"),
    "export": ("export", "Write a model as the file that C programs and the verifier page open"),
    "cache": ("cache", "List or remove the conversions that are kept"),
    "eval": ("evaluate", "Measure perplexity, and the distance from float32, on a text file"),
    "verify": ("verify", "Check receipts"),
    "diff": ("diff", "Say what differs between receipts"),
    "digest": ("digest", "Check this machine's results against the pinned digests"),
    "bench": ("bench", "Time kernels, attention and models"),
    "info": ("info", "Show the CPU, its tiers and the fast paths of a request, or describe a model file"),
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _StoreOnce(argparse.Action):
    """argparse's own action lets a flag's last value win without a word."""

    _is_given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self._is_given:
            raise argparse.ArgumentError(self, "cannot be given twice")
        self._is_given = True
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    """For one command line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in (None, "store"):
            self.register("action", name, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        stdio.report(f"{message} (see {self.prog} --help)")
        self.exit(2)


class _Version(argparse.Action):
    """argparse's own action needs the text beforehand, and looking it up would slow every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"intattn {intattn.__version__} (arithmetic version {intattn.ARITHMETIC_VERSION})")
        parser.exit()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    stdio.report(message)


def _with_subcommand(argv: Sequence[str], default: str | None) -> Sequence[str]:
    """argparse has no default subcommand."""
    command, *rest = argv
    is_left_out = not rest or (rest[0].startswith("-") and rest[0] not in ("-h", "--help"))
    return [command, default, *rest] if default and is_left_out else argv


def _run(argv: Sequence[str]) -> int:
    parser = _Parser(prog="intattn", description=intattn.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary}.")
        if argv and name == argv[0]:
            module = importlib.import_module(f"{__name__}.{module_name}")
            module.add_arguments(command)
            argv = _with_subcommand(argv, getattr(module, "DEFAULT_SUBCOMMAND", None))
    args = parser.parse_args(argv or ["--help"])
    try:
        status = module.run(args)
    except argparse.ArgumentError as error:  # a rule between flags that the parser cannot state
        commands.choices[argv[0]].error(str(error))
    sys.stdout.flush()  # so that a full disk is reported like any other fault
    return status


def _collect_seldom() -> None:
    """Imports make most of our objects, and those live to the end. Searching them for cycles slows a short run."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, not that of a program which calls a command
        _collect_seldom()
    try:
        stdio.prepare()
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        stdio.report("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except (MemoryError, OSError, TypeError, ValueError) as error:
        stdio.report(stdio.describe(error))
        return 1
    finally:
        stdio.drop_unwritable_output()

"""The `intattn` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import intattn

# name: its module, and its summary
COMMANDS = {
    "generate": ("generate", "Answer a prompt, or a file of prompts"),
    "chat": ("chat", "Talk with a model"),
    "convert": ("convert", "Write a checkpoint as one integer model file"),
    "eval": ("evaluate", "Measure perplexity, and the distance from float32, on a text file"),
    "verify": ("verify", "Check a receipt"),
    "digest": ("digest", "Check this machine's results against the pinned digests"),
    "bench": ("bench", "Time kernels, attention and models"),
    "info": ("info", "Show the CPU, its tiers and the fast paths of a request"),
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report(f"{message} (see {self.prog} --help)")
        self.exit(2)


class _Version(argparse.Action):
    """argparse's own action needs the text beforehand, and looking it up would slow every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"intattn {intattn.__version__} (arithmetic version {intattn.ARITHMETIC_VERSION})")
        parser.exit()


def _report(message: object, *_: Any, **__: Any) -> None:
    print("intattn:", *str(message).splitlines(), file=sys.stderr)


def _run(argv: Sequence[str]) -> int:
    parser = _Parser(prog="intattn", description=intattn.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary}.")
        if argv and name == argv[0]:
            module = importlib.import_module(f"{__name__}.{module_name}")
            module.add_arguments(command)
    args = parser.parse_args(argv or ["--help"])
    status = module.run(args)
    sys.stdout.flush()  # so that a full disk is reported like any other fault
    return status


def _drop_unwritable_output() -> None:
    """Else Python tries again as it exits, and prints a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding lacks
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _report
            return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        _report("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_unwritable_output()
        return _PIPE_CLOSED
    except MemoryError as error:
        _report(f"out of memory: {error}" if str(error) else "out of memory")
    except OSError as error:
        _drop_unwritable_output()
        _report(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
    except (ValueError, TypeError) as error:
        _report(error)
    return 1

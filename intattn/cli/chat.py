"""intattn chat"""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .common import add_model_arguments, load_model
from .prompting import add_prompting_arguments, chat_options, opening, print_reply, sampling_options
from .receipt_file import check_log, log_receipt
from .stdio import describe, is_terminal, report

if TYPE_CHECKING:
    from ..runtime.model import Model

_COMMANDS = ("/exit", "/help", "/reset")
_HELP = """\
/reset     starts over
/exit      ends, as Ctrl-D does
/help      shows this
Enter      sends the message; a paste of several lines is one message
Alt-Enter  starts a new line
Ctrl-C     cuts a reply short, or clears what is typed; on an empty line it ends
To send a message that looks like a command, put a space first."""
_LIKE_A_COMMAND = re.compile(r"/[\w?-]*(?!\S)")  # a path such as /etc/hosts is not


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "At a terminal, /help lists the commands and keys. From a pipe, each line is a turn."
    parser.add_argument("--json", action="store_true", help="print each reply as one JSON object")
    parser.add_argument("--receipt", metavar="FILE", help="add each reply's receipt to this file, as a line")
    add_prompting_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    interactive = is_terminal(sys.stdin)
    conversation = _Conversation(args, interactive)
    if interactive:
        report(f"talking with {conversation.model.name}; /help lists the commands")
    for turn in _turns():
        command = turn.rstrip() if interactive else turn.strip()
        if command == "/exit":
            break
        if command == "/reset":
            conversation.reset()
        elif command == "/help":
            print(_HELP, file=sys.stderr)
        elif interactive and _LIKE_A_COMMAND.match(turn):
            report(f"{command!r:.40} is not a command, and was not sent; /help lists them")
        elif command:
            conversation.answer(turn.strip())
    return 0


def _turns() -> Iterator[str]:
    screen = next((stream for stream in (sys.stdout, sys.stderr) if is_terminal(stream)), None)
    if screen is None or not is_terminal(sys.stdin):
        return (line.removeprefix("\ufeff") for line in sys.stdin)
    from .editor import typed_turns  # slow to import

    return typed_turns(screen, _COMMANDS)


class _Conversation:
    """At a terminal, a turn that fails or is interrupted does not end it."""

    def __init__(self, args: argparse.Namespace, interactive: bool) -> None:
        self._args, self._interactive = args, interactive
        self._options = sampling_options(args) | chat_options(args)
        if args.receipt is not None:
            check_log(args.receipt)
        self.model: Model = load_model(args)
        self._cache = self.model.sequence()
        self.reset()

    def reset(self) -> None:
        self._messages = opening(self._args.system)

    def answer(self, text: str) -> None:
        try:
            self._exchange(text)
        except (ValueError, MemoryError) as error:
            if not self._interactive:
                raise
            report(f"{describe(error)} (/reset starts over)")
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            print()

    def _exchange(self, text: str) -> None:
        asked = [*self._messages, {"role": "user", "content": text}]
        stream = self.model.chat(asked, stream=True, sequence=self._cache, **self._options)
        try:
            print_reply(stream, self._args.max_tokens, as_json=self._args.json)
            if self._args.receipt is not None:
                log_receipt(self._args.receipt, stream.wait().receipt)
        finally:
            stream.cancel()  # a reply that is cut short stays in the history, as far as it got
            if stream.tokens and stream.result is not None:
                self._messages = [*asked, {"role": "assistant", "content": stream.result.text}]

"""The line editor of `intattn chat`. Python's readline cannot tell a paste from typing on libedit, as on macOS."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output


def typed_turns(screen: TextIO, commands: Collection[str]) -> Iterator[str]:
    # Given an output of its own, the editor would send escape sequences even where TERM is "dumb".
    with create_app_session(output=create_output(screen)), suppress(EOFError):
        editor = PromptSession[str]("> ", key_bindings=_keys(commands), enable_suspend=True)
        while True:
            yield editor.prompt()


def _keys(commands: Collection[str]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # A terminal marks a paste only while the editor is up. Any other shows by the text right behind its Enter.
        waiting = "".join(press.data for press in event.key_processor.input_queue if press.key != Keys.CPRResponse)
        has_more = waiting.strip("\r\n\x03\x04") != ""
        if has_more and event.current_buffer.text not in commands and waiting.splitlines()[0] not in commands:
            break_line(event)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab")
    def insert_tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add("c-c")
    def clear_or_end(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys

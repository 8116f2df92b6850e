"""intattn chat, from a pipe and at a terminal."""

import io
import json
import os
import select
import subprocess
import sys

import pytest

from tests.cli.conftest import changed
from tests.platforms import needs_posix
from tests.runtime.generating import opened, passes, scripted


def user(text):
    return {"role": "user", "content": text}


def token_or_interrupt(byte):
    if byte == 3:
        raise KeyboardInterrupt
    return byte


@pytest.fixture
def chat(generate):
    return ["chat", *generate[1:]]


class Terminal:
    """A command with its input and its messages on a pseudo-terminal, and its results in a file."""

    def __init__(self, argv, results):
        self._screen, device = os.openpty()
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        command = [sys.executable, "-m", "intattn", *argv]
        self.process = subprocess.Popen(command, stdin=device, stdout=results, stderr=device, env=environment)
        os.close(device)

    def press(self, keys):
        os.write(self._screen, keys.encode())

    def until_prompt(self):
        """What is shown until the editor is up, which it tells by asking for pastes to be marked."""
        shown = b""
        while b"\x1b[?2004h" not in shown:
            assert select.select([self._screen], [], [], 120)[0], shown
            shown += os.read(self._screen, 4096)
        return shown.decode(errors="replace")

    def send(self, keys):
        self.press(keys)
        return self.until_prompt()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


def test_chat_keeps_its_history_and_its_cache(tiny, chat, run, monkeypatch):
    model = opened(tiny)
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffHi\n\n/help\nMore\r\n/reset\nHi\n/exit\nunread\n"))
    with scripted(b"onetwosix"), passes() as rows:
        _, out, err = run(*changed(chat, "--max-tokens", 3), "--no-speculate")
    assert out == "one\ntwo\nsix\n" and "/reset" in err
    first = model.encode_chat([user("Hi")])
    second = model.encode_chat([user("Hi"), {"role": "assistant", "content": "one"}, user("More")])
    assert rows == [len(first), 1, 1, len(second) - len(first) - 2, 1, 1, 1, 1, 1]


def test_a_piped_line_may_start_with_a_slash(tiny, chat, result, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("/no_think Hi\n"))
    assert result(*chat)["digest"] == opened(tiny).chat([user("/no_think Hi")], max_tokens=4).digest


def test_a_conversation_outlives_an_interrupt_and_a_refusal(tiny, chat, run, monkeypatch):
    typed = io.StringIO(f"Hi\n{'x' * 600}\nMore\n")
    monkeypatch.setattr("intattn.cli.chat.is_terminal", lambda stream: stream is typed)
    monkeypatch.setattr("sys.stdin", typed)
    with scripted(map(token_or_interrupt, b"on\x03two")), passes() as rows:
        status, out, err = run(*changed(chat, "--max-tokens", 3), "--no-speculate")
    assert (status, out) == (0, "on\ntwo\n") and "(/reset starts over)" in err
    history = [user("Hi"), {"role": "assistant", "content": "on"}, user("More")]
    assert rows[3] == len(opened(tiny).encode_chat(history))


@needs_posix("pseudo-terminals")
def test_at_a_terminal(tiny, chat, tmp_path):
    turns = [
        ("\x1b[200~one\rtwo\r\n\tthree\x1b[201~\r", "one\ntwo\n\tthree"),  # a marked paste
        ("one\rtwo\r\tthree\r", "one\ntwo\n\tthree"),  # an unmarked one
        ("one\x1b\rtwo\r", "one\ntwo"),  # Alt-Enter
        ("half-typed\x03Hi\r", "Hi"),
        (" /exti\r", "/exti"),
        ("/etc/hosts is what?\r", "/etc/hosts is what?"),
    ]
    with (path := tmp_path / "results").open("w") as results:
        terminal = Terminal([*chat, "--json"], results)
    try:
        terminal.until_prompt()
        assert "Alt-Enter" in terminal.send("/help\r")
        assert "'/exti' is not a command" in terminal.send("/exti\r")
        for keys, _ in turns:
            terminal.send(keys)
            terminal.send("/reset\r")
        terminal.press("Bye\r/exit\r")  # a command that is typed ahead is no part of a paste
        assert terminal.process.wait(120) == 0
    finally:
        terminal.close()
    expected = [opened(tiny).chat([user(text)], max_tokens=4).digest for _, text in [*turns, ("", "Bye")]]
    assert [json.loads(line)["digest"] for line in path.read_text().splitlines()] == expected

"""Standard input, output and error, whatever the shell has made of them."""

import array
import io
import os
import sys
from contextlib import suppress

from ..files import decode_text, printable, read_bytes, read_to_end

STDIN, STDOUT, STDERR = 0, 1, 2


def prepare() -> None:
    """Stands the null device in for each closed stream. Else the next file to be opened would take its number."""
    for descriptor in (STDIN, STDOUT, STDERR):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it gets the lowest free number
    sys.stdin = sys.stdin or os.fdopen(STDIN, closefd=False)
    sys.stderr = sys.stderr or os.fdopen(STDERR, "w", errors="backslashreplace", closefd=False)
    if sys.stdout is None:
        raise ValueError(f"standard output is closed; to discard the results, send them to {os.devnull}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding lacks


def drop_unwritable_output() -> None:
    """Else Python tries again as it exits, and prints a traceback."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def report(message: object) -> None:
    """One line on standard error. A message may quote a receipt or a model file, which anyone can have written."""
    with suppress(OSError):  # there is nowhere left to say so
        print("intattn:", *printable(str(message), keep="\n").splitlines(), file=sys.stderr)


def describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory: {error}" if str(error) else "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def read_input(path: str) -> tuple[bytes, str]:
    """The bytes of a file, or of standard input for "-", and what to call them in a message."""
    if path == "-":
        return read_to_end(sys.stdin.buffer, "standard input"), "standard input"
    return read_bytes(path), path


def read_input_text(path: str) -> tuple[str, str]:
    """As `read_input`, decoded. Line ends are tokens, and a result should not depend on the system that saved them."""
    data, name = read_input(path)
    return decode_text(data, name).replace("\r\n", "\n").replace("\r", "\n"), name


def same_file(first: str | int, second: str | int) -> bool:
    """Each is a path or a descriptor."""
    try:
        return os.path.samestat(os.stat(first), os.stat(second))
    except OSError:
        return False


def input_is_waiting() -> bool:
    """Whether a pipe or a file on standard input holds unread bytes. This neither reads nor waits."""
    if sys.platform == "win32" or os.isatty(STDIN):
        return False
    import fcntl
    import termios

    with suppress(OSError):  # a pipe has no offset
        if os.lseek(STDIN, 0, os.SEEK_CUR):
            return False  # another program is working through the file, as a shell's `while read` does
    unread = array.array("i", [0])
    with suppress(OSError):  # a device has no count
        fcntl.ioctl(STDIN, termios.FIONREAD, unread)
    return unread[0] > 0

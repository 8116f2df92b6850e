"""Standard input, output and error, whatever the shell has made of them."""

import array
import errno
import io
import os
import stat
import sys
from contextlib import suppress
from typing import TextIO

from ..files import decode_text, read_bytes, read_to_end
from ..quoting import printable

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
    if sys.platform == "win32":
        _use_utf8_and_line_feeds()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding lacks


def _use_utf8_and_line_feeds() -> None:
    """So that a pipe or a file gets the bytes that it gets elsewhere, and not a legacy code page's."""
    encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            with suppress(io.UnsupportedOperation):  # the program that calls a command has begun to read it
                stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")


def is_terminal(stream: TextIO) -> bool:
    """On Windows `isatty` is true of every device, NUL included."""
    if sys.platform == "win32" and stream.isatty():
        import ctypes
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        return bool(ctypes.windll.kernel32.GetConsoleMode(handle, ctypes.byref(ctypes.c_uint32())))
    return stream.isatty()


def is_closed_pipe(error: Exception) -> bool:
    """Whether the reader of the results has left. Windows reports that as a bare EINVAL."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.filename is None:
        is_bare = error.args == (errno.EINVAL, os.strerror(errno.EINVAL))
        if is_bare and stat.S_ISFIFO(os.fstat(STDOUT).st_mode):
            return True
    return isinstance(error, BrokenPipeError)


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
        one, other = os.stat(first), os.stat(second)
    except OSError:
        return False
    return first == second or (one.st_ino != 0 and os.path.samestat(one, other))  # 0 for Windows' pipes and devices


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

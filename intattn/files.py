"""Reading the text and JSON that users supply, quoting it in messages, and writing files whole or not at all."""

import errno
import filecmp
import json
import os
import re
import secrets
import shutil
import signal
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 1 << 28

_REPLACE_TRIES, _SECONDS_A_TRY = 20, 0.25  # on Windows: long enough for a virus scanner to let go of a file
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_ENDING_SIGNALS = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP)

_partial_files: dict[Path, int] = {}  # with the process that writes each, since a forked child inherits this


def text_encoding(data: bytes) -> str:
    """UTF-8, or whatever a byte order mark announces."""
    encoding = json.detect_encoding(data)
    # It names a byte order only when it guesses from NUL bytes, which is sound for JSON but not for any text.
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding


def decode_text(data: bytes, name: str) -> str:
    """The text without its byte order mark. Line ends are kept as they are."""
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError as error:
        offset = len(data) - len(error.object) + error.start  # a codec may have dropped the mark
        raise ValueError(f"{name} is not {error.encoding.upper()} text: {error.reason} at byte {offset}") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes: it is binary, or UTF-16 or UTF-32 without a byte order mark")
    return text


def checked_text(value: object, name: str) -> str:
    """A str can hold half a character, as JSON's escapes can spell one."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {'null' if value is None else type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: lone surrogate {value[error.start]!r}") from None
    return value


def whole_number(value: Any) -> Any:
    """Data frames write 2 as 2.0 once a column has a gap. From 2^53 on, digits may have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def copied_id(value: Any) -> Any:
    """A record's `id`, of any JSON type, for its result. NaN and the infinities, which JSON lacks, become null."""
    try:
        return json.loads(json.dumps(whole_number(value)), parse_constant=lambda _: None)
    except RecursionError:
        raise ValueError("id is nested too deeply") from None


def read_to_end(file: BinaryIO, name: str) -> bytes:
    data = bytearray()
    while block := file.read(1 << 20):  # in blocks, since a pipe has no size to check first
        data += block
        if len(data) > MAX_BYTES:
            raise ValueError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return bytes(data)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return read_to_end(file, str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text, as `decode_text` reads it. An empty file gives an empty string."""
    return decode_text(read_bytes(path), str(path))


def json_object(text: str, name: str, *, last_key_wins: bool = False) -> dict[str, Any]:
    value = json_value(text, name, last_key_wins=last_key_wins)
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not a {type(value).__name__}")
    return value


def json_value(text: str, name: str, *, last_key_wins: bool = False) -> Any:
    """A repeated key is refused by default, since readers disagree on which one counts."""
    try:
        return json.loads(text, object_pairs_hook=None if last_key_wins else _without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""  # a batch line has a number of its own
        raise ValueError(f"{name} is not valid JSON: {error.msg} ({line}column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {one_line(error)}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r:.40} is repeated")
    return dict(pairs)


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a checkpoint's file as transformers does: of a repeated key, the last one counts."""
    return json_object(read_text(path), str(path), last_key_wins=True)


def is_read_only_on_windows(path: Path) -> bool:
    """There the file's own mode forbids replacing it. Elsewhere only its folder's does."""
    return sys.platform == "win32" and path.is_file() and not path.stat().st_mode & stat.S_IWRITE


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place and the mode of `path`, once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".intattn-{secrets.token_hex(8)}.partial"
    with _removed_on_signals(partial):
        yield from _replacing(path, target, partial)


def _replacing(path: Path, target: Path, partial: Path) -> Iterator[BinaryIO]:
    is_kept = False
    try:
        if target.exists() and not target.is_file():  # renaming would remove a device or a pipe
            raise OSError(errno.EEXIST, "it is not a regular file")
        if is_read_only_on_windows(target):
            raise OSError(errno.EACCES, "it is read-only")
        with partial.open("xb") as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if sys.platform != "win32":
            partial.replace(target)
        elif not _replace_once_closed(partial, target):
            is_kept = True  # it may have taken minutes to make
            raise OSError(errno.EACCES, f"another program has it open, or it is protected; the new file is {partial}")
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        if not is_kept:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def _removed_on_signals(partial: Path) -> Iterator[None]:
    """SIGTERM and SIGHUP run no `finally`. A program that handles or ignores them itself is left alone."""
    may_handle = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDING_SIGNALS if may_handle and signal.getsignal(number) is signal.SIG_DFL]
    try:
        _partial_files[partial] = os.getpid()
        for number in taken:
            signal.signal(number, _remove_partial_files_and_end)
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is _remove_partial_files_and_end:
                signal.signal(number, signal.SIG_DFL)
        _partial_files.pop(partial, None)


def _remove_partial_files_and_end(number: int, _: object) -> None:
    for partial, writer in list(_partial_files.items()):
        if writer == os.getpid():
            with suppress(OSError):
                partial.unlink()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process outlives such a signal


def _replace_once_closed(new: Path, target: Path) -> bool:
    """Windows replaces no file that is open. Returns whether `target` has the new bytes."""
    for _ in range(_REPLACE_TRIES):
        with suppress(PermissionError):
            new.replace(target)
            return True
        with suppress(OSError):
            if filecmp.cmp(new, target, shallow=False):  # as when two processes convert one model
                return True
        time.sleep(_SECONDS_A_TRY)
    return False


def one_line(error: BaseException) -> str:
    """A library's error message, cut to fit inside one of ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__


def printable(text: str, *, keep: str = "") -> str:
    """Spells out control characters as Python does, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)

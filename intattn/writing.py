"""Writing a file whole or not at all."""

import errno
import filecmp
import os
import secrets
import shutil
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_REPLACE_TRIES, _SECONDS_A_TRY = 20, 0.25  # on Windows: long enough for a virus scanner to let go of a file
_ENDING_SIGNALS = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP)

_partial_files: dict[Path, int] = {}  # with the process that writes each, since a forked child inherits this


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

"""Locks that `fork` waits for, so that no child inherits an engine in the middle of another thread's slice."""

import os
import threading
import weakref

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_registry_lock = threading.Lock()
_forking = threading.local()


def fork_safe_lock() -> threading.Lock:
    lock = threading.Lock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _hold_all() -> None:
    _forking.held = []
    _registry_lock.acquire()
    _forking.held.append(_registry_lock)
    for lock in list(_locks):
        lock.acquire()
        _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)

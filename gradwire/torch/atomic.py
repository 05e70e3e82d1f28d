"""Changes of state that take several steps, and must never be seen half done."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import gradwire as gw

_locks: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@contextmanager
def exclusive(owner: object, what: str) -> Iterator[None]:
    """Refuses a second thread. If it waited, the ranks could take the two in different orders."""
    lock = _locks.setdefault(owner, threading.RLock())
    if not lock.acquire(blocking=False):
        raise gw.InputError(f"another thread is using this {what}: give each thread its own")
    try:
        yield
    finally:
        lock.release()


class Atomic:
    """A mixin: after a change is cut short, `_require_consistent` raises until one succeeds."""

    _half_changed = False

    @contextmanager
    def _changing(self, *refusals: type[Exception]) -> Iterator[None]:
        """`refusals` are the errors that can come only before anything has changed."""
        before, self._half_changed = self._half_changed, True
        try:
            yield
        except refusals:
            self._half_changed = before
            raise
        self._half_changed = False

    def _require_consistent(self) -> None:
        if self._half_changed:
            raise gw.GradwireError(
                f"this {type(self).__name__} was interrupted while its state changed: "
                "go on from a checkpoint, with load_state_dict()"
            )

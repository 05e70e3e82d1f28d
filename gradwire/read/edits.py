"""`Edits`: staged changes, written into tensors that hold their base, all or none."""

import sys
from typing import Any

import numpy as np

from ..errors import InputError
from ..format.builder import put
from ..format.changes import Changes
from ..tensors.frameworks import is_torch
from ..tensors.structure import Key


class Edits:
    """Each tensor has a `target`: its flat array, or whatever can be indexed like one."""

    def __init__(self) -> None:
        self._edits: list[tuple[Key, Any, Any, list[Changes]]] = []

    def add(self, key: Key, tensor: Any, target: Any, changes: list[Changes]) -> None:
        if changes:
            self._edits.append((key, tensor, target, changes))

    def require(self, old: bool) -> None:
        """That the elements to be written still hold their `old` values, or else their new ones."""
        for key, _, target, changes in self._edits:
            for one in changes:
                held = one.old if old else one.new
                assert held is not None
                if np.asarray(target[one.where], held.dtype).tobytes() != held.tobytes():
                    since = "read" if old else "applied"
                    raise InputError(f"the tensor has changed since the patch was {since}").at(key)

    def write(self, new: bool) -> None:
        """Writes the `new` values, or else the old. To do it twice is to do it once, so a write
        that was interrupted can be finished or undone."""
        for _, tensor, target, changes in self._edits:
            if is_torch(tensor):
                # Autograd must learn of a write that goes round it.
                sys.modules["torch"].autograd.graph.increment_version(tensor)
            for one in changes:
                write(target, one, new)


def write(target: Any, changes: Changes, new: bool = True) -> None:
    where, values = changes.where, changes.new if new else changes.old
    assert values is not None
    if isinstance(target, np.ndarray) and isinstance(where, np.ndarray):
        put(values, where, target)
    else:
        target[where] = values


def same_changes(first: list[Changes], second: list[Changes]) -> bool:
    def form(one: Changes) -> tuple[object, ...]:
        return one.start, one.offsets is None or one.offsets.tobytes(), one.new.tobytes()

    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is b or form(a) == form(b) for a, b in pairs)

"""Telling a call of `start` that continues the last one from a call that begins again.

One Flower run may train several models, as in a sweep, and its clients keep one context through
them all. So the record of the last training is kept on the run's grid, where any strategy finds it.
"""

import os
from dataclasses import dataclass, field
from hashlib import sha256

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

_ATTRIBUTE = "_gradwire_training"


def digest(model: ArrayRecord) -> bytes:
    hasher = sha256()
    for name, array in model.items():
        hasher.update(sha256(name.encode()).digest() + sha256(array.data).digest())
    return hasher.digest()


@dataclass
class Training:
    """One call of `start`. `result` is the digest of the model that it returned, once it has.

    If the clients may hold another training's residuals, `cleared` has those that no longer do.
    """

    cleared: set[int] | None = None
    result: bytes | None = None
    token: bytes = field(default_factory=lambda: os.urandom(16))

    def is_stale(self, node: int) -> bool:
        return self.cleared is not None and node not in self.cleared

    def clear(self, node: int) -> None:
        if self.cleared is not None:
            self.cleared.add(node)


def last_on(grid: Grid) -> Training | None:
    return getattr(grid, _ATTRIBUTE, None)


def begin_on(grid: Grid, model: bytes) -> Training:
    training = Training()
    if last := last_on(grid):
        training.cleared = last.cleared if last.result == model else set()
    setattr(grid, _ATTRIBUTE, training)
    return training

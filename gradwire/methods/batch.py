"""`Batch`: many small tensors in one array, so that one kernel call can serve them all."""

from typing import NamedTuple

import numpy as np

from ..tensors.dtypes import Array

# A tensor of up to this many values is one segment under every stage that takes batches. Copying a
# larger one into a batch can cost more than the calls that it saves.
SMALL_VALUES = 1 << 14


class Batch(NamedTuple):
    """The values of several tensors one after another, and where those of each end, as int64.

    They are all of each tensor's values, or those at `positions`, which count from its start.
    """

    values: Array
    ends: Array
    positions: Array | None = None

    def counts(self) -> Array:
        counts = self.ends.copy()
        counts[1:] -= self.ends[:-1]
        return counts

    @classmethod
    def of(cls, arrays: list[Array]) -> "Batch":
        return cls(np.concatenate(arrays), ends_of(arrays))


def ends_of(arrays: list[Array]) -> Array:
    return np.fromiter(map(len, arrays), np.int64, len(arrays)).cumsum()


class Blocks(NamedTuple):
    """Each tensor's value block, of the kind `id`, as bytes. `values` are what they decode to."""

    id: int
    data: list[bytes]
    values: Array | None

"""`Entries`: the values that pass from one stage to the next."""

import math

import numpy as np

from .._kernels import native
from ..format.indices.seeded import Seeded
from ..tensors.dtypes import Array, widen
from ..tensors.statistics import finite


class Entries:
    """Values of a tensor: all of them, or those at ascending `positions`.

    They are in the working type, or in the tensor's dtype until something computes with them.
    `draws` are seeded ranges that give exactly those positions.
    """

    __slots__ = ("draws", "positions", "values")

    def __init__(
        self, values: Array, positions: Array | None = None, draws: list[Seeded] | None = None
    ) -> None:
        self.values, self.positions, self.draws = values, positions, draws

    def subset(self, places: Array, values: Array | None = None) -> "Entries":
        """The entries at ascending `places` among these. `values` are theirs, if at hand."""
        positions = places if self.positions is None else self.positions[places]
        return Entries(self.values[places] if values is None else values, positions)

    def times(self, gain: float) -> "Entries":
        """Saturates, and refuses non-finite values unless the gain is 1."""
        if gain == 1:
            return self
        wide = widen(self.values)
        values = np.empty(wide.size, wide.dtype)
        finite(native.amplify(wide, gain, values))
        return Entries(values, self.positions, self.draws)


def share(ratio: float, size: int) -> int:
    # 0.29 * 100 falls just short of 29 in binary.
    return max(1, math.floor(ratio * size * (1 + 2.0**-50)))

"""`dct` and `rotate`: orthonormal changes of basis before selection and rounding."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .._kernels import native
from ..format.transforms import MAX_ORDER, MAX_TILE, Rotation, TiledDct, as_matrix
from ..tensors.dtypes import F64, Array, widen
from ..tensors.statistics import finite
from .context import Context
from .stage import Transform

_FAST_TILES = 16, 32, 64


@cache
def _cosines(working: np.dtype[Any]) -> Array:
    """cos(pi i / 128), from the transform of a spike, and so the same on every machine."""
    spike = np.zeros(64, F64)
    spike[0] = math.sqrt(32)
    TiledDct(64).apply(spike, spike.shape, inverse=False)
    spike[0] = 1
    return spike.astype(working)


@dataclass(frozen=True, kw_only=True)
class Dct(Transform):
    """The DCT-II of each `tile` by `tile` square; below rank 2, of each run of `tile` values."""

    name = "dct"
    tile: int = 64

    def __post_init__(self) -> None:
        self._integer("tile", 1, MAX_TILE)

    def stored(self, context: Context) -> TiledDct:
        return TiledDct(self.tile)

    def forward(self, values: Array, context: Context, limit: float) -> Array | None:
        tile, (rows, columns) = self.tile, as_matrix(context.shape)
        if tile not in _FAST_TILES:
            return super().forward(values, context, limit)
        wide = widen(values)
        out = np.empty(wide.size, wide.dtype)
        above = native.dct_tiles(wide, columns, tile, _cosines(wide.dtype), limit, out)
        finite(above)
        if above:
            return None
        bottom, right = rows - rows % tile, columns - columns % tile
        if bottom < rows:
            TiledDct(tile).apply(out[bottom * columns :], (rows - bottom, columns), inverse=False)
        if bottom and right < columns:
            edge = out.reshape(rows, columns)[:bottom, right:]
            copy = edge.flatten()
            TiledDct(tile).apply(copy, edge.shape, inverse=False)
            edge[:] = copy.reshape(edge.shape)
        return out


@dataclass(frozen=True, kw_only=True)
class Rotate(Transform):
    """Seeded random signs, then a Hadamard transform of each `block`, to even out magnitudes."""

    name = "rotate"
    block: int = 1 << 16

    def __post_init__(self) -> None:
        self._integer("block", 1, 1 << MAX_ORDER)
        if self.block & (self.block - 1):
            raise self._wrong("block", "a power of two")

    def stored(self, context: Context) -> Rotation:
        return Rotation(self.block.bit_length() - 1, context.key("rotate"))

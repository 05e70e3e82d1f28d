"""The two transforms. Decoding runs the inverses, whose arithmetic the specification fixes."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from .._kernels import native
from ..tensors.dtypes import Array
from .wire.fields import Cursor, varint
from .wire.refusals import refuse

MAX_TILE = 256
MAX_ORDER = 20


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """(first axis) by (the rest), or one row below rank 2."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


@lru_cache(maxsize=32)
def _basis(n: int, working: np.dtype[Any]) -> tuple[Array, Array]:
    """The DCT-II matrix and its transpose. A series stands in for libm, which varies by machine."""
    x = (math.pi / 2 * np.arange(n)) / n
    square, series = x * x, np.ones(n)
    for j in range(12, 0, -1):
        series = 1 - (series * square) / ((2 * j - 1) * 2 * j)
    half = np.concatenate([series, [0.0], -series[::-1]])
    cosines = np.concatenate([half, half[-2:0:-1]])
    matrix = math.sqrt(2 / n) * cosines[np.outer(np.arange(n), 2 * np.arange(n) + 1) % (4 * n)]
    matrix[0] = math.sqrt(1 / n)
    return matrix.astype(working), np.ascontiguousarray(matrix.T, working)


class TiledDct(NamedTuple):
    """A two-dimensional DCT of each `tile` by `tile` square of the tensor as a matrix."""

    tile: int

    @classmethod
    def read(cls, cursor: Cursor) -> Self:
        tile = cursor.varint("tile")
        if not 1 <= tile <= MAX_TILE:
            raise refuse("transform-size", f"a tile of {tile} is not from 1 to {MAX_TILE}")
        return cls(tile)

    def write(self) -> bytes:
        return b"\x00" + varint(self.tile)

    def __str__(self) -> str:
        return f"dct(tile={self.tile})"

    def apply(self, values: Array, shape: tuple[int, ...], inverse: bool) -> None:
        rows, columns = as_matrix(shape)
        size = native.tile_products_scratch(min(self.tile, rows), min(self.tile, columns))
        scratch = np.empty(size, values.dtype)
        for top, bottom, height in self._tile_runs(rows):
            for left, right, width in self._tile_runs(columns):
                row_basis = _basis(height, values.dtype)[inverse]
                column_basis = _basis(width, values.dtype)[not inverse]
                part = top, bottom, left, right, height, width
                native.tile_products(values, columns, *part, row_basis, column_basis, scratch)

    def _tile_runs(self, length: int) -> list[tuple[int, int, int]]:
        """The whole tiles and then the ragged edge, each as start, end and size."""
        whole = length - length % self.tile
        both = (0, whole, self.tile), (whole, length, length - whole)
        return [run for run in both if run[0] < run[1]]


class Rotation(NamedTuple):
    """Random signs, and then a Hadamard transform of each block of 2^`order` values."""

    order: int
    seed: int

    @classmethod
    def read(cls, cursor: Cursor) -> Self:
        order = cursor.u8("order")
        if order > MAX_ORDER:
            raise refuse("transform-size", f"a rotation of order {order} is beyond {MAX_ORDER}")
        return cls(order, cursor.u64("seed"))

    def write(self) -> bytes:
        return bytes((1, self.order)) + self.seed.to_bytes(8, "little")

    def __str__(self) -> str:
        return f"rotate(block={1 << self.order})"

    def apply(self, values: Array, shape: tuple[int, ...], inverse: bool) -> None:
        if not inverse:
            native.flip_signs(values, self.seed)
        native.hadamard(values, self.order)
        if inverse:
            native.flip_signs(values, self.seed)


StoredTransform = TiledDct | Rotation

# By id.
TRANSFORMS: tuple[type[StoredTransform], ...] = (TiledDct, Rotation)

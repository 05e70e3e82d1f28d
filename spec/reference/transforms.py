"""Section 10: transforms and their inverses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from .arithmetic import WorkingType
from .fields import Body, ceil_div
from .philox import words
from .refusals import require

DCT, ROTATE = range(2)
HALF_PI = float.fromhex("0x1.921fb54442d18p0")


@dataclass(frozen=True)
class Dct:
    tile: int

    def invert(self, total: list[float], shape: tuple[int, ...], working: WorkingType) -> None:
        rows = shape[0] if len(shape) >= 2 else 1
        columns = len(total) // rows
        for top in range(0, rows, self.tile):
            for left in range(0, columns, self.tile):
                h, w = min(self.tile, rows - top), min(self.tile, columns - left)
                starts = [(top + i) * columns + left for i in range(h)]
                tile = _invert_tile([total[start : start + w] for start in starts], working)
                for start, row in zip(starts, tile, strict=True):
                    total[start : start + w] = row


@dataclass(frozen=True)
class Rotate:
    order: int
    seed: int

    def invert(self, total: list[float], shape: tuple[int, ...], working: WorkingType) -> None:
        start = 0
        while start < len(total):
            size = 1 << min(self.order, (len(total) - start).bit_length() - 1)
            total[start : start + size] = _hadamard(total[start : start + size], working)
            start += size
        signs = words(self.seed, ceil_div(len(total), 32))
        for p in range(len(total)):
            if signs[p // 32] >> (p % 32) & 1:
                total[p] = -total[p]


Transform = Dct | Rotate


def read_transform(body: Body) -> Transform:
    transform = body.u8()
    require(transform <= ROTATE, "transform")
    if transform == DCT:
        tile = body.varint()
        require(1 <= tile <= 256, "transform-size")
        return Dct(tile)
    order = body.u8()
    require(order <= 20, "transform-size")
    return Rotate(order, body.u64())


def _invert_tile(x: list[list[float]], working: WorkingType) -> list[list[float]]:
    c_h, c_w = _matrix_columns(len(x), working), _matrix_columns(len(x[0]), working)
    x_columns = list(zip(*x, strict=True))
    t = [[_dot(c, column, working) for column in x_columns] for c in c_h]
    return [[_dot(row, c, working) for c in c_w] for row in t]


def _dot(a: Sequence[float], b: Sequence[float], working: WorkingType) -> float:
    total = 0.0
    for x, y in zip(a, b, strict=True):
        total = working.round(total + working.round(x * y))
    return total


@lru_cache(maxsize=128)
def _matrix_columns(n: int, working: WorkingType) -> list[list[float]]:
    """Give `C_n` by columns: entry `[i][u]` is `C_n[u][i]`."""
    first = working.round(math.sqrt(1 / n))
    scaled = [working.round(math.sqrt(2 / n) * _cosine(m, n)) for m in range(4 * n)]
    return [[first] + [scaled[(2 * i + 1) * u % (4 * n)] for u in range(1, n)] for i in range(n)]


def _cosine(m: int, n: int) -> float:
    if m > 2 * n:
        m = 4 * n - m
    if m > n:
        return -_cosine(2 * n - m, n)
    if m == n:
        return 0.0
    x = (HALF_PI * m) / n
    s = x * x
    c = 1.0
    for j in range(12, 0, -1):
        c = 1 - (c * s) / ((2 * j - 1) * 2 * j)
    return c


def _hadamard(x: list[float], working: WorkingType) -> list[float]:
    h = 1
    while h < len(x):
        for i in range(len(x)):
            if i & h == 0:
                x[i], x[i + h] = working.round(x[i] + x[i + h]), working.round(x[i] - x[i + h])
        h *= 2
    scale = working.round(math.sqrt(1 / len(x)))
    return [working.round(value * scale) for value in x]

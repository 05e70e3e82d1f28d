"""Ranges, norms and products of flat float arrays of any dtype, without overflow or underflow.

Each is the same on every machine, and refuses non-finite values unless it says otherwise.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._kernels import native
from ..errors import NonFiniteError
from .dtypes import F64, Array, widen

_CHUNK = 1 << 18


def not_finite() -> NonFiniteError:
    error = NonFiniteError("NaN or infinity cannot go through a lossy codec")
    return error.advise("nonfinite", 'pass nonfinite="keep" to send such values as they are')


def finite(status: int) -> None:
    """For a kernel that looks at every value anyway."""
    if status < 0:
        raise not_finite()


def chunks(values: Array) -> Iterable[tuple[int, Array]]:
    """Each piece's start, and its values in the working type."""
    if 0 < values.size <= _CHUNK:
        return ((0, widen(values)),)
    return ((at, widen(values[at : at + _CHUNK])) for at in range(0, values.size, _CHUNK))


def value_range(values: Array) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for _, part in chunks(values):
        least, most, all_finite = native.value_range(part)
        if not all_finite:
            raise not_finite()
        low, high = min(low, least), max(high, most)
    return (low, high) if values.size else (0.0, 0.0)


def require_finite(values: Array) -> None:
    value_range(values)


def largest(values: Array) -> float:
    low, high = value_range(values)
    return max(-low, high)


def unit_of(magnitude: float) -> float:
    """A power of two near the magnitude, whose reciprocal is a normal float64 too."""
    return math.ldexp(1, max(-1021, min(math.frexp(magnitude)[1], 1021)))


def safe_unit(values: Array) -> float:
    """What to measure the values in so that float64 holds their squares."""
    return unit_of(largest(values)) if values.dtype == F64 else 1.0


class Moments(NamedTuple):
    """Sums over (value - centre) / unit."""

    unit: float
    total: float
    magnitudes: float
    squares: float
    zeros: int


def moments(values: Array, centre: float = 0.0) -> Moments:
    unit, zeros = safe_unit(values), 0
    total = magnitudes = squares = 0.0
    for _, part in chunks(values):
        sums = native.moments(part, 1 / unit, centre / unit)
        if not math.isfinite(sums.squares):
            raise not_finite()
        total, magnitudes = total + sums.total, magnitudes + sums.magnitudes
        squares, zeros = squares + sums.squares, zeros + sums.zeros
    return Moments(unit, total, magnitudes, squares, zeros)


def norm(values: Array, p: float) -> float:
    """The p-norm, or the largest float64 if it is beyond that."""
    if p == math.inf:
        return largest(values)
    if p in (1, 2):
        found = moments(values)
        result = found.unit * (found.magnitudes if p == 1 else math.sqrt(found.squares))
    else:
        top = largest(values) or 1.0
        total = sum(float(np.sum((np.abs(x, dtype=F64) / top) ** p)) for _, x in chunks(values))
        # Powers differ in their last bits between machines, so those bits are rounded away.
        result = top * float(np.float32(total ** (1 / p)))
    return min(result, float(np.finfo(F64).max))


def products(x: Array, y: Array, unit: float = 1.0) -> tuple[float, float, float]:
    """The sums of x y, y^2 and (x - y)^2, with both measured in `unit`."""
    crossed = squares = errors = 0.0
    for (_, u), (_, v) in zip(chunks(x), chunks(y), strict=True):
        sums = native.products(u, v, 1 / unit)
        crossed, squares, errors = crossed + sums[0], squares + sums[1], errors + sums[2]
    return crossed, squares, errors

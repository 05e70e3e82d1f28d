# Written by tools/bind_kernels.py from gradwire/_kernels/c/api/. Do not edit.

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
_Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]

BEST_LEVEL: int

def use_level(level: int, /) -> None: ...
def blank(size: int, /) -> bytes: ...
def call_exactly(function: Callable[[], _T], /) -> _T: ...
def __getattr__(name: str) -> Callable[..., int]: ...

# api/lowrank.h

def lowrank_expand(
    weights: _Buffer,
    left: _Buffer,
    right: _Buffer,
    scale: _Buffer,
    first_row: int,
    onto: NDArray[np.float32 | np.float64],
    sum: NDArray[np.float32 | np.float64],
    scratch: NDArray[np.uint32],
) -> int:
    """sum = clamp(onto + scale * product), for as many rows from `first_row` on as `sum` holds.
    `onto` may be `sum`, or empty for zeros. The factors are 16-bit symbols, and `scale` is one
    real."""

def lowrank_expand_scratch(rank: int, columns: int) -> int: ...

# api/statistics.h

class Range(NamedTuple):
    least: float
    greatest: float
    finite: bool

class MomentSums(NamedTuple):
    total: float
    magnitudes: float
    squares: float
    zeros: int

class ProductSums(NamedTuple):
    crossed: float
    squares: float
    errors: float

def value_range(values: NDArray[np.float32 | np.float64]) -> Range:
    """The range of one or more values."""

def amplify(
    values: NDArray[np.float32 | np.float64],
    gain: float,
    out: NDArray[np.float32 | np.float64],
) -> int:
    """out = values * gain, saturating. Refuses values that are not finite."""

def moments(values: NDArray[np.float32 | np.float64], factor: float, centre: float) -> MomentSums:
    """With y = value * factor - centre, the sums of y, |y| and y^2; and how many values are
    zero."""

def products(
    x: NDArray[np.float32 | np.float64],
    y: NDArray[np.float32 | np.float64],
    factor: float,
) -> ProductSums:
    """With both arrays times the factor, the sums of x y, y^2 and (x - y)^2."""

def energy(values: NDArray[np.float32 | np.float64]) -> float:
    """The sum of squares."""

def blend(
    x: NDArray[np.float32 | np.float64],
    factor: float,
    y: NDArray[np.float32 | np.float64],
    out: NDArray[np.float32 | np.float64],
) -> float:
    """out = factor * x + y, where `out` may be x or y. Gives the sum of squares of `out`."""

"""`dither` and `qsgd`: unbiased rounding to even fractions of a norm."""

import math
from dataclasses import dataclass

from ...tensors.dtypes import Array
from ...tensors.statistics import largest, norm
from ..context import Context
from ..plan import Rounding
from ..stage import Quantizer
from .affine import EvenLevels


def dither_rounding(values: Array, levels: int, p: float) -> Rounding:
    top = largest(values)
    step = max(top if p == math.inf else norm(values, p), top) / levels
    # Against a 2-norm most levels lie beyond every value, and leaving them out narrows the codes.
    used = min(levels, math.floor(top / step) + 1) if step else levels
    reach = max(step * used, top) if step * used < math.inf else top
    return EvenLevels(values.size, 2 * used + 1, True, True, (-reach, reach), (levels,))


def dither_omega(d: int, levels: int, p: float) -> float:
    spread: float = d ** (1 / min(p, 2)) / levels
    return min(spread**2, spread)


@dataclass(frozen=True, kw_only=True)
class Dither(Quantizer):
    """Each magnitude over the p-`norm`, rounded without bias to one of 0, 1/`levels`, ..., 1."""

    name = "dither"
    levels: int
    norm: float = math.inf

    def __post_init__(self) -> None:
        self._integer("levels", 1, (1 << 15) - 1)
        self._number("norm", lambda p: p >= 1, "at least 1, or inf")

    def omega(self, d: int) -> float:
        return dither_omega(d, self.levels, self.norm)

    def prepare(self, values: Array, context: Context) -> Rounding:
        return dither_rounding(values, self.levels, self.norm)


@dataclass(frozen=True, kw_only=True)
class Qsgd(Quantizer):
    """`dither` with the 2-norm."""

    name = "qsgd"
    levels: int

    def __post_init__(self) -> None:
        self._integer("levels", 1, (1 << 15) - 1)

    def omega(self, d: int) -> float:
        return dither_omega(d, self.levels, 2)

    def prepare(self, values: Array, context: Context) -> Rounding:
        return dither_rounding(values, self.levels, 2)

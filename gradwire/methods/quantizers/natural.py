"""`natural` and `natural_dither`: unbiased rounding to powers of two."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...format.values import Block, RawBlock, TableBlock
from ...tensors.dtypes import BY_NAME, F32, U8, Array, narrow, widen
from ...tensors.statistics import finite, norm
from ..context import Context
from ..plan import Rounding
from ..stage import Quantizer


@dataclass(frozen=True)
class Natural(Quantizer):
    """Each magnitude rounded without bias to a neighbouring power of two."""

    name = "natural"
    overshoots = False

    def omega(self, d: int) -> float:
        return 1 / 8

    def prepare(self, values: Array, context: Context) -> Rounding:
        return self

    def round(self, values: Array, offset: int, context: Context) -> Block:
        rounded = np.empty(values.size, context.dtype.working)
        saturated = native.natural_round(widen(values), context.key("round", offset), rounded)
        finite(saturated)
        # Powers of two fit bfloat16, whose two planes are then the exponents and the signs.
        if rounded.dtype == F32 and not saturated:
            rounded = narrow(rounded, BY_NAME["bfloat16"])
        return RawBlock(rounded, True)


@dataclass(frozen=True, kw_only=True)
class NaturalDither(Quantizer):
    """Each magnitude over the p-`norm`, rounded without bias to 0, 2^(1-`levels`), ..., 1."""

    name = "natural_dither"
    levels: int
    norm: float = math.inf

    def __post_init__(self) -> None:
        self._integer("levels", 1, 127)
        self._number("norm", lambda p: p >= 1, "at least 1, or inf")

    def omega(self, d: int) -> float:
        spread: float = d ** (1 / min(self.norm, 2)) * 2.0 ** (1 - self.levels)
        return 1 / 8 + spread * min(1, spread)

    def prepare(self, values: Array, context: Context) -> Rounding:
        working = context.dtype.working
        top = working.type(min(norm(values, self.norm), float(np.finfo(working).max)))
        magnitudes = np.ldexp(top, np.arange(1 - self.levels, 1, dtype=np.int32))
        table = np.concatenate([-magnitudes[::-1], np.zeros(1, working), magnitudes])
        return PowersOfTwo(table, float(top) or 1.0, self.levels)


class PowersOfTwo(NamedTuple):
    """A `table` of zero, and of `levels` magnitudes that halve from `top`, with either sign."""

    table: Array
    top: float
    levels: int

    def round(self, values: Array, offset: int, context: Context) -> Block:
        codes, key = np.empty(values.size, U8), context.key("round", offset)
        native.natural_dither(widen(values), self.top, self.levels, key, codes)
        return TableBlock.single(self.table, codes)

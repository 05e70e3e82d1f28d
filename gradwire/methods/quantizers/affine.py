"""`affine`: evenly spaced levels that cover each block of values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._kernels import native
from ...errors import CodecError
from ...format.values import AffineBlock, Block, TableBlock
from ...tensors.dtypes import U8, UNSIGNED, Array, widen
from ...tensors.statistics import finite, value_range
from ..context import Context
from ..stage import SEGMENT_VALUES, Quantizer, Rounder, code_type

SYMMETRIC, STOCHASTIC, _GIVEN_RANGE = 1, 2, 4

# A block must fit a segment, and a segment its record.
_MAX_BLOCK = 1 << 20


def round_to_grid(
    values: Array,
    group: int,
    levels: int,
    options: int,
    key: int = 0,
    cover: tuple[float, float] | None = None,
) -> AffineBlock:
    """Each group's grid covers its own values, or else `cover`, whose finder has checked them."""
    count = values.size
    group = min(group, count)
    groups = -(-count // group)
    scales, zeros = np.empty(groups, values.dtype), np.empty(groups, UNSIGNED[values.itemsize])
    codes = np.empty(count, code_type(levels))
    options |= _GIVEN_RANGE if cover else 0
    low, high = cover or (0.0, 0.0)
    finite(
        native.affine_quantize(values, group, levels, options, key, low, high, scales, zeros, codes)
    )
    return AffineBlock(count, group, scales, zeros, codes, (levels - 1).bit_length())


@dataclass(frozen=True, kw_only=True)
class Affine(Quantizer):
    """2^`bits` or `bins` even levels, with a scale and zero point for each `block` of values."""

    name = "affine"
    bits: int | None = None
    bins: int | None = None
    block: int | str = 256
    symmetric: bool = False
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        self._one_of("bits", "bins")
        self._integer("bits", 1, 16)
        self._integer("bins", 2, 1 << 16)
        if self.block != "tensor":
            if isinstance(self.block, str | None):
                raise self._wrong("block", "a number of values, or tensor")
            self._integer("block", 1, _MAX_BLOCK)
        self._choice("symmetric", True, False)
        self._choice("rounding", "nearest", "stochastic")
        if self.symmetric and self.levels < 3:
            raise CodecError("affine: symmetric needs at least 2 bits, or 3 bins")

    @cached_property
    def levels(self) -> int:
        """A symmetric grid has an odd number."""
        levels = self.bins or 1 << (self.bits or 0)
        return levels - 1 if self.symmetric and levels % 2 == 0 else levels

    @property
    def overshoots(self) -> bool:
        # Otherwise zero is a level, or nearer levels exist, so no error exceeds its value.
        return self.levels == 2 or self.rounding == "stochastic"

    @cached_property
    def segment_values(self) -> int:
        block = self.block if isinstance(self.block, int) else 1
        return max(SEGMENT_VALUES // block, 1) * block

    def omega(self, d: int) -> float | None:
        if self.rounding != "stochastic":
            return None
        # A value's variance is at most step^2 / 4, and a step is at most this share of the norm.
        step = 2 / (self.levels - 1 if self.symmetric else max(self.levels - 2, 1))
        group = min(d, self.block) if isinstance(self.block, int) else d
        return group * step**2 / 4

    def prepare(self, values: Array, context: Context) -> Rounder:
        stochastic, levels = self.rounding == "stochastic", self.levels
        options = SYMMETRIC * self.symmetric | STOCHASTIC * stochastic
        cover = value_range(values) if self.block == "tensor" else None
        group = self.block if isinstance(self.block, int) else values.size

        def rounder(part: Array, start: int) -> Block:
            key = context.key("round", start) if stochastic else 0
            if levels > 2:
                return round_to_grid(widen(part), group, levels, options, key, cover)
            own = min(group, part.size)
            tables = np.empty(2 * -(-part.size // own), context.dtype.working)
            if cover:
                tables[:] = cover
            codes, flags = np.empty(part.size, U8), stochastic | 2 * bool(cover)
            finite(native.two_levels(widen(part), own, flags, key, tables, codes))
            return TableBlock(part.size, own, 2, tables, codes)

        return rounder

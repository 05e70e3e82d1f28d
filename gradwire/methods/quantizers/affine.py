"""`affine`: evenly spaced levels that cover each block of values."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...errors import CodecError
from ...format.values import AffineBlock, Block, TableBlock
from ...format.values.affine import write_affine_blocks
from ...tensors.dtypes import I64, UNSIGNED, Array, widen
from ...tensors.statistics import finite, value_range
from ..batch import SMALL_VALUES, Batch, Blocks
from ..context import Context
from ..plan import SEGMENT_VALUES, Rounding
from ..stage import Quantizer
from ..tables import code_type

# A block must fit a segment, and a segment its record.
_MAX_BLOCK = 1 << 20


class EvenLevels(NamedTuple):
    """Each group's levels cover its own values, or else `cover`, whose finder has checked them.

    `purpose` sets the random draws apart from those of the tensor's other layers.
    """

    group: int
    levels: int
    symmetric: bool
    stochastic: bool
    cover: tuple[float, float] | None
    purpose: tuple[int, ...] = ()

    def round(self, values: Array, offset: int, context: Context) -> Block:
        group, levels, symmetric, stochastic, cover, purpose = self
        values, count = widen(values), values.size
        group = min(group, count)
        groups, codes = -(-count // group), np.empty(count, code_type(levels))
        key = context.key("round", *purpose, offset) if stochastic else 0
        if levels == 2:
            # Zero need not be a level, so a table of the two ends is nearer than a grid.
            tables = np.empty(2 * groups, values.dtype)
            if cover:
                tables.reshape(-1, 2)[:] = cover
            finite(native.two_levels(values, group, stochastic, key, bool(cover), tables, codes))
            return TableBlock(count, group, 2, tables, codes)
        scales, zeros = np.empty(groups, values.dtype), np.empty(groups, UNSIGNED[values.itemsize])
        low, high = cover or (0.0, 0.0)
        rule = symmetric, stochastic, key, cover is not None, low, high
        finite(native.affine_quantize(values, group, levels, *rule, scales, zeros, codes))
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

    def prepare(self, values: Array, context: Context) -> Rounding:
        cover = value_range(values) if self.block == "tensor" else None
        group = self.block if isinstance(self.block, int) else values.size
        return EvenLevels(group, self.levels, self.symmetric, self.rounding == "stochastic", cover)

    @property
    def takes_batches(self) -> bool:
        # A subclass may round otherwise.
        return type(self) is Affine and not self.overshoots

    def write_batch(self, batch: Batch, decode: bool) -> Blocks:
        values, ends, levels = batch.values, batch.ends, self.levels
        block = self.block if isinstance(self.block, int) else 0
        room = values.size // (block or SMALL_VALUES) + ends.size
        scales, zeros = np.empty(room, values.dtype), np.empty(room, UNSIGNED[values.itemsize])
        groups, codes = np.empty(ends.size, I64), np.empty(values.size, code_type(levels))
        decoded = np.empty_like(values) if decode else NOTHING
        count = native.affine_quantize_each(
            values, ends, block, levels, self.symmetric, scales, zeros, groups, codes, decoded
        )
        finite(count)
        width = (levels - 1).bit_length()
        data = write_affine_blocks(codes, ends, width, block, scales[:count], zeros[:count], groups)
        return Blocks(AffineBlock.id, data, decoded if decode else None)

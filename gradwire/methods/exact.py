"""`lossless` and `raw`: every bit kept. They also carry what no lossy method may touch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..format.header import OFFSET, REPLACE, Header
from ..format.segment import Segment
from ..format.values import Block, RawBlock
from ..tensors.dtypes import BOOL, UNSIGNED, Array, narrow, nonzero_bits, widen
from ..tensors.statistics import require_finite
from .context import Context, Entries, Plan
from .layout import ENCODINGS, cut, smallest_positions
from .stage import Quantizer, Rounder

# Elements and their planes together stay in the L2 cache.
_SEGMENT_BYTES = 1 << 19
_SAMPLE = 256


@dataclass(frozen=True)
class Lossless(Quantizer):
    """Every bit kept, in as few bytes as byte planes and sparsity allow."""

    name = "lossless"

    @property
    def shrinks(self) -> bool:
        return True

    @property
    def overshoots(self) -> bool:
        return False

    def omega(self, d: int) -> float:
        return 0.0

    def prepare(self, values: Array, context: Context) -> Rounder:
        def rounder(part: Array, start: int) -> Block:
            require_finite(part)
            return RawBlock(part, self.shrinks)

        return rounder

    def narrowed(self, entries: Entries, context: Context) -> Entries:
        """The decoder would narrow them anyway, so the extra bits need not travel."""
        if entries.values.dtype == context.dtype.numpy:
            return entries
        return Entries(
            narrow(widen(entries.values), context.dtype), entries.positions, entries.draws
        )


@dataclass(frozen=True)
class Raw(Lossless):
    """Every bit kept, with no attempt to shrink the values."""

    name = "raw"

    @property
    def shrinks(self) -> bool:
        return False


def plan_exact(context: Context, shrink: bool = True) -> Plan:
    source, base = context.source, context.base
    kind, entries = REPLACE, Entries(source.values, source.positions)
    if base is not None:
        kind, entries = _difference(source.dense(), base, context)
    length = _SEGMENT_BYTES // context.dtype.size

    def rounder(part: Array, start: int) -> Block:
        return RawBlock(part, shrink)

    makers = None
    if (
        shrink
        and entries.positions is None
        and context.dtype.size > 1
        and _has_zeros(entries.values)
    ):
        makers = _without_zeros(entries.values, context, length)
    sparse = entries.positions is not None or makers is not None
    if makers is None:
        makers = cut(0, entries, rounder, context, length)
    header = Header(
        context.dtype,
        context.shape,
        (kind,) if makers else (),
        sparse=sparse and base is None,
        based=base is not None,
    )
    return Plan(header, makers)


def _difference(values: Array, base: Array, context: Context) -> tuple[int, Entries]:
    """On bit patterns, since in floats b + (a - b) is not always a."""
    if context.dtype is BOOL or context.dtype.size > 8:
        bits = values.view(np.uint8) ^ base.view(np.uint8)
        changed = np.flatnonzero(nonzero_bits(bits.view(values.dtype)))
        return REPLACE, Entries(values[changed], changed)
    unsigned = UNSIGNED[context.dtype.size]
    codes = values.view(unsigned) - base.view(unsigned)
    signs = codes >> (8 * unsigned.itemsize - 1)
    codes <<= 1
    codes ^= np.negative(signs, out=signs)
    return OFFSET, Entries(codes)


def _has_zeros(values: Array) -> bool:
    """A zero costs something in each plane, so leaving zeros out pays once a sixth are zero."""
    if values.size < 16:
        return False
    sample = values[:: values.size // _SAMPLE | 1].copy()
    return 6 * int(np.count_nonzero(nonzero_bits(sample))) < 5 * sample.size


def _without_zeros(values: Array, context: Context, length: int) -> list[Callable[[], Segment]]:
    """Ranges of about `length` entries each. Positions are found only when a segment is made."""

    def make(start: int, end: int) -> Segment:
        places = np.flatnonzero(nonzero_bits(values[start:end]))
        positions = smallest_positions(start, end - start, places + start, context)
        return Segment(0, start, end - start, positions, RawBlock(values[start:end][places], True))

    makers: list[Callable[[], Segment]] = []
    widest = min(ENCODINGS[context.index].max_span, 1 << 24)
    start = count = 0
    for at in range(0, values.size, length):
        end = min(at + length, values.size)
        count += int(np.count_nonzero(nonzero_bits(values[at:end])))
        if not count:
            start = end
        elif 2 * count > length or end == values.size or end + length - start > widest:
            makers.append(partial(make, start, end))
            start, count = end, 0
    return makers

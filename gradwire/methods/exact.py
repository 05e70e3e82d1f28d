"""Planning a tensor that keeps every bit: under an exact codec, or because it is no float."""

import numpy as np

from .._kernels import native
from ..format.header import OFFSET, REPLACE, Header
from ..tensors.arrays import Source
from ..tensors.dtypes import BOOL, I64, UNSIGNED, Array, nonzero_bits
from .context import Context
from .entries import Entries
from .plan import NoRounding, Plan, SegmentPlan
from .segments import ENCODINGS, cut

# Elements and their planes together stay in the L2 cache.
_SEGMENT_BYTES = 1 << 19

_PLAIN, _SHRUNK = NoRounding(False), NoRounding(True)


def plan_exact(context: Context, source: Source, base: Array | None, shrink: bool = True) -> Plan:
    kind, entries = REPLACE, Entries(source.values, source.positions)
    if base is not None:
        kind, entries = _difference(source.dense(), base, context)
    dtype, sparse, based = context.dtype, entries.positions is not None, base is not None
    length = _SEGMENT_BYTES // dtype.size
    if shrink and not sparse and have_zeros(entries.values, np.array([context.size], I64))[0]:
        segments, sparse = _without_zeros(entries.values, context, length), True
    else:
        segments = cut(0, entries, _SHRUNK if shrink else _PLAIN, context, length)
    kinds = (kind,) if segments else ()
    return Plan(Header(dtype, context.shape, kinds, sparse and not based, based), segments)


def _difference(values: Array, base: Array, context: Context) -> tuple[int, Entries]:
    """On bit patterns, since in floats b + (a - b) is not always a."""
    if context.dtype is BOOL or context.dtype.size > 8:
        bits = values.view(np.uint8) ^ base.view(np.uint8)
        changed = np.flatnonzero(nonzero_bits(bits.view(values.dtype)))
        return REPLACE, Entries(values[changed], changed)
    unsigned = UNSIGNED[context.dtype.size]
    return OFFSET, Entries(offset_codes(values.view(unsigned), base.view(unsigned)))


def offset_codes(values: Array, base: Array) -> Array:
    """For an `offset` layer, from unsigned integers."""
    codes: Array = values - base
    signs = codes >> (8 * codes.itemsize - 1)
    codes <<= 1
    codes ^= np.negative(signs, out=signs)
    return codes


def have_zeros(values: Array, ends: Array) -> bytearray:
    """For each part of the values, whether leaving its zeros out pays. A zero costs something in
    each plane, so it does once a sixth are zero."""
    flags = bytearray(ends.size)
    if values.itemsize > 1:
        native.zeros_in_each(values, values.itemsize, ends, flags)
    return flags


def _without_zeros(values: Array, context: Context, length: int) -> list[SegmentPlan]:
    """Ranges of about `length` entries each."""
    plans = []
    widest = min(ENCODINGS[context.index_encoding].max_span, 1 << 24)
    start = count = 0
    for at in range(0, values.size, length):
        end = min(at + length, values.size)
        count += int(np.count_nonzero(nonzero_bits(values[at:end])))
        if not count:
            start = end
        elif 2 * count > length or end == values.size or end + length - start > widest:
            plans.append(
                SegmentPlan(0, start, end - start, None, values[start:end], 0, _SHRUNK, True)
            )
            start, count = end, 0
    return plans

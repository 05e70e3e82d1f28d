"""Cutting a layer's entries into segments, and encoding each with its smallest positions."""

import numpy as np

from ..format.coders.streams import AUTO, write_stream
from ..format.indices.bitmap import Bitmap
from ..format.indices.listed import Delta, Int32, Int64
from ..format.indices.positions import Positions
from ..format.segment import EncodedSegment, Segment, write_segment
from ..tensors.dtypes import U32, Array, Buffer, nonzero_bits
from .context import Context
from .entries import Entries
from .plan import SEGMENT_VALUES, Rounding, SegmentPlan

ENCODINGS: dict[str, type[Positions]] = {
    "auto": Delta,
    "seeded": Delta,
    "int32": Int32,
    "int64": Int64,
    "delta": Delta,
    "bitmap": Bitmap,
}
_SAMPLE = 1 << 11
# Below this density gaps always win, and above it a bitmap is short enough to try.
BITMAP_DENSITY = 0.25


def cut(
    layer: int,
    entries: Entries,
    rounding: Rounding,
    context: Context,
    length: int = SEGMENT_VALUES,
    alone: bool = True,
) -> list[SegmentPlan]:
    """Segments of at most `length` entries. Only entries that are `alone` in their layer may claim
    the whole tensor as their range."""
    values, positions, plans, at = entries.values, entries.positions, [], 0
    if positions is None:
        for at in range(0, values.size, length):
            part = values[at : at + length]
            plans.append(SegmentPlan(layer, at, part.size, None, part, at, rounding))
        return plans
    for draw in entries.draws or () if context.index_encoding in ("auto", "seeded") else ():
        part = values[at : at + draw.count]
        plans.append(SegmentPlan(layer, draw.start, draw.span, draw, part, at, rounding))
        at += draw.count
    widest = ENCODINGS[context.index_encoding].max_span
    may_claim_all = alone and context.size <= widest and context.index_encoding != "bitmap"
    while at < values.size:
        end = min(at + length, values.size)
        if context.size > widest and positions[end - 1] - positions[at] >= widest:
            end = int(positions.searchsorted(positions[at] + widest))
        known, start, span = positions[at:end], 0, context.size
        if not may_claim_all or end - at < values.size:
            start, span = int(known[0]), int(known[-1] - known[0]) + 1
        plans.append(SegmentPlan(layer, start, span, known, values[at:end], at, rounding))
        at = end
    return plans


def encode_segment(plan: SegmentPlan | EncodedSegment | bytes, context: Context) -> EncodedSegment:
    """Rounds and entropy-codes. Segments are independent, so any thread may take one."""
    if isinstance(plan, EncodedSegment):
        return plan
    assert isinstance(plan, SegmentPlan), "bytes are written already"
    start, span, positions, values = plan.start, plan.span, plan.positions, plan.values
    if plan.skip_zeros:
        places = np.flatnonzero(nonzero_bits(values))
        positions, values = places + start, values[places]
    where: Positions | None
    where, index = (
        smallest_positions(start, span, positions, context)
        if isinstance(positions, np.ndarray)
        else (positions, None)
    )
    segment = Segment(
        plan.layer, start, span, where, plan.rounding.round(values, plan.offset, context)
    )
    return write_segment(segment, context.size, context.coder, index)


def smallest_positions(
    start: int, span: int, known: Array, context: Context
) -> tuple[Positions, list[Buffer] | None]:
    """The encoding that the codec names; else gaps, unless a bitmap turns out smaller. Its bytes
    come with it if they had to be written to tell."""
    positions = ENCODINGS[context.index_encoding](start, span, known.size, known)
    if (
        context.index_encoding != "auto"
        or known.size < BITMAP_DENSITY * span
        or span > Bitmap.max_span
    ):
        return positions, None
    bitmap = Bitmap(start, span, known.size, known)
    as_bitmap = bitmap.write(context.coder)
    size = sum(map(len, as_bitmap))
    if context.coder == AUTO and _gaps_look_longer(known, size):
        return bitmap, as_bitmap
    as_gaps = positions.write(context.coder)
    return (positions, as_gaps) if sum(map(len, as_gaps)) <= size else (bitmap, as_bitmap)


def _gaps_look_longer(known: Array, size: int) -> bool:
    """Whether a sample shows that gaps would take at least `size` bytes."""
    stride = known.size // _SAMPLE | 1
    if stride < 5:
        return False
    gaps = (known[1::stride] - known[:-1:stride] - 1).astype(U32)
    sampled = sum(map(len, write_stream(gaps, 32, decaying=True)))
    return bool(sampled * known.size >= size * gaps.size)

"""Cutting a layer's entries into segments, and choosing how each gives its positions."""

from collections.abc import Callable
from functools import partial

from ..format.coders.streams import AUTO, write_stream
from ..format.indices.bitmap import Bitmap
from ..format.indices.listed import Delta, Int32, Int64
from ..format.indices.positions import Positions
from ..format.segment import Segment
from ..tensors.dtypes import U32, Array
from .context import Context, Entries
from .stage import Rounder

ENCODINGS: dict[str, type[Positions]] = {
    "auto": Delta,
    "seeded": Delta,
    "int32": Int32,
    "int64": Int64,
    "delta": Delta,
    "bitmap": Bitmap,
}
_SAMPLE = 1 << 11


def smallest_positions(start: int, span: int, known: Array, context: Context) -> Positions:
    """The encoding that the codec names; else gaps, unless a bitmap turns out smaller."""
    positions = ENCODINGS[context.index](start, span, known.size, known)
    # Below this density gaps always win, and above it a bitmap is short enough to try.
    if context.index != "auto" or 4 * known.size < span or span > Bitmap.max_span:
        return positions
    bitmap = Bitmap(start, span, known.size, known)
    bitmap.written = bitmap.write(context.coder)
    size = sum(map(len, bitmap.written))
    if context.coder == AUTO and _gaps_look_longer(known, size):
        return bitmap
    positions.written = positions.write(context.coder)
    return positions if sum(map(len, positions.written)) <= size else bitmap


def _gaps_look_longer(known: Array, size: int) -> bool:
    """Whether a sample shows that gaps would take at least `size` bytes."""
    stride = known.size // _SAMPLE | 1
    if stride < 5:
        return False
    gaps = (known[1::stride] - known[:-1:stride] - 1).astype(U32)
    sampled = sum(map(len, write_stream(gaps, 32, decaying=True)))
    return bool(sampled * known.size >= size * gaps.size)


def cut(
    layer: int,
    entries: Entries,
    rounder: Rounder,
    context: Context,
    length: int,
    alone: bool = True,
) -> list[Callable[[], Segment]]:
    """A maker for each segment, of at most `length` entries. Only entries that are `alone` in
    their layer may claim the whole tensor as their range."""
    values, positions = entries.values, entries.positions

    def dense(first: int) -> Segment:
        part = values[first : first + length]
        return Segment(layer, first, part.size, None, rounder(part, first))

    if positions is None:
        return [partial(dense, first) for first in range(0, values.size, length)]

    def drawn(first: int, draw: Positions) -> Segment:
        block = rounder(values[first : first + draw.count], first)
        return Segment(layer, draw.start, draw.span, draw, block)

    def listed(first: int, end: int) -> Segment:
        known = positions[first:end]
        whole = alone and end - first == values.size
        if whole and context.size <= widest and context.index != "bitmap":
            start, span = 0, context.size
        else:
            start, span = int(known[0]), int(known[-1] - known[0]) + 1
        where = smallest_positions(start, span, known, context)
        return Segment(layer, start, span, where, rounder(values[first:end], first))

    makers: list[Callable[[], Segment]] = []
    first, widest = 0, ENCODINGS[context.index].max_span
    if entries.draws and context.index in ("auto", "seeded"):
        for draw in entries.draws:
            makers.append(partial(drawn, first, draw))
            first += draw.count
    while first < values.size:
        end = min(first + length, values.size)
        if context.size > widest and positions[end - 1] - positions[first] >= widest:
            end = int(positions.searchsorted(positions[first] + widest))
        makers.append(partial(listed, first, end))
        first = end
    return makers

"""Between the segments of a `replace` or `offset` layer and the changes that they make."""

from itertools import accumulate, pairwise

import numpy as np

from .._kernels import native
from ..tensors.device import Elements
from ..tensors.dtypes import I64, U8, U32, UNSIGNED, Array
from .changes import Changes
from .coders.streams import write_stream, write_streams
from .header import REPLACE
from .indices.exponent import GAP_BITS, Exponent
from .segment import Segment, segment_fields
from .values.steps import StepsBlock
from .wire.fields import varint
from .wire.refusals import refuse

# From so many bytes of steps on, a full table for each plane costs next to nothing.
_FULL_TABLES_FROM = 1 << 18
# A shorter stream has no use for one.
_LONG_STREAM = 32


def changes_of(
    segment: Segment, kind: int, base: Elements | None, origin: int
) -> tuple[Changes, int | None]:
    """With offsets from `origin`. It also gives the total of the base over the segment's range, for
    a part that begins there, if that came at no cost. Only `replace` can do without a base."""
    positions, start, end = segment.positions, segment.start, segment.start + segment.span
    if isinstance(positions, Exponent):
        assert base is not None and isinstance(segment.block, StepsBlock)
        return _find_changes(positions, segment.block, base[start:end], origin)
    where = positions.array() if positions else slice(start, end)
    old, new = None if base is None else base[where], segment.block.elements()
    if kind != REPLACE:
        assert old is not None
        new = (old.view(UNSIGNED[old.itemsize]) + ((new >> 1) ^ -(new & 1))).view(old.dtype)
    elif not new.flags.owndata:
        # The message's memory is the caller's, and need not be aligned.
        new = new.copy()
    if isinstance(where, slice):
        return Changes(start, None, old, new), None
    offsets = (where - origin).astype(I64 if (end - origin) >> 32 else U32, copy=False)
    return Changes(origin, offsets, old, new), None


def _find_changes(
    positions: Exponent, block: StepsBlock, base: Array, origin: int
) -> tuple[Changes, int]:
    count, ends = positions.count, np.array(list(accumulate(positions.counts)), I64)
    gaps, planes = (
        positions.gaps.symbols(count, U32),
        block.planes.symbols(count * base.itemsize, U8),
    )
    lists = np.empty(count, U32), np.empty(count, base.dtype), np.empty(count, base.dtype)
    first = positions.start - origin
    found = native.find_changes(base, first, positions.bounds, ends, gaps, planes, *lists)
    if found.changes != count:
        raise refuse("positions", "a class of the base has fewer members than the gaps need")
    return Changes(origin, *lists), found.total


def write_by_class(changes: Changes, keys: Array, start: int, size: int, coder: str) -> bytes:
    """An `exponent` segment for the range from `start` on that has these keys, in a tensor of
    `size` elements."""
    origin, offsets, old, new = changes
    assert offsets is not None and old is not None
    bounds = bytearray(native.MOST_CLASSES)
    del bounds[native.choose_classes(keys, old, new, bounds) :]
    ends, gaps = np.empty(len(bounds) + 1, I64), np.empty(new.size, U32)
    planes = np.empty(new.nbytes, U8)
    native.sort_by_class(keys, start - origin, offsets, old, new, bounds, ends, gaps, planes)
    counts = [end - start for start, end in pairwise([0, *ends.tolist()])]
    plane_ends = list(accumulate(n for n in counts for _ in range(new.itemsize)))
    return b"".join(
        [
            segment_fields(start, keys.size, size, Exponent.id, StepsBlock.id, new.size),
            bytes((ends.size, *bounds)),
            *map(varint, counts[:-1]),
            *write_streams(gaps, ends, GAP_BITS, coder, decaying=True),
            *_write_planes(planes, plane_ends, coder),
        ]
    )


def _write_planes(planes: Array, ends: list[int], coder: str) -> list[bytes]:
    """Steps are mostly small, which suits coarse tables. But a change of sign is a huge one, so the
    planes that use all eight bits are tried with a full table too."""
    decaying = planes.size < _FULL_TABLES_FROM
    streams = write_streams(planes, np.array(ends, I64), 8, coder, decaying=decaying)
    for place, (start, end) in enumerate(pairwise([0, *ends]) if decaying else ()):
        if len(streams[place]) > _LONG_STREAM and planes[start:end].max() > 127:
            full = b"".join(write_stream(planes[start:end], 8, coder))
            streams[place] = min(streams[place], full, key=len)
    return streams

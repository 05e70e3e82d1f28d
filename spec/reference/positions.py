"""Section 7: index encodings."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from .exponent import Classes, read_classes
from .fields import Body, ceil_div
from .limits import MAX_SPAN
from .philox import words
from .refusals import require
from .streams import read_stream

DENSE, INT32, INT64, DELTA, BITMAP, SEEDED, EXPONENT = range(7)


def read_positions(
    body: Body, encoding: int, start: int, span: int, count: int
) -> Sequence[int] | Classes:
    if encoding == DENSE:
        return range(start, start + span)
    if encoding == EXPONENT:
        return read_classes(body, start, span, count)
    require(encoding not in (BITMAP, SEEDED) or span <= MAX_SPAN, "segment-span")
    if encoding == INT32:
        offsets = read_stream(body, count, 32)
    elif encoding == INT64:
        offsets = read_stream(body, count, 64)
    elif encoding == DELTA:
        gaps = read_stream(body, count, 64)
        offsets = list(accumulate(gaps, lambda before, gap: before + 1 + gap))
    elif encoding == BITMAP:
        bitmap = read_stream(body, ceil_div(span, 8), 8)
        offsets = [8 * i + j for i, byte in enumerate(bitmap) for j in range(8) if byte >> j & 1]
    else:
        offsets = _floyd(body.u64(), span, count)
    require(len(offsets) == count and offsets[-1] < span, "positions")
    require(all(a < b for a, b in pairwise(offsets)), "positions")
    return [start + offset for offset in offsets]


def _floyd(seed: int, span: int, count: int) -> list[int]:
    draws = words(seed, 2 * count)
    chosen: set[int] = set()
    for i in range(count):
        top = span - count + i
        r = draws[2 * i] + 2**32 * draws[2 * i + 1]
        t = r * (top + 1) // 2**64
        chosen.add(top if t in chosen else t)
    return sorted(chosen)

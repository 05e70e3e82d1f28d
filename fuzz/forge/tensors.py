"""Bodies of tensor and segment records (sections 5 to 7 and 10)."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from . import ids
from .fields import unsigned, varint


def tensor(
    dtype: int,
    shape: Sequence[int],
    layers: Sequence[int] = (),
    first_segment: bytes = b"",
    *,
    number: int = 0,
    name: bytes = b"",
    sparse: bool = False,
    based: bool = False,
    transform: bytes = b"",
    base_checks: Sequence[int] | None = None,
    result_checks: Sequence[int] | None = None,
    part_order: int = 0,
    shared: bool = False,
    earlier: int | None = None,
    extended: bool = False,
    flags: int | None = None,
    extension: int | None = None,
) -> bytes:
    """Give the body of a tensor record. With `earlier` it is tied.

    The extension is written if it is not 0, or if `extended` asks for it.
    """
    if extension is None:
        checks = (base_checks is not None) + (result_checks is not None)
        extension = checks | (earlier is not None) << 2 | shared << 3 | part_order << 4
    extended = extended or extension > 0
    if flags is None:
        flags = sparse | based << 1 | bool(transform) << 2 | extended << 3 | len(layers) << 4
    identity = varint(number) + varint(len(name)) + name
    layout = bytes([dtype, len(shape)]) + b"".join(map(varint, shape))
    head = identity + layout + bytes([flags, *[extension] * extended, *layers]) + transform
    tie = b"" if earlier is None else varint(earlier)
    return head + unsigned([*(base_checks or ()), *(result_checks or ())], 4) + tie + first_segment


def later_segment(number: int, segment: bytes) -> bytes:
    """Give the body of a segment record."""
    return varint(number) + segment


def segment(
    values: bytes,
    block: int = ids.RAW,
    *,
    encoding: int = ids.DENSE,
    count: int | None = None,
    positions: bytes = b"",
    extent: tuple[int, int] | None = None,
    layer: int = 0,
    last: bool = True,
) -> bytes:
    """`extent` is the start and span, or None for *whole*. A count of None is left out.

    A `layer` of 16 or more spills into the unassigned bits of the head.
    """
    head = bytes([layer | (extent is None) << 6 | last << 7, encoding, block])
    numbers = [*(extent or ()), *(() if count is None else (count,))]
    return head + b"".join(map(varint, numbers)) + positions + values


def gaps(offsets: Iterable[int]) -> list[int]:
    """Give the symbols of `delta` for ascending offsets from the start of the range."""
    return [b - a - 1 for a, b in pairwise([-1, *offsets])]


def bitmap(offsets: Iterable[int], span: int) -> list[int]:
    """Give the symbols of `bitmap` for offsets from the start of the range."""
    symbols = [0] * ((span + 7) // 8)
    for offset in offsets:
        symbols[offset // 8] |= 1 << offset % 8
    return symbols


def dct(tile: int) -> bytes:
    return bytes([ids.DCT]) + varint(tile)


def rotate(order: int, seed: int) -> bytes:
    return bytes([ids.ROTATE, order]) + unsigned([seed], 8)

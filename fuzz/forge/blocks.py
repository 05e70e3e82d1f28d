"""Value blocks (section 8). Reals and streams are passed already written."""

from collections.abc import Iterable, Sequence

from . import ids
from .fields import unsigned, varint, zigzag


def raw(stored: int, elements: bytes) -> bytes:
    return bytes([stored]) + elements


def raw_planes(stored: int, streams: Iterable[bytes]) -> bytes:
    return bytes([stored | 0x80]) + b"".join(streams)


def split_planes(stored: int, elements: Sequence[int]) -> list[list[int]]:
    """Give the symbols of each plane of the elements' bits."""
    size = ids.ELEMENT_BYTES[stored]
    if stored in ids.FLOATS and size >= 2:
        elements = [_rotate_top_left(element, 8 * size - 16) for element in elements]
    data = unsigned(elements, size)
    return [list(data[plane::size]) for plane in range(size)]


def _rotate_top_left(element: int, below: int) -> int:
    top, rest = divmod(element, 1 << below)
    return (top << 1 & 0xFFFF | top >> 15) << below | rest


def affine(scales: bytes, zero_points: int | bytes, codes: bytes, group: int = 0) -> bytes:
    """`zero_points` is the shared zero point, or a stream of them."""
    if isinstance(zero_points, int):
        return varint(group) + varint(zigzag(zero_points) + 1) + scales + codes
    return varint(group) + varint(0) + scales + zero_points + codes


def table(size: int, tables: bytes, codes: bytes, group: int = 0) -> bytes:
    return varint(group) + varint(size) + tables + codes


def grid(
    step: bytes,
    codes: bytes,
    centroids: Sequence[bytes] = (),
    *,
    trellis: bool = False,
    form: int | None = None,
) -> bytes:
    form = len(centroids) | trellis << 2 if form is None else form
    return bytes([form]) + step + b"".join(centroids) + codes


def lowrank(
    columns: int, rank: int, scale: bytes, weights: bytes, left: bytes, right: bytes
) -> bytes:
    return varint(columns) + varint(rank) + scale + weights + left + right

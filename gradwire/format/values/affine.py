"""The `affine` block: integer codes, with a scale and an integer zero point for each group."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Self

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import F64, U8, U64, Array, Buffer
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import load_stream, parse_stream, write_stream, write_streams
from ..wire.fields import Cursor, Fields, load_bytes, varint
from ..wire.refusals import checked, refuse
from .block import Block, read_group, saturated

CODE_BITS = 16


class AffineBlock(Block):
    __slots__ = ("codes", "group", "scales", "width", "zero_points")
    id, name = 1, "affine"

    def __init__(
        self,
        count: int,
        group: int,
        scales: Buffer,
        zero_points: Symbols,
        codes: Symbols,
        width: int | None = None,
    ) -> None:
        """Zero points are zigzagged, and a single one serves every group."""
        self.count, self.group, self.scales = count, group, scales
        self.zero_points, self.codes, self.width = zero_points, codes, width

    @classmethod
    def parse(cls, cursor: Cursor, count: int, real_size: int) -> Fields:
        group = read_group(cursor, count)
        groups = -(-count // group)
        widest = 8 * real_size - 1
        shared = cursor.varint("shared zero")
        if shared > 1 << widest:
            raise refuse("zero-point", f"a zero point has more than {widest} bits")
        fields: Fields = group, shared, cursor.skip(groups * real_size, "scales"), cursor.at
        if not shared:
            fields += parse_stream(cursor, groups, widest)
        return fields + parse_stream(cursor, count, CODE_BITS)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        group, shared, scales = next(fields), next(fields), load_bytes(fields, body)
        groups = -(-count // group)
        zeros = np.array([shared - 1], U64) if shared else load_stream(fields, body, groups)
        return cls(count, group, scales, zeros, load_stream(fields, body, count))

    def write(self, coder: str) -> list[Buffer]:
        zeros = symbols_of(self.zero_points)
        shared = zeros.size == 1 or (zeros[0] == zeros[-1] and not (zeros != zeros[0]).any())
        fields = _fields(self.count, self.group, int(zeros[0]) + 1 if shared else 0)
        parts = [fields, self.scales.view(U8)]
        if not shared:
            parts += write_stream(zeros, 8 * self.scales.itemsize - 1, coder)
        return parts + write_stream(symbols_of(self.codes), CODE_BITS, coder, width=self.width)

    def streams(self) -> Iterable[Symbols]:
        return self.zero_points, self.codes

    def expand(self, sum: Array, add: bool) -> None:
        codes, zeros = symbols_of(self.codes), symbols_of(self.zero_points)
        checked(native.affine_expand(codes, self.group, self.scales, zeros, sum, add))

    def scale_by(self, factor: float) -> None:
        self.scales = saturated(self.scales.astype(F64) * factor, self.scales.dtype)


@lru_cache(maxsize=4096)
def _fields(count: int, group: int, shared_zero: int) -> bytes:
    return varint(group if group < count else 0) + varint(shared_zero)


def write_affine_blocks(
    codes: Array, ends: Array, width: int, group: int, scales: Array, zeros: Array, groups: Array
) -> list[bytes]:
    """What `AffineBlock` writes for each part of `codes`, none empty. `groups` says where its
    scales and zero points end."""
    streams, size = write_streams(codes, ends, CODE_BITS, width=width), scales.itemsize
    if zeros.size == ends.size:
        shared, zero_streams = zeros + 1, [b""] * ends.size
    else:
        starts = np.concatenate(([0], groups[:-1]))
        least, most = np.minimum.reduceat(zeros, starts), np.maximum.reduceat(zeros, starts)
        shared, zero_streams = (
            (least + 1) * (least == most),
            write_streams(zeros, groups, 8 * size - 1),
        )
    blocks, scale_bytes, start, first = [], scales.tobytes(), 0, 0
    each = ends.tolist(), (groups * size).tolist(), shared.tolist(), zero_streams, streams
    for end, last, zero, zero_stream, stream in zip(*each, strict=True):
        fields = _fields(end - start, group, zero) + scale_bytes[first:last]
        blocks.append(fields + stream if zero else fields + zero_stream + stream)
        start, first = end, last
    return blocks

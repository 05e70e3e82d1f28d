"""The `raw` block: elements as they are, or split into byte planes that are coded one by one."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..._kernels import NOTHING, native
from ...tensors.dtypes import (
    BOOL,
    BY_NUMPY,
    DTYPES,
    DTYPES_OF_VERSION,
    U8,
    Array,
    Buffer,
    DType,
    widen,
)
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import load_stream, parse_stream, write_stream, write_streams
from ..wire.fields import Cursor, Fields, load_bytes
from ..wire.refusals import checked, refuse
from .block import Block

_PLANES = 0x80
_UNUSED = (NOTHING,) * 8
# Planes cost two bytes each, which a few elements cannot win back.
_PLANES_FROM = 16


class RawBlock(Block):
    __slots__ = ("_elements", "_planes", "_shrink", "dtype")
    id, name, is_exact = 0, "raw", True
    dtype: DType

    def __init__(self, elements: Array, shrink: bool = False) -> None:
        """`shrink` tries planes even if the codec names no coder."""
        self.count = elements.size
        self.dtype = BY_NUMPY[elements.dtype]
        self._elements: Array | None = elements
        self._planes: list[Symbols] = []
        self._shrink = shrink

    @classmethod
    def parse(cls, cursor: Cursor, count: int, real_size: int) -> Fields:
        form = cursor.u8("raw form")
        id = form & ~_PLANES
        if id >= len(DTYPES_OF_VERSION[cursor.version]):
            raise cursor.unassigned("dtype", "dtype", id)
        size = DTYPES[id].size
        fields: Fields = id, size, form & _PLANES
        if not form & _PLANES:
            return fields + (cursor.skip(count * size, "elements"), cursor.at)
        for _ in range(size):
            fields += parse_stream(cursor, count, 8)
        return fields

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        self = cls.__new__(cls)
        self.count, self.dtype, size = count, DTYPES[next(fields)], next(fields)
        if next(fields):
            self._elements = None
            self._planes = [load_stream(fields, body, count) for _ in range(size)]
        else:
            self._elements = np.frombuffer(load_bytes(fields, body), self.dtype.numpy)
            self._planes = []
        return self

    def write(self, coder: str) -> list[Buffer]:
        elements, dtype = self.elements(), self.dtype
        plain = [bytes((dtype.id,)), elements.view(U8)]
        if coder == "none" or (
            coder == "auto" and not (self._shrink and self.count >= _PLANES_FROM)
        ):
            return plain
        parts: list[Buffer] = [bytes((dtype.id | _PLANES,))]
        for plane in _planes_of(elements, dtype):
            parts += write_stream(plane, 8, coder, prefer_speed=dtype.size > 1)
        return plain if coder == "auto" and sum(map(len, parts)) > elements.nbytes else parts

    def streams(self) -> Iterable[Symbols]:
        return self._planes

    def elements(self, out: Array | None = None) -> Array:
        dtype = self.dtype
        if self._elements is None:
            out = np.empty(self.count, dtype.numpy) if out is None else out
            planes = [symbols_of(plane) for plane in self._planes]
            if dtype.size in (2, 4, 8):
                native.planes_join(out, dtype.is_float, *planes, *_UNUSED[dtype.size :])
            else:
                np.stack(planes, axis=1, out=out.view(U8).reshape(self.count, -1))
        elif out is None:
            out = self._elements
        else:
            out[:] = self._elements
        if dtype is BOOL and out.view(U8).max() > 1:
            raise refuse("bool", "a bool is neither 0 nor 1")
        return out

    def expand(self, sum: Array, add: bool) -> None:
        checked(native.add_values(widen(self.elements()), sum, add))


def _planes_of(elements: Array, dtype: DType) -> Array:
    if dtype.size not in (2, 4, 8):
        return np.ascontiguousarray(elements.view(U8).reshape(elements.size, -1).T)
    planes = np.empty((dtype.size, elements.size), U8)
    native.planes_split(elements, dtype.is_float, planes)
    return planes


def write_raw_blocks(elements: Array, ends: Array, shrink: bool) -> list[bytes]:
    """What `RawBlock` writes for each part of `elements`, none empty."""
    dtype, data, blocks = BY_NUMPY[elements.dtype], elements.view(U8).data, []
    plain, split, size = bytes((dtype.id,)), bytes((dtype.id | _PLANES,)), dtype.size
    streams: list[bytes] = []
    if shrink:
        plane_ends = (ends + elements.size * np.arange(size)[:, None]).ravel()
        planes = _planes_of(elements, dtype).ravel()
        streams = write_streams(planes, plane_ends, 8, prefer_speed=size > 1)
    for place, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        block = b"".join((split, *streams[place :: ends.size]))
        if not shrink or end - start < _PLANES_FROM or len(block) > (end - start) * size:
            block = plain + data[start * size : end * size]
        blocks.append(block)
    return blocks

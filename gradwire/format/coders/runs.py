"""A run of streams whose symbols are wanted one after the other, decoded by one call."""

import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import U8, U64, Array
from ..wire.fields import Cursor, Fields
from .stored import Stored
from .streams import load_stream, parse_stream


def parse_run(cursor: Cursor, counts: Iterable[int], widest: int) -> Fields:
    """A stream for each count that is not 0."""
    fields: list[int] = []
    for count in filter(None, counts):
        fields.append(count)
        fields += parse_stream(cursor, count, widest)
    return len(fields), *fields


class Run:
    __slots__ = ("_body", "_fields")

    def __init__(self, fields: Iterator[int], body: memoryview) -> None:
        self._fields, self._body = tuple(islice(fields, next(fields))), body

    def streams(self) -> list[Stored]:
        fields = iter(self._fields)
        return [load_stream(fields, self._body, count) for count in fields]

    def symbols(self, count: int, dtype: np.dtype[Any]) -> Array:
        """All `count` of them, in a type that holds the widest."""
        out = np.empty(count, dtype)
        fields = np.frombuffer(struct.pack(f"{len(self._fields)}Q", *self._fields), U64)
        scratch = np.empty(native.decode_run_scratch(out.nbytes), U8)
        if native.decode_run(self._body, fields, scratch, out):
            return out
        # One by one, they name any fault, and may use any coder.
        return np.concatenate([stream.symbols() for stream in self.streams()], out=out)

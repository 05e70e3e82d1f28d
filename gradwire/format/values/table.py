"""The `table` block: codes into a list of values, with one list for each group."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import F64, U8, Array, Buffer
from ..coders.packed import NONE
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import load_stream, parse_stream, write_stream
from ..wire.fields import Cursor, Fields, load_bytes, varint
from ..wire.refusals import checked, refuse
from .block import Block, read_group, saturated

CODE_BITS = 16
MAX_SIZE = 1 << CODE_BITS


class TableBlock(Block):
    __slots__ = ("codes", "group", "size", "tables")
    id, name = 2, "table"

    def __init__(self, count: int, group: int, size: int, tables: Array, codes: Symbols) -> None:
        self.count, self.group, self.size = count, group, size
        self.tables, self.codes = tables, codes

    @classmethod
    def single(cls, table: Array, codes: Array) -> Self:
        return cls(codes.size, codes.size, table.size, table, codes)

    @classmethod
    def parse(cls, cursor: Cursor, count: int, real_size: int) -> Fields:
        group = read_group(cursor, count)
        size = cursor.varint("table size")
        if not 1 <= size <= MAX_SIZE:
            raise refuse("table-size", f"a table has {size} entries, not 1 to {MAX_SIZE}")
        tables = cursor.skip(-(-count // group) * size * real_size, "tables")
        return (group, size, tables, cursor.at) + parse_stream(cursor, count, CODE_BITS)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        group, size = next(fields), next(fields)
        tables = np.frombuffer(load_bytes(fields, body), working)
        return cls(count, group, size, tables, load_stream(fields, body, count))

    def write(self, coder: str) -> list[Buffer]:
        fields = varint(self.group if self.group < self.count else 0) + varint(self.size)
        codes = write_stream(symbols_of(self.codes), CODE_BITS, coder)
        return [fields, self.tables.view(U8), *codes]

    def streams(self) -> Iterable[Symbols]:
        return (self.codes,)

    def expand(self, sum: Array, add: bool) -> None:
        # The copy is aligned, and cannot change between its check and its use.
        codes, tables = symbols_of(self.codes), self.tables.copy()
        checked(native.table_expand(codes, self.group, self.size, tables, sum, add))

    def scale_by(self, factor: float) -> None:
        self.tables = saturated(self.tables.astype(F64) * factor, self.tables.dtype)


def write_constant_block(value: Array) -> bytes:
    """A table of one entry, whose codes take no bits however many they are."""
    return varint(0) + varint(1) + value.tobytes() + bytes((NONE, 0))

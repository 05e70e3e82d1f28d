"""The `rans` coder: static, interleaved rANS over tokens, with one table for each context."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...tensors.dtypes import U32, Array
from ..wire.fields import Cursor, Fields, load_bytes
from ..wire.refusals import checked
from .rice import read_shift
from .stored import SYMBOL_TYPES, Stored, Symbols, symbols_of

RANS, RANS_WITH_CONTEXTS = 2, 3
MAX_TABLES = 32


class Contexts(NamedTuple):
    """A symbol's table is its row's class plus its column's, less `floor`."""

    row_classes: Symbols
    column_classes: Symbols
    tables: int
    floor: int


_ONE_TABLE: tuple[Array, Array, int, int] = NOTHING, NOTHING, 1, 0
NO_CONTEXTS = Contexts(*_ONE_TABLE)


def _with_arrays(contexts: Contexts) -> tuple[Array, Array, int, int]:
    rows, columns, tables, floor = contexts
    return symbols_of(rows), symbols_of(columns), tables, floor


def parse_rans(cursor: Cursor, width: int) -> Fields:
    """What follows the width, and any contexts."""
    form = cursor.u8("rANS form")
    if form >> 6:
        raise cursor.unassigned("rans-form", "rANS form", form)
    shift = read_shift(cursor, width)
    side, words = cursor.varint("side length"), cursor.varint("word count")
    side_at = cursor.skip(side, "tables and extra bits")
    coded_at = cursor.skip((4 << (form & 7)) + 2 * words, "states and words")
    return form, shift, side_at, coded_at, coded_at, cursor.at


class Rans(Stored):
    """A stream of rANS-coded symbols in a message."""

    __slots__ = ("_contexts", "_form", "_shift", "_side")
    coder = "rans"

    def __init__(
        self,
        fields: Iterator[int],
        body: memoryview,
        count: int,
        width: int,
        contexts: Contexts = NO_CONTEXTS,
    ) -> None:
        self.count, self.width, self._contexts = count, width, contexts
        self._form, self._shift = next(fields), next(fields)
        self._side, self.payload = load_bytes(fields, body), load_bytes(fields, body)

    def symbols(self) -> Array:
        contexts, scratch = _ONE_TABLE, NOTHING
        if self._contexts is not NO_CONTEXTS:
            contexts = _with_arrays(self._contexts)
            scratch = np.empty(native.rans_decode_scratch(self._contexts.tables), U32)
        symbols = np.empty(self.count, SYMBOL_TYPES[self.width])
        form = 1 << (self._form & 7), self.width, self._form >> 3, self._shift
        checked(native.rans_decode(self._side, self.payload, *form, *contexts, scratch, symbols))
        return symbols

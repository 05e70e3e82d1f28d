"""The `rans` coder: static, interleaved rANS over tokens, with one table for each context."""

from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...tensors.dtypes import U8, U16, U32, Array, Buffer
from ..wire.fields import Cursor, varint
from ..wire.refusals import checked
from .rice import read_shift
from .stored import SPARE, SYMBOL_TYPES, Stored, Symbols, symbols_of

RANS, RANS_WITH_CONTEXTS = 2, 3
TOKENS = 256
MAX_TABLES = 32
MAX_RESOLUTION = 12


class Contexts(NamedTuple):
    """A symbol's table is its row's class plus its column's, less `floor`."""

    row_classes: Symbols
    column_classes: Symbols
    tables: int
    floor: int


NO_CONTEXTS = Contexts(NOTHING, NOTHING, 1, 0)


def _lanes(count: int, size: int, hasty: bool) -> int:
    """Lanes buy speed at three bytes each: 0.3% of the stream, or up to 1% in haste."""
    if size < 600:
        return 1
    wanted = min(max(size // 1000, min(count >> 10, size // 300) if hasty else 0, 1), 128)
    return 1 << (wanted.bit_length() - 1)


class RansPlan:
    """Tables fitted to some symbols. `size` is, to within a few bytes, what `write` will give."""

    def __init__(
        self,
        symbols: Array,
        width: int,
        decaying: bool,
        contexts: Contexts = NO_CONTEXTS,
        hasty: bool = False,
    ) -> None:
        self._symbols, self._width, self._contexts = symbols, width, contexts
        count, tables = symbols.size, contexts.tables
        tokens, counts = np.empty(count, U8), np.empty(4 * (tables * TOKENS + 16), U32)
        fitted = np.empty(tables * TOKENS, U16), np.empty(tables, U8)
        found = native.rans_plan(symbols, width, decaying, *contexts, tokens, *fitted, counts)
        self._frequencies, self._resolutions = fitted
        self._tokens = tokens if found >> 12 & 1 else symbols
        self._shift, self._mantissa = found >> 4 & 0xFF, found & 0xF
        self._bits = bits = found >> 16
        self._lanes = _lanes(count, bits >> 3, hasty)
        self._constant = bits < 64 and tables == 1 and np.count_nonzero(counts[:TOKENS]) == 1
        self.size = (bits >> 3) + 3 * self._lanes + 5 + (bits > 2048)

    def hurry(self) -> None:
        """Symbols that cost a fraction of a bit each would be left too few lanes to vectorize."""
        if 16 * self.size < self._symbols.size:
            self._lanes = _lanes(self._symbols.size, self.size * 3 // 2, hasty=True)

    @property
    def table_entries(self) -> int:
        """Tokens that occur, and four more for each table's fixed fields."""
        return int(np.count_nonzero(self._frequencies)) + 4 * self._resolutions.size

    def write(self, context_fields: list[Buffer] | None = None) -> list[Buffer]:
        fitted = self._frequencies, self._resolutions
        side = np.empty((self._bits >> 3) + 2 * SPARE, U8)
        length = native.rans_side(
            self._symbols, self._tokens, self._mantissa, self._shift, *fitted, side
        )
        # A lone token leaves the state as it is, so there is nothing to walk through.
        tokens = NOTHING if self._constant else self._tokens
        out = np.empty(tokens.size + 2 * self._lanes + 16, U16)
        coded = out[native.rans_encode(tokens, *self._contexts, *fitted, self._lanes, out) :]
        form = self._lanes.bit_length() - 1 | self._mantissa << 3
        fields = bytes((form, self._shift)) + varint(length) + varint(coded.size - 2 * self._lanes)
        start = bytes((RANS_WITH_CONTEXTS if context_fields else RANS, self._width))
        return [start, *(context_fields or ()), fields, side[:length], coded.view(U8)]


class Rans(Stored):
    __slots__ = ("_contexts", "_form", "_shift", "_side")
    coder = "rans"

    def __init__(
        self, cursor: Cursor, count: int, width: int, contexts: Contexts = NO_CONTEXTS
    ) -> None:
        self.count, self.width, self._contexts = count, width, contexts
        self._form = form = cursor.u8("rANS form")
        if form >> 6:
            raise cursor.unassigned("rans-form", "rANS form", form)
        self._shift = read_shift(cursor, width)
        side, words = cursor.varint("side length"), cursor.varint("word count")
        self._side = cursor.take(side, "tables and extra bits")
        self.payload = cursor.take((4 << (form & 7)) + 2 * words, "states and words")

    def symbols(self) -> Array:
        contexts, cells = self._contexts, NOTHING
        if contexts is not NO_CONTEXTS:
            rows, columns, tables, floor = contexts
            contexts = Contexts(symbols_of(rows), symbols_of(columns), tables, floor)
            cells = np.empty(tables << MAX_RESOLUTION, U32)
        symbols = np.empty(self.count, SYMBOL_TYPES[self.width])
        form = 1 << (self._form & 7), self.width, self._form >> 3, self._shift
        checked(native.rans_decode(self._side, self.payload, *form, *contexts, cells, symbols))
        return symbols

"""The `rans` coder: static, interleaved rANS over tokens, with one table for each context."""

from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...tensors.dtypes import U8, U16, U32, Array, Buffer
from ..wire.fields import Cursor, varint
from ..wire.refusals import checked
from .rice import read_shift
from .stored import SYMBOL_TYPES, Stored, Symbols, symbols_of

RANS, RANS_WITH_CONTEXTS = 2, 3
TOKENS = 256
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


def _lanes(count: int, size: int, prefer_speed: bool) -> int:
    """Lanes buy speed at three bytes each: 0.3% of the stream, or up to 1% with `prefer_speed`."""
    if size < 600:
        return 1
    wanted = min(max(size // 1000, min(count >> 10, size // 300) if prefer_speed else 0, 1), 128)
    return 1 << (wanted.bit_length() - 1)


class RansPlan:
    """Tables fitted to some symbols. `size` is, to within a few bytes, what `write` will give."""

    def __init__(
        self,
        symbols: Array,
        width: int,
        decaying: bool,
        contexts: Contexts = NO_CONTEXTS,
        prefer_speed: bool = False,
    ) -> None:
        self._symbols, self._width, count, tables = symbols, width, symbols.size, contexts.tables
        self._contexts = _ONE_TABLE if contexts is NO_CONTEXTS else _with_arrays(contexts)
        tokens, scratch = np.empty(count, U8), np.empty(native.rans_plan_scratch(tables), U32)
        self._fitted = np.empty(tables * TOKENS, U16), np.empty(tables, U8)
        self._model = model = native.rans_plan(
            symbols, width, decaying, *self._contexts, tokens, *self._fitted, scratch
        )
        self._tokens, bits = tokens if model.wrote_tokens else symbols, model.bits
        self._lanes = _lanes(count, bits >> 3, prefer_speed)
        self.size = (bits >> 3) + 3 * self._lanes + 5 + (bits > 2048)

    def add_lanes(self) -> None:
        """Symbols that cost a fraction of a bit each would be left too few lanes to vectorize."""
        if 16 * self.size < self._symbols.size:
            self._lanes = _lanes(self._symbols.size, self.size * 3 // 2, prefer_speed=True)

    @property
    def table_entries(self) -> int:
        """Tokens that occur, and four more for each table's fixed fields."""
        frequencies, resolutions = self._fitted
        return int(np.count_nonzero(frequencies)) + 4 * resolutions.size

    def write(self, context_fields: list[Buffer] | None = None) -> list[Buffer]:
        model, fitted, lanes = self._model, self._fitted, self._lanes
        mantissa, shift = model.mantissa, model.shift
        side = np.empty(native.rans_side_bound(model.bits), U8)
        length = native.rans_side(self._symbols, self._tokens, mantissa, shift, *fitted, side)
        # A lone token leaves the state as it is, so there is nothing to walk through.
        tokens = NOTHING if model.lone_token else self._tokens
        out = np.empty(native.rans_encode_bound(tokens.size, lanes), U16)
        coded = out[native.rans_encode(tokens, *self._contexts, *fitted, lanes, out) :]
        form = lanes.bit_length() - 1 | mantissa << 3
        fields = bytes((form, shift)) + varint(length) + varint(coded.size - 2 * lanes)
        start = bytes((RANS_WITH_CONTEXTS if context_fields else RANS, self._width))
        return [start, *(context_fields or ()), fields, side[:length], coded.view(U8)]


class Rans(Stored):
    """A stream of rANS-coded symbols in a message."""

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
        contexts, scratch = _ONE_TABLE, NOTHING
        if self._contexts is not NO_CONTEXTS:
            contexts = _with_arrays(self._contexts)
            scratch = np.empty(native.rans_decode_scratch(self._contexts.tables), U32)
        symbols = np.empty(self.count, SYMBOL_TYPES[self.width])
        form = 1 << (self._form & 7), self.width, self._form >> 3, self._shift
        checked(native.rans_decode(self._side, self.payload, *form, *contexts, scratch, symbols))
        return symbols

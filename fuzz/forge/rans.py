"""A plain rANS encoder (sections 9.3 and 9.4).

`encode` gives the fields as a `Coded`, so that `dataclasses.replace` can spoil any one of them
before `stream` or `context_stream` writes them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from . import ids
from .fields import bit_string, unsigned, varint

Bits = list[tuple[int, int]]  # Values and their widths.


@dataclass(frozen=True)
class Table:
    resolution: int
    first: int
    frequencies: Sequence[int]  # Of tokens `first` to `last`.

    def bits(self) -> Bits:
        parts = [(self.resolution, 4), (self.first, 8), (self.first + len(self.frequencies) - 1, 8)]
        previous = (1 << self.resolution) // 8
        for frequency in self.frequencies[:-1]:
            g = max(previous.bit_length() - 1, 0)
            z = ((frequency >> g) + 1).bit_length() - 1
            parts += [(1 << z, z + 1), (frequency - (((1 << z) - 1) << g), z + g)]
            previous = frequency
        return parts


@dataclass(frozen=True)
class Coded:
    form: int
    shift: int
    table_bits: Bits
    extra_bits: Bits
    states: Sequence[int]
    words: Sequence[int]

    def fields(self) -> bytes:
        side = bit_string(self.table_bits + self.extra_bits)
        head = bytes([self.form, self.shift]) + varint(len(side)) + varint(len(self.words))
        return head + side + unsigned(self.states, 4) + unsigned(self.words, 2)


def split(symbol: int, mantissa: int, shift: int) -> tuple[int, int]:
    """Give a symbol's token and its number of extra bits. A token above 255 cannot be written."""
    e = max(symbol.bit_length() - shift - 1 - mantissa, 0)
    return (symbol >> (shift + e)) + (e << mantissa), e + shift


def fit_table(weights: Mapping[int, int], resolution: int) -> Table:
    """Share 2^resolution among tokens by their positive weights, with at least 1 for each."""
    first, total = min(weights), sum(weights.values())
    spare = (1 << resolution) - len(weights)
    frequencies = [0] * (max(weights) - first + 1)
    for token, weight in weights.items():
        frequencies[token - first] = 1 + spare * weight // total
    heaviest = max(weights, key=weights.__getitem__)
    frequencies[heaviest - first] += (1 << resolution) - sum(frequencies)
    return Table(resolution, first, frequencies)


def encode(
    symbols: Sequence[int],
    *,
    lanes: int = 1,
    mantissa: int = 7,
    shift: int = 0,
    tables: Sequence[Table] | None = None,
    choices: Sequence[int] | None = None,
) -> Coded:
    """`choices` holds the number of each symbol's table. By default one table is fitted to all."""
    splits = {symbol: split(symbol, mantissa, shift) for symbol in set(symbols)}
    tokens = [splits[symbol][0] for symbol in symbols]
    widths = [splits[symbol][1] for symbol in symbols]
    tables = tables or [fit_table(Counter(tokens), 12)]
    states, words = _encode_tokens(tokens, tables, choices or [0] * len(tokens), lanes)
    return Coded(
        form=(lanes.bit_length() - 1) | mantissa << 3,
        shift=shift,
        table_bits=[part for table in tables for part in table.bits()],
        extra_bits=[(s & (1 << w) - 1, w) for s, w in zip(symbols, widths, strict=True) if w],
        states=states,
        words=words,
    )


def _encode_tokens(
    tokens: Sequence[int], tables: Sequence[Table], choices: Sequence[int], lanes: int
) -> tuple[list[int], list[int]]:
    p = max(table.resolution for table in tables)
    freqs = [[f << (p - table.resolution) for f in table.frequencies] for table in tables]
    cums = [[0, *accumulate(freq)] for freq in freqs]
    states = [1 << 16] * lanes
    words = []
    # rANS is a stack: the decoder undoes these steps from the last to the first.
    for i in reversed(range(len(tokens))):
        choice, x = choices[i], states[i % lanes]
        t = tokens[i] - tables[choice].first
        freq = freqs[choice][t]
        if x >= freq << (32 - p):
            words.append(x & 0xFFFF)
            x >>= 16
        states[i % lanes] = (x // freq << p) + x % freq + cums[choice][t]
    return states, words[::-1]


def table_choices(
    row_classes: Sequence[int], column_classes: Sequence[int], floor: int, tables: int
) -> list[int]:
    return [min(max(y + x - floor, 0), tables - 1) for y in row_classes for x in column_classes]


def stream(coded: Coded, width: int) -> bytes:
    return bytes([ids.RANS, width]) + coded.fields()


def context_stream(
    coded: Coded,
    width: int,
    *,
    columns: int,
    tables: int,
    floor: int,
    row_classes: bytes,
    column_classes: bytes,
) -> bytes:
    """The classes are passed as streams."""
    head = bytes([ids.CONTEXTS, width]) + varint(columns) + bytes([tables, floor])
    return head + row_classes + column_classes + coded.fields()

"""Section 9.3: the rANS coder."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from .fields import BitString, Body
from .refusals import require


@dataclass(frozen=True)
class _Table:
    resolution: int
    first: int
    frequencies: list[int]  # Of tokens `first` to `last`.


def read_rans(body: Body, width: int, table_count: int, choices: list[int]) -> list[int]:
    """Read one symbol for each of `choices`, which are the numbers of their tables."""
    form = body.u8()
    require(form < 64, "rans-form")
    lanes, mantissa = 2 ** (form & 7), form >> 3
    shift = body.u8()
    require(shift <= width, "shift")
    side_length, word_count = body.varint(), body.varint()
    side = BitString(body.take(side_length))
    states = body.unsigned(lanes, 4)
    require(min(states) >= 2**16, "rans-state")
    words = body.unsigned(word_count, 2)

    tables = [_read_table(side, mantissa, shift, width) for _ in range(table_count)]
    tokens = _decode_tokens(tables, choices, states, words)
    meanings = {token: _meaning(token, mantissa, shift) for token in set(tokens)}
    symbols = [(top << extra) + side.read(extra) for top, extra in (meanings[t] for t in tokens)]
    side.finish()
    return symbols


def _meaning(token: int, mantissa: int, shift: int) -> tuple[int, int]:
    """Give `top` and `extra`."""
    e = max((token >> mantissa) - 1, 0)
    return token - (e << mantissa), e + shift


def _read_table(side: BitString, mantissa: int, shift: int, width: int) -> _Table:
    resolution, first, last = side.read(4), side.read(8), side.read(8)
    top, extra = _meaning(last, mantissa, shift)
    require(resolution <= 12 and first <= last and top.bit_length() + extra <= width, "rans-table")
    frequencies = []
    previous = (1 << resolution) // 8
    for _ in range(first, last):
        g = max(previous.bit_length() - 1, 0)
        z = side.zeros(13)
        require(z <= 12, "rans-table")
        previous = (((1 << z) - 1) << g) + side.read(z + g)
        frequencies.append(previous)
    remainder = (1 << resolution) - sum(frequencies)
    require(remainder >= 1, "rans-table")
    return _Table(resolution, first, [*frequencies, remainder])


def _decode_tokens(
    tables: list[_Table], choices: list[int], states: list[int], words: list[int]
) -> list[int]:
    p = max(table.resolution for table in tables)
    freqs = [[f << (p - table.resolution) for f in table.frequencies] for table in tables]
    cums = [[0, *accumulate(freq)] for freq in freqs]
    tokens = []
    used = 0
    for i, choice in enumerate(choices):
        freq, cum, lane = freqs[choice], cums[choice], i % len(states)
        quotient, slot = divmod(states[lane], 1 << p)
        # Taking the last of equal entries passes over the tokens of frequency zero.
        t = bisect_right(cum, slot) - 1
        x = freq[t] * quotient + slot - cum[t]
        if x < 2**16:
            require(used < len(words), "rans-words")
            x = x * 2**16 + words[used]
            used += 1
        states[lane] = x
        tokens.append(tables[choice].first + t)
    require(used == len(words), "rans-words")
    require(all(x == 2**16 for x in states), "rans-state")
    return tokens

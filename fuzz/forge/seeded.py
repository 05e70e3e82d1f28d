"""Seeded positions (section 7.1), which the result checks of a patch depend on."""

from collections.abc import Iterator
from itertools import count

_MASK = 2**32 - 1


def words(seed: int) -> Iterator[int]:
    for i in count():
        c0, c1, c2, c3 = i & _MASK, i >> 32, 0, 0
        k0, k1 = seed & _MASK, seed >> 32
        for _ in range(10):
            a, b = 0xD2511F53 * c0, 0xCD9E8D57 * c2
            c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b & _MASK, a >> 32 ^ c3 ^ k1, a & _MASK
            k0, k1 = k0 + 0x9E3779B9 & _MASK, k1 + 0xBB67AE85 & _MASK
        yield from (c0, c1, c2, c3)


def offsets(seed: int, span: int, how_many: int) -> list[int]:
    """Give the positions, as offsets from the start of the range."""
    source, chosen = words(seed), set()
    for top in range(span - how_many, span):
        drawn = (next(source) + (next(source) << 32)) * (top + 1) >> 64
        chosen.add(top if drawn in chosen else drawn)
    return sorted(chosen)

"""The checks of a tensor's parts (section 5.4)."""

import struct

_MASK = 2**64 - 1
_BLOCK_WORDS = 1024


def _mix(n: int) -> int:
    z = (n + 1) * 0x9E3779B97F4A7C15 & _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    return z ^ z >> 31


_INNER = [_mix(j) >> 32 | 1 for j in range(_BLOCK_WORDS)]


def check(data: bytes) -> int:
    words = struct.unpack(f"<{(len(data) + 3) // 4}I", data + bytes(-len(data) % 4))
    total = 0
    for block, at in enumerate(range(0, len(words), _BLOCK_WORDS)):
        pairs = zip(words[at : at + _BLOCK_WORDS], _INNER, strict=False)
        total += sum(word * inner for word, inner in pairs) * (_mix(_BLOCK_WORDS + block) | 1)
    return (total & _MASK) >> 32


def part_elements(order: int) -> int:
    return 8 ** (order + 1)


def of_parts(elements: bytes, size: int, order: int) -> list[int]:
    """Give the check of each part of a tensor whose elements have `size` bytes."""
    step = size * part_elements(order)
    return [check(elements[at : at + step]) for at in range(0, len(elements), step)]

"""Section 5.4: parts and their checks."""

import struct

_MODULUS = 2**64


def part_checks(elements: bytes, part_bytes: int) -> tuple[int, ...]:
    """Give the check of each part of a tensor."""
    starts = range(0, len(elements), part_bytes)
    return tuple(check(elements[start : start + part_bytes]) for start in starts)


def check(part: bytes) -> int:
    words = struct.iter_unpack("<I", part + bytes(-len(part) % 4))
    total = sum(word * _inner(j) * _outer(j) for j, (word,) in enumerate(words))
    return total % _MODULUS // 2**32


def _mix(n: int) -> int:
    z = (n + 1) * 0x9E3779B97F4A7C15 % _MODULUS
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % _MODULUS
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % _MODULUS
    return z ^ (z >> 31)


def _inner(j: int) -> int:
    return (_mix(j % 1024) >> 32) | 1


def _outer(j: int) -> int:
    return _mix(1024 + j // 1024) | 1

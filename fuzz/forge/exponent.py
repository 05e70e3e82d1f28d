"""Positions by class, and their steps (sections 7.2 and 8.6). Streams are passed written."""

from collections.abc import Iterable, Sequence

from .fields import unsigned, varint


def key(element: int, size: int) -> int:
    bits = 8 * size
    return 2 * element % 2**bits >> bits - 8


def members(elements: Sequence[int], size: int, bounds: Sequence[int]) -> list[list[int]]:
    """Give each class's offsets into `elements`, which are those of the base in the range."""
    found: list[list[int]] = [[] for _ in range(len(bounds) + 1)]
    for offset, element in enumerate(elements):
        own = key(element, size)
        found[sum(bound <= own for bound in bounds)].append(offset)
    return found


def positions(
    bounds: Sequence[int], counts: Sequence[int], gaps: Iterable[bytes], classes: int | None = None
) -> bytes:
    """`counts` is of every class but the last."""
    classes = len(bounds) + 1 if classes is None else classes
    return bytes([classes, *bounds]) + b"".join([*map(varint, counts), *gaps])


def step_planes(values: Sequence[int], size: int) -> list[list[int]]:
    """Give the symbols of each stream of one class, from its values for the `offset` layer."""
    data = unsigned([(value - 1) % 2 ** (8 * size) for value in values], size)
    return [list(data[plane::size]) for plane in range(size)]

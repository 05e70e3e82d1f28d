"""Section 7.2: the `exponent` index encoding.

Reading gives gaps, and only a base turns them into positions. The two are kept apart because a
tied tensor has the gaps of the earlier one, but its own base.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from .fields import Body
from .refusals import require
from .streams import read_stream


@dataclass(frozen=True)
class Classes:
    range: range
    bounds: bytes
    gaps: list[list[int]]  # Of each class.

    @property
    def counts(self) -> list[int]:
        return [len(gaps) for gaps in self.gaps]

    def positions(self, base: bytes, size: int) -> list[int]:
        """Give the positions, by class. `base` has elements of `size` bytes."""
        members_by_class: list[list[int]] = [[] for _ in self.gaps]
        for p in self.range:
            key = _key(base[p * size : (p + 1) * size])
            members_by_class[sum(bound <= key for bound in self.bounds)].append(p)
        positions = []
        for members, gaps in zip(members_by_class, self.gaps, strict=True):
            for number in accumulate(gaps, lambda before, gap: before + 1 + gap):
                require(number < len(members), "positions")
                positions.append(members[number])
        return positions


def read_classes(body: Body, start: int, span: int, count: int) -> Classes:
    classes = body.u8()
    require(1 <= classes <= 16, "classes")
    bounds = body.take(classes - 1)
    require(all(a < b for a, b in pairwise([0, *bounds])), "classes")
    counts = [body.varint() for _ in range(classes - 1)]
    require(sum(counts) <= count, "classes")
    counts.append(count - sum(counts))
    gaps = [read_stream(body, n, 24) if n else [] for n in counts]
    return Classes(range(start, start + span), bounds, gaps)


def _key(element: bytes) -> int:
    b, n = int.from_bytes(element, "little"), 8 * len(element)
    return (2 * b % (1 << n)) >> (n - 8)

"""The `exponent` encoding: gaps within classes of the base's elements. Only with the base do they
give positions, which `patch.changes_of` finds."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Self

from ..._kernels import native
from ..coders.runs import Run, parse_run
from ..coders.stored import Stored
from ..wire.fields import Cursor, Fields, load_bytes
from ..wire.limits import MAX_SPAN
from ..wire.refusals import refuse
from .positions import Positions

GAP_BITS = 24


class Exponent(Positions):
    """`counts` has an item for each class."""

    __slots__ = ("bounds", "counts", "gaps")
    id, name, max_span = 6, "exponent", MAX_SPAN
    bounds: bytes
    counts: list[int]
    gaps: Run

    @classmethod
    def parse(cls, cursor: Cursor, span: int, count: int) -> Fields:
        """The number of classes and their counts come first."""
        if not 1 <= (classes := cursor.u8("classes")) <= native.MOST_CLASSES:
            raise refuse("classes", f"a segment has {classes} classes, not 1 to 16")
        bounds = cursor.skip(classes - 1, "class bounds"), cursor.at
        if any(low >= high for low, high in pairwise([0, *cursor.body[bounds[0] : bounds[1]]])):
            raise refuse("classes", "the bounds of a segment's classes do not ascend from above 0")
        counts = [cursor.varint("class count") for _ in range(classes - 1)]
        if (rest := count - sum(counts)) < 0:
            raise refuse("classes", f"a segment's classes have more than its {count} positions")
        counts.append(rest)
        return classes, *counts, *bounds, *parse_run(cursor, counts, GAP_BITS)

    @staticmethod
    def counts_in(fields: Fields) -> Fields:
        return fields[1 : 1 + fields[0]]

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, start: int, span: int, count: int
    ) -> Self:
        self = cls(start, span, count)
        self.counts = list(islice(fields, next(fields)))
        self.bounds = bytes(load_bytes(fields, body))
        self.gaps = Run(fields, body)
        return self

    def streams(self) -> list[Stored]:
        return self.gaps.streams()

"""`jointsq`: sparsification and quantization as one knapsack over bit widths."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...tensors.dtypes import Array, widen
from ...tensors.statistics import largest, unit_of
from ..context import Context
from ..entries import Entries
from ..plan import Rounding
from ..selectors.topk import largest_of
from ..stage import Quantizer
from .dither import dither_rounding

# The upgrades from 0 to 2, 2 to 4 and 4 to 8 bits: each one's cost, its gain for each bit as a
# share of x^2, and the levels of the width that it reaches.
_COSTS = (2, 2, 4)
_GAINS = (15 / 32, 15 / 512, 255 / 262144)
_LEVELS = (2, 8, 128)


@dataclass(frozen=True, kw_only=True)
class JointSQ(Quantizer):
    """Gives each value 0, 2, 4 or 8 bits out of 32·`ratio` a value, and dithers each width."""

    name = "jointsq"
    ratio: float

    def __post_init__(self) -> None:
        self._fraction("ratio")

    def layers(self, entries: Entries, context: Context) -> list[tuple[Entries, Rounding]]:
        values = widen(entries.values)
        counts = _upgrades(values, int(32 * self.ratio * values.size))
        classes: list[Entries] = []
        for count in filter(None, counts):
            places, kept = largest_of(entries.values, count, context.threads)
            if classes:
                others = np.ones(entries.values.size, bool)
                others[places] = False
                classes[-1] = entries.subset(np.flatnonzero(others))
            entries = entries.subset(places, kept)
            classes.append(entries)
        pairs = zip(classes, _LEVELS, strict=False)
        return [(own, dither_rounding(own.values, levels, np.inf)) for own, levels in pairs]


def _upgrades(values: Array, budget: int) -> list[int]:
    """How many values get each upgrade, taking the best gains first until one does not fit.

    Every upgrade ranks the values alike, so the three lists are merged by searching, not sorting.
    """
    unit = unit_of(largest(values))
    magnitudes = np.abs(values)
    magnitudes.sort()
    # The values that could be paid for, largest first; zeros gain nothing.
    ranked = magnitudes[magnitudes.searchsorted(0, "right") :][::-1][: budget // 2 + 1]

    places = range(ranked.size)

    def loss(upgrade: int, place: int) -> float:
        return -_GAINS[upgrade] * (float(ranked[place]) / unit) ** 2

    def spent_through(upgrade: int, place: int) -> int:
        """The cost of every upgrade up to this one. At equal gain the cheaper width comes first."""
        level, cost = loss(upgrade, place), _COSTS[upgrade] * (place + 1)
        for other in {0, 1, 2} - {upgrade}:
            search = bisect_right if other < upgrade else bisect_left
            cost += _COSTS[other] * search(places, level, key=partial(loss, other))
        return cost

    return [bisect_right(places, budget, key=partial(spent_through, n)) for n in range(3)]

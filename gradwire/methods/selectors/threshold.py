"""`threshold`: the entries of at least some magnitude."""

import math
from dataclasses import dataclass

import numpy as np

from ...tensors.dtypes import UNSIGNED
from ...tensors.statistics import require_finite
from ..context import Context
from ..entries import Entries
from ..stage import Selector
from .topk import collect


@dataclass(frozen=True, kw_only=True)
class Threshold(Selector):
    """Entries whose magnitude is at least `value`, once that is rounded to the working type."""

    name = "threshold"
    value: float

    def __post_init__(self) -> None:
        self._number("value", lambda value: 0 <= value <= math.inf, "a number of at least 0")

    def choose(self, entries: Entries, context: Context) -> Entries:
        working = context.dtype.working
        with np.errstate(over="ignore"):
            least = np.array(abs(self.value)).astype(working).view(UNSIGNED[working.itemsize])
        places, values = collect(entries.values, max(int(least), 1))
        require_finite(values)
        return entries.subset(places, values)

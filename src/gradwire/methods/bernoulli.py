"""`bernoulli`: the lazy compressor."""

from dataclasses import dataclass

import numpy as np

from ..dtypes import I64
from .job import Context, Entries
from .stage import Selector
from .statistics import require_finite


@dataclass(frozen=True, kw_only=True)
class Bernoulli(Selector):
    """One coin for the whole tensor: with probability `p` it is sent, divided by p."""

    name = "bernoulli"
    p: float

    def __post_init__(self) -> None:
        self._fraction("p")

    def omega(self, d: int) -> float:
        return 1 / self.p - 1

    def choose(self, entries: Entries, context: Context) -> Entries:
        require_finite(entries.values)
        if context.key("coin") >= self.p * 2.0**64:
            return entries.subset(np.empty(0, I64))
        # With feedback the gain is scaled by 1 / (1 + omega), which cancels it.
        return entries if context.feedback else entries.times(1 / self.p)

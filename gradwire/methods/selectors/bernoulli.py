"""`bernoulli`: the lazy compressor."""

from dataclasses import dataclass

import numpy as np

from ...tensors.dtypes import I64
from ...tensors.statistics import require_finite
from ..context import Context
from ..entries import Entries
from ..stage import Selector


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
        sent = context.key("coin") < self.p * 2.0**64
        # With feedback the gain is scaled by 1 / (1 + omega), which cancels it.
        gain = 1 if context.feedback else 1 / self.p
        if sent and gain != 1:
            return entries.times(gain)
        require_finite(entries.values)
        return entries if sent else entries.subset(np.empty(0, I64))

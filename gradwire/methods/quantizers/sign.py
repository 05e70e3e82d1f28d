"""`sign`: one bit a value, and one magnitude for the tensor."""

import math
from dataclasses import dataclass

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.statistics import moments
from ..context import Context
from ..plan import SEGMENT_VALUES, Rounding
from ..stage import Quantizer
from ..tables import Buckets


@dataclass(frozen=True, kw_only=True)
class Sign(Quantizer):
    """The sign times the mean magnitude (`norm=1`) or the root mean square (`norm=2`)."""

    name = "sign"
    # At a bit a value, only a long stream can pay for enough rANS lanes.
    segment_values = 4 * SEGMENT_VALUES
    norm: int = 1

    def __post_init__(self) -> None:
        self._integer("norm", 1, 2)
        self._choice("norm", 1, 2)

    @property
    def overshoots(self) -> bool:
        return self.norm == 2

    def prepare(self, values: Array, context: Context) -> Rounding:
        working, found = context.dtype.working, moments(values)
        mean = (
            found.magnitudes / values.size
            if self.norm == 1
            else math.sqrt(found.squares / values.size)
        )
        magnitude = min(mean * found.unit, float(np.finfo(working).max))
        if not found.zeros:
            return Buckets(np.array([-magnitude, magnitude], working), np.zeros(1, working))
        edges = np.array([0, np.finfo(working).smallest_subnormal], working)
        return Buckets(np.array([-magnitude, 0, magnitude], working), edges)

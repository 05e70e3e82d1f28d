"""`lowrank`: the strongest directions alone, as PowerSGD sends them, but in a few bits an entry."""

import math
from dataclasses import dataclass

from ..dtypes import widen
from ..errors import InputError
from ..layers.transforms import as_matrix
from .budget.coded import layer_of
from .budget.effort import EFFORTS
from .budget.factors import factor_segments, most_directions
from .budget.tensor import analyse, magnitude, matrix_shape
from .job import Plan
from .prepared import Prepared
from .stage import Layered
from .statistics import require_finite

# Rounding the factors adds this share to the error of the directions left out.
_ROUNDING_SHARE = 0.005
# Extra directions in the iteration, which make those that are kept converge sooner.
_OVERSAMPLING = 8


@dataclass(frozen=True, kw_only=True)
class LowRank(Layered):
    """The nearest matrix of this `rank`, with quantized factors. Vectors, sparse tensors, and
    matrices no larger than their factors travel exactly. `effort` is 0 to 3."""

    name = "lowrank"
    rank: int
    effort: int = 1

    def __post_init__(self) -> None:
        self._integer("rank", 1, 256)
        self._integer("effort", 0, len(EFFORTS) - 1)
        self._choice("effort", *range(len(EFFORTS)))

    def plan(self, tensors: list[Prepared], framing: int) -> list[Plan]:
        return [self._plan(prepared) for prepared in tensors]

    def _plan(self, prepared: Prepared) -> Plan:
        context, shape = prepared.context, matrix_shape(prepared, 2)
        factor_entries = self.rank * sum(as_matrix(context.shape))
        if prepared.entries.positions is not None or factor_entries >= context.size:
            require_finite(prepared.entries.values)
            return prepared.exact()
        if not shape or self.rank > most_directions(*shape):
            raise InputError(
                f"{self} cannot serve rows this long: rank times columns is at most 2^22"
            )
        values = widen(prepared.entries.values)
        top, unit, energy = magnitude(values, exact=True)
        if not top:
            return prepared.plan([], sparse=True)
        width = min(self.rank + _OVERSAMPLING, *shape)
        subspace = analyse(
            prepared, values.reshape(shape), unit, energy, width, 2 + 2 * self.effort
        )
        strengths = subspace.strengths[: self.rank]
        if not strengths.size:
            return prepared.exact()
        missed = max(energy - float(strengths @ strengths), energy * 1e-6)
        step = math.sqrt(12 * _ROUNDING_SHARE * missed / (self.rank * sum(shape)))
        segments = factor_segments(subspace, strengths.size, step, unit, context)
        # Only values near the ends of the working type's range leave no scale for the factors.
        return prepared.plan([layer_of(segments)], sparse=False) if segments else prepared.exact()

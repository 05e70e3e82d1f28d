"""`lowrank`: the strongest directions alone, as PowerSGD sends them, but in a few bits an entry."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..format.transforms import as_matrix
from ..tensors.dtypes import F32, F64, Array, widen
from ..tensors.statistics import require_finite
from .budget.effort import EFFORTS
from .budget.factors import factor_segments, most_directions
from .budget.state import WarmStart
from .budget.tensor import analyse, magnitude, matrix_shape
from .plan import Plan
from .prepared import Prepared
from .stage import Layered

# Rounding the factors adds this share to the error of the directions left out.
_ROUNDING_SHARE = 0.005
# But it takes at most this share of what the directions hold. Where they hold little of the matrix,
# as in noise, a step set by the rest would round every factor to zero.
_MOST_LOST = 0.1
# Extra directions in the iteration, which make those that are kept converge sooner.
_OVERSAMPLING = 8
# An iteration that runs out of directions should have seen this share of the matrix.
_SEEN = 0.999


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
        matrix, passes = values.reshape(shape), 2 + 2 * self.effort
        warm, threads = WarmStart.of(prepared.state), context.threads
        subspace = analyse(matrix, unit, energy, width, passes, warm.basis, threads)
        found = subspace.strengths
        if found.size < width and float(found @ found) < _SEEN * energy:
            # The iteration starts from fixed signs, and some rows cancel under those.
            basis = _strongest_lines(matrix, unit, width)
            subspace = analyse(matrix, unit, energy, width, passes, basis, threads)
        strengths = subspace.strengths[: self.rank]
        held = float(strengths @ strengths)
        missed = min(max(energy - held, energy * 1e-6), held * _MOST_LOST / _ROUNDING_SHARE)
        step = math.sqrt(12 * _ROUNDING_SHARE * missed / (self.rank * sum(shape)))
        factors = factor_segments(subspace, strengths.size, step, unit, context) if held else []
        segments = [segment for _, segment in factors]
        # Only values near the ends of the working type's range leave no scale for the factors.
        plan = prepared.plan([segments], sparse=False) if segments else prepared.exact()
        return Plan(plan.header, plan.segments, WarmStart(subspace.basis, warm.forecast))


def _strongest_lines(matrix: Array, unit: float, count: int) -> Array:
    """A basis of the shorter side that picks out the rows, or columns, with the largest norms."""
    wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    squares = np.square(np.divide(wide, unit, dtype=F64)).sum(1)
    basis = np.zeros((count, len(wide)), F32)
    basis[np.arange(count), np.argsort(-squares, kind="stable")[:count]] = 1
    return basis

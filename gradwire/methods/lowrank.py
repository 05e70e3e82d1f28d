"""`lowrank`: the strongest directions alone, as PowerSGD sends them, but in a few bits an entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._kernels import native
from ..errors import InputError
from ..format.wire.limits import MAX_ENTRIES
from ..tensors.dtypes import F32, Array
from ..tensors.statistics import require_finite
from ..threads import run_in_order
from .budget.analysis import Surveyed
from .budget.effort import EFFORTS, most_directions
from .budget.factors import Factors
from .budget.parts import Part, in_batches, layouts_of, parts_of
from .budget.state import WarmStart, stacked
from .budget.views import View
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
    """The nearest matrix of this `rank`, or stack of such matrices, with quantized factors.
    Vectors, sparse tensors, and matrices no larger than their factors travel exactly.
    `effort` is 0 to 3."""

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
        context, (layout, *_) = prepared.context, layouts_of(prepared.context.shape)
        _, rows, columns = layout
        if prepared.entries.positions is not None or self.rank * (rows + columns) >= rows * columns:
            require_finite(prepared.entries.values)
            return prepared.exact()
        if columns > MAX_ENTRIES or self.rank > most_directions(rows, columns):
            raise InputError(
                f"{self} cannot serve rows this long: rank times columns is at most 2^22"
            )
        tasks = [partial(self._factored, batch) for batch in in_batches(parts_of(prepared, layout))]
        found = [one for batch in run_in_order(tasks, context.threads) for one in batch]
        if any(segments is None for segments, _ in found):
            return prepared.exact()
        layer = [one for segments, _ in found for one in segments or ()]
        plan = prepared.plan([layer] if layer else [], sparse=not layer)
        plan.state = WarmStart(stacked([basis for _, basis in found]))
        return plan

    def _factored(self, parts: Sequence[Part]) -> list[tuple[list[bytes] | None, Array | None]]:
        """Each part's segments and basis. Only values near the ends of the working type's range
        leave no scale for the factors, and then there are no segments."""
        matrices = Surveyed([View(part) for part in parts])
        rows, columns = parts[0].rows, parts[0].columns
        width, passes = min(self.rank + _OVERSAMPLING, rows, columns), 2 + 2 * self.effort
        energies = matrices.survey[:, native.ENERGY]
        matrices.find_directions([width] * len(parts), passes)
        squares = np.square(matrices.strengths.reshape(-1, width), dtype=float)
        if ((squares[:, -1] == 0) & (squares.sum(1) < _SEEN * energies)).any():
            # The iteration starts from fixed signs, and some rows cancel under those.
            start = _strongest_lines(matrices, width)
            matrices.find_directions([width] * len(parts), passes, start)
            squares = np.square(matrices.strengths.reshape(-1, width), dtype=float)
        held, ranks = squares[:, : self.rank].sum(1), (squares[:, : self.rank] > 0).sum(1)
        missed = np.maximum(energies - held, energies * 1e-6)
        missed = np.minimum(missed, held * _MOST_LOST / _ROUNDING_SHARE)
        steps = np.sqrt(12 * _ROUNDING_SHARE * missed / (self.rank * (rows + columns)))
        each = matrices.views, energies, Factors(matrices, ranks, steps).segments()
        return [
            (segments if not energy or (segments and view.can_be_factored) else None, view.basis())
            for view, energy, segments in zip(*each, strict=True)
        ]


def _strongest_lines(matrices: Surveyed, count: int) -> Array:
    """Bases of the shorter side that pick out the rows, or columns, with the largest norms."""
    rows, columns = matrices.shapes[:2]
    energies = matrices.energies.reshape(-1, rows + columns)
    energies = energies[:, :rows] if rows <= columns else energies[:, rows:]
    bases = np.zeros((len(energies), count, energies.shape[1]), F32)
    np.put_along_axis(bases, np.argsort(-energies, kind="stable")[:, :count, None], 1, 2)
    return bases.ravel()

"""`Batch`: coding the views of some `Matrices`, as often as rate control asks."""

from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import F32, I64, Array, narrow, widen
from .coded import Coded
from .factors import Factors
from .grids import Grids, Scales
from .matrices import Matrices
from .terms import offset_segments
from .views import View


class Orders(NamedTuple):
    """A row of each for each view. A view is coded if it is `chosen`, and has a grid if its
    `settings` have a step."""

    chosen: Array
    ranks: Array
    factor_steps: Array
    settings: Array

    def only(self, views: slice) -> "Orders":
        return Orders(*(field[views] for field in self))


class Attempt(NamedTuple):
    """One coding of a batch. `coded` has each chosen view's place and result."""

    factors: Factors | None
    grids: Grids | None
    coded: list[tuple[int, Coded]]


class Batch:
    """`open` takes factors off the values, and `code` puts what they leave on grids.

    With `overwrite` the parts' own values may hold what is left, which saves an `Encoder` a pass
    over memory. `close` then puts them back, to within rounding.
    """

    def __init__(self, matrices: Matrices, overwrite: bool) -> None:
        self.matrices, self._overwrite = matrices, overwrite
        self._factors: Factors | None = None
        self._residual: Array | None = None
        self._scales: Scales | None = None

    def open(self, orders: Orders) -> None:
        ranks = orders.ranks
        self._factors = (
            Factors(self.matrices, ranks, orders.factor_steps) if any(ranks.tolist()) else None
        )
        self._factor_segments = self._factors.segments() if self._factors else [[]] * len(ranks)
        # A view with no grid is measured too, since that gives its error.
        self._scales = Scales(self.matrices, self._less(self._factors), orders.chosen * 1.0)

    def _less(self, factors: Factors | None) -> Array:
        self._residual = values = self.matrices.values()
        if factors:
            self._residual = (
                values if self._overwrite or not self._is_parts(values) else np.empty_like(values)
            )
            factors.add(-1, values, self._residual)
        self._factors = factors
        return self._residual

    def _is_parts(self, values: Array | None) -> bool:
        return values is self.matrices.views[0].part.values

    def close(self) -> None:
        """Lets go of whatever is as large as the values."""
        if self._factors and self._residual is not None:
            if self._is_parts(self._residual):
                self._factors.add(1, self._residual, self._residual)
            self.matrices.release()
        self._factors = self._residual = self._scales = None

    def rest(self, keep: bool) -> None:
        """Until it is coded again or finished, it keeps only what takes no memory, or all."""
        if not keep and not self._is_parts(self._residual):
            self.close()
            self.matrices.release()

    @property
    def is_open(self) -> bool:
        return self._scales is not None

    def probe(self, orders: Orders) -> tuple[int, Coded] | None:
        """A forecast of `code` for a large matrix, good to about a hundredth."""
        assert self._scales
        settings, views = orders.settings, self.matrices.views
        if len(views) > 1 or not settings[0, native.STEP] or not views[0].is_range:
            return None
        if not (found := self._scales.probe(settings[0])):
            return None
        coded = self._coded(views[0], self._factor_segments[0], [bytes(16)], found[1])
        return 0, Coded(coded.layers, coded.size + round(found[0]), coded.error)

    def code(self, orders: Orders) -> Attempt:
        assert self._scales
        views, grids = self.matrices.views, Grids(self._scales, orders.settings)
        each = (
            orders.chosen.tolist(),
            views,
            self._factor_segments,
            grids.segments(),
            grids.errors.tolist(),
        )
        coded = [
            (place, self._coded(view, factors, grid, error))
            for place, (chosen, view, factors, grid, error) in enumerate(zip(*each, strict=True))
            if chosen
        ]
        return Attempt(self._factors, grids, coded)

    @staticmethod
    def _coded(view: View, factors: list[bytes], grid: list[bytes], error: float) -> Coded:
        layers = offset_segments(view) if view.offset else (), factors, grid
        return Coded.of(view.part, layers, error * view.relative)

    def subtract(self, attempt: Attempt, feedback: bool) -> list[float | None]:
        """The sum of squares that is left of each coded view; with `feedback`, the part's values
        become what is left. None where the kernels do not compute what a decoder would."""
        views, factors, grids = self.matrices.views, attempt.factors, attempt.grids
        assert grids
        if views[0].dtype.is_narrow:
            self.close()
            left, energies = self._less_narrowed(factors, grids)
        else:
            if factors is not self._factors or self._residual is None:
                self.close()
                self._less(factors)
            assert self._residual is not None
            left = self._residual
            left = left.copy() if self._is_parts(left) and not feedback else left
            energies = grids.add(-1, left).tolist()
        self._factors = self._residual = self._scales = None
        self.matrices.release()
        ends = self.matrices.ends
        found: list[float | None] = []
        for place, _ in attempt.coded:
            view = views[place]
            direct = view.unit == 1 and not (view.offset and view.dtype.is_narrow)
            direct = direct and view.dtype.working == F32
            found.append(energies[place] if direct else None)
            if direct and feedback and left is not view.part.values:
                view.put(left[ends[place] - view.size : ends[place]])
        return found

    def _less_narrowed(self, factors: Factors | None, grids: Grids) -> tuple[Array, list[float]]:
        values = self.matrices.values()
        sums = np.zeros(values.size, F32)
        if factors:
            factors.add(1, sums, sums)
        grids.add(1, sums)
        left = widen(narrow(sums, self.matrices.views[0].dtype))
        np.subtract(values, left, left)
        energies = np.empty(len(self.matrices.views))
        native.energy_of_each(left, np.array(self.matrices.ends, I64), energies)
        return left, energies.tolist()

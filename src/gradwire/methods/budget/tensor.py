"""One tensor under a budget: forecast first, then opened at a step, then coded at nearby ones.

Everything here is measured in the tensor's own `unit`, a power of two near its largest magnitude.
"""

import math
from functools import partial

import numpy as np

from ...dtypes import F32, Array, widen
from ...layers.segment import Segment
from ...layers.transforms import as_matrix
from ...pool import run_in_order
from ...values import LowRankBlock
from ...wire.limits import MAX_ENTRIES
from ..job import Entries
from ..prepared import Prepared
from ..statistics import largest, moments, unit_of
from .coded import Coded, layer_of
from .effort import Effort
from .factors import factor_segments, most_directions
from .forecast import Forecast, Spectrum
from .residual import Band, bands_of, written
from .subspace import Subspace, find_subspace

# A narrower matrix has no rank to spare, and too few values in a line to give it a scale.
_MATRIX_FROM = 8


def matrix_shape(prepared: Prepared, narrowest: int = _MATRIX_FROM) -> tuple[int, int] | None:
    rows, columns = as_matrix(prepared.context.shape)
    fits = prepared.entries.positions is None and columns <= MAX_ENTRIES
    return (rows, columns) if fits and min(rows, columns) >= narrowest else None


def analyse(prepared: Prepared, matrix: Array, unit: float, rank: int, passes: int) -> Subspace:
    """With strengths in `unit`. Inside an `Encoder` it starts from, and leaves, a warm basis."""
    warm, scaled = prepared.context.warm, matrix.dtype != F32 or not 2.0**-24 < unit < 2.0**24
    if scaled:
        matrix = np.multiply(matrix, 1 / unit, out=np.empty(matrix.shape, F32), dtype=np.float64)
    basis = warm.get("basis")
    found = find_subspace(matrix, rank, passes, basis if isinstance(basis, np.ndarray) else None)
    if prepared.context.watched:
        warm["basis"] = found.basis
    return found if scaled else found._replace(strengths=found.strengths / unit)


class Tensor:
    """`forecast` is corrected as the tensor is coded; `first_forecast` stays as the model gave it."""

    first_forecast: Forecast

    def __init__(self, prepared: Prepared, effort: Effort) -> None:
        self.prepared, self._effort = prepared, effort
        values = widen(prepared.entries.values)
        found = moments(values)
        top = largest(values)
        self.unit = unit_of(max(top, float(np.finfo(values.dtype).tiny)))
        self.energy = found.squares * (found.unit / self.unit) ** 2
        self.empty = Coded(prepared, prepared.plan([], sparse=True), self.energy)
        self.silent = top == 0
        self._shape = matrix_shape(prepared)
        self._subspace: Subspace | None = None
        self._spectrum: Spectrum | None = None
        self._factors: list[Segment] = []
        self._bands: list[Band] = []
        if self.silent:
            return
        if self._shape:
            rank = min(effort.rank, most_directions(*self._shape), max(min(self._shape) // 4, 8))
            matrix = values.reshape(self._shape)
            self._subspace = analyse(prepared, matrix, self.unit, rank, effort.passes)
            self._spectrum = Spectrum(matrix, self._subspace, self.unit, self.energy)
            self.forecast = self._spectrum.forecast()
        else:
            self._bands = self._cut(values)
            self.forecast = Forecast.of_bands(self._bands, 0)
            self.close()

    @property
    def layered(self) -> bool:
        """Whether `open` chooses anything that a later change of step would leave behind."""
        return self._subspace is not None

    def _cut(self, values: Array) -> list[Band]:
        entries = Entries(values, self.prepared.entries.positions)
        return bands_of(entries, self._shape[1] if self._shape else None, self.unit)

    def open(self, notch: float, scratch: "Scratch", share: int) -> Forecast:
        """Fixes the low-rank layer for this step, and forecasts from the residual that it leaves."""
        context = self.prepared.context
        self._factors = []
        if self._subspace and self._spectrum:
            rank, step = self._spectrum.choose(notch)
            if rank:
                segments = factor_segments(self._subspace, rank, step, self.unit, context)
                self._factors = written(segments, context)
        if self._shape or not self._bands:
            values = widen(self.prepared.entries.values)
            if self._factors:
                whole, values = values, scratch.like(values)
                for segment in self._factors:
                    assert isinstance(segment.block, LowRankBlock)
                    part = slice(segment.start, segment.start + segment.span)
                    segment.block.subtract_from(whole[part], 0, values[part])
            self._bands = self._cut(values)
        for band in self._bands:
            band.choose(notch, self._effort.trellis)
        fixed = sum(len(part) for segment in self._factors for part in segment.written or ())
        forecast = Forecast.of_bands(self._bands, fixed)
        probes = [band.probe(notch, share) for band in self._bands if band.matrix.size >= 64]
        if probes and all(probes):
            size, error = map(sum, zip(*filter(None, probes), strict=True))
            forecast.correct(notch, fixed + size, error)
        return forecast

    def code(self, notch: float) -> Coded:
        context, layers = self.prepared.context, [self._factors] if self._factors else []
        tasks = [partial(band.code, notch, len(layers), context) for band in self._bands]
        results = list(run_in_order(tasks, context.threads))
        if residual := [segment for segments, _ in results for segment in segments]:
            layers.append(residual)
        sparse = all(segment.positions for layer in layers for segment in layer)
        plan = self.prepared.plan([layer_of(layer) for layer in layers], sparse)
        return Coded(self.prepared, plan, math.fsum(error for _, error in results))

    def close(self) -> None:
        """Lets go of whatever is as large as the tensor."""
        self._factors = []
        if self.prepared.entries.values.size > 1 << 14:
            self._bands = []


class Scratch:
    """One residual's memory, used by each tensor in turn."""

    def __init__(self, size: int) -> None:
        self._memory = np.empty(size, np.uint8)

    def like(self, values: Array) -> Array:
        return self._memory[: values.nbytes].view(values.dtype)

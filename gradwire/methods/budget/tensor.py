"""One tensor under a budget: forecast first, then opened at a step, then coded at nearby ones.

Everything here is measured in the tensor's own `unit`, a power of two near its largest magnitude.
"""

import math
from functools import partial

import numpy as np

from ..._kernels import native
from ...format.transforms import as_matrix
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, Array, widen
from ...tensors.statistics import largest, moments, unit_of
from ...threads import run_in_order
from ..entries import Entries
from ..prepared import Prepared
from .coded import Coded
from .effort import Effort
from .factors import Factors, factor_segments, most_directions, subtract_factors
from .forecast import NOTCHES, Forecast, Spectrum
from .model import SLOPE, size_of
from .residual import Band, bands_of
from .state import PastForecast, WarmStart
from .subspace import Subspace, find_subspace

# A narrower matrix has no rank to spare, and too few values in a line to give it a scale.
_MATRIX_FROM = 8
# Messages after which a remembered forecast is made afresh, so that its shape cannot go stale.
_FORECAST_LIFE = 16


def matrix_shape(prepared: Prepared, narrowest: int = _MATRIX_FROM) -> tuple[int, int] | None:
    rows, columns = as_matrix(prepared.context.shape)
    fits = prepared.entries.positions is None and columns <= MAX_ENTRIES
    return (rows, columns) if fits and min(rows, columns) >= narrowest else None


def magnitude(values: Array, exact: bool) -> tuple[float, float, float]:
    """The largest magnitude, a unit near it, and the sum of squares in that unit."""
    if values.dtype == F32 and not exact:
        top, squares = native.rough_energy(values)
        if 2.0**-40 < top < 2.0**40:
            return top, unit_of(top), squares / unit_of(top) ** 2
    top, sums = largest(values), moments(values)
    unit = unit_of(max(top, float(np.finfo(values.dtype).tiny)))
    return top, unit, sums.squares * (sums.unit / unit) ** 2 if top else 0.0


def analyse(
    matrix: Array,
    unit: float,
    energy: float,
    rank: int,
    passes: int,
    basis: Array | None,
    threads: int,
) -> Subspace:
    """`energy` and strengths are in `unit`. `basis` is a warm start."""
    scaled = matrix.dtype != F32 or not 2.0**-24 < unit < 2.0**24
    if scaled:
        matrix = np.multiply(matrix, 1 / unit, out=np.empty(matrix.shape, F32), dtype=np.float64)
    energy = energy if scaled else energy * unit**2
    found = find_subspace(matrix, energy, rank, passes, basis, threads)
    return found if scaled else found._replace(strengths=found.strengths / unit)


class Tensor:
    def __init__(self, prepared: Prepared, effort: Effort, exact: bool) -> None:
        """`exact` asks for `energy` to float64's precision, which a cap on error needs."""
        self.prepared, self._effort = prepared, effort
        self.state = WarmStart.of(prepared.state)
        values = widen(prepared.entries.values)
        top, self.unit, self.energy = magnitude(values, exact)
        self.empty = Coded(prepared, prepared.plan([], sparse=True), self.energy)
        self.silent, self.recalled = top == 0, False
        self._shape = matrix_shape(prepared)
        self._subspace: Subspace | None = None
        self._spectrum: Spectrum | None = None
        self._factors: Factors = []
        self._bands: list[Band] = []
        if self.silent:
            return
        if self._shape:
            rank = min(
                effort.rank, most_directions(*self._shape), max(min(self._shape) // effort.share, 8)
            )
            matrix = values.reshape(self._shape)
            self._subspace = analyse(
                matrix,
                self.unit,
                self.energy,
                rank,
                effort.passes,
                self.state.basis,
                prepared.context.threads,
            )
            self.state = WarmStart(self._subspace.basis, self.state.forecast)
            self._spectrum = Spectrum(self._subspace, self.energy)
            self.recalled = (remembered := self._recall()) is not None
            self.forecast = remembered or self._spectrum.forecast(matrix, self.unit)
        else:
            self._bands = self._cut(values)
            self.forecast = Forecast.of_bands(self._bands, 0)
            self.close()

    def _recall(self) -> Forecast | None:
        """The last message's forecast, which its coding corrected, moved to this one's energy."""
        basis, past = self.state
        if not past or past.age >= _FORECAST_LIFE or not self._spectrum:
            self.state = WarmStart(basis)
            return None
        self.state = WarmStart(basis, past._replace(age=past.age + 1))
        self._spectrum.flatness, ratio = past.flatness, self.energy / past.energy
        sizes, errors = (np.interp(NOTCHES - math.log2(ratio), NOTCHES, one) for one in past.curves)
        return Forecast(sizes, errors * ratio)

    def learn(self, notch: float, coded: Coded) -> None:
        """Corrects the rough forecast, for another sweep and for an Encoder's next message."""
        forecast, context = self.forecast, self.prepared.context
        forecast.correct(notch, self.payload(coded), coded.error)
        if context.needs_reconstruction and self._spectrum:
            curves = np.clip([forecast.sizes, forecast.errors], 0, 1e30).astype(F32)
            age = self.state.forecast.age if self.state.forecast else 0.0
            past = PastForecast(curves, age, self.energy, self._spectrum.flatness)
            self.state = WarmStart(self.state.basis, past)

    def payload(self, coded: Coded) -> float:
        """The bytes that a forecast is about: those of one copy, beyond an empty tensor's."""
        return (coded.size - self.empty.size) / self.prepared.copies

    @property
    def layered(self) -> bool:
        """Whether `open` chooses anything that a later change of step would leave behind."""
        return self._subspace is not None

    def _cut(self, values: Array) -> list[Band]:
        entries = Entries(values, self.prepared.entries.positions)
        return bands_of(
            entries,
            self._shape[1] if self._shape else None,
            self.unit,
            self.prepared.context.threads,
        )

    def open(self, notch: float, scratch: "Scratch") -> None:
        """Fixes the low-rank layer for this step, and the contexts of the residual it leaves."""
        rank, step = self._spectrum.choose(notch) if self._spectrum else (0, 0.0)
        self._open_at(rank, step, notch, scratch)
        # The spectrum overrates directions that contexts would have served, so try fewer.
        least = self._cost(notch) if rank and self._effort.tries_ranks else None
        while rank and least is not None:
            self._open_at(rank * 2 // 3, step, notch, scratch)
            if (cost := self._cost(notch)) > least:
                self._open_at(rank, step, notch, scratch)
                break
            rank, least = rank * 2 // 3, cost

    def _cost(self, notch: float) -> float:
        """Error and size together, at the rate at which this step trades one for the other."""
        coded = self.code(notch)
        return coded.error + SLOPE * size_of(notch) ** 2 * 8 * coded.size / self.prepared.copies

    def _open_at(self, rank: int, step: float, notch: float, scratch: "Scratch") -> None:
        context, self._factors = self.prepared.context, []
        if rank and self._subspace:
            self._factors = factor_segments(self._subspace, rank, step, self.unit, context)
        if self._shape or not self._bands:
            values = widen(self.prepared.entries.values)
            if self._factors:
                whole, values = values, scratch.like(values)
                subtract_factors(self._factors, whole, values, context.threads)
            self._bands = self._cut(values)
        for band in self._bands:
            band.choose(notch, self._effort.trellis)

    def probed(self, notch: float, share: int) -> Forecast:
        """A forecast from the open residual, of which about one row in `share` is coded."""
        fixed = sum(segment.size for _, segment in self._factors)
        forecast = Forecast.of_bands(self._bands, fixed)
        tasks = [
            partial(band.probe, notch, share) for band in self._bands if band.matrix.size >= 64
        ]
        probes = list(run_in_order(tasks, self.prepared.context.threads))
        if probes and all(probes):
            size, error = map(sum, zip(*filter(None, probes), strict=True))
            forecast.correct(notch, fixed + size, error)
        return forecast

    def code(self, notch: float) -> Coded:
        context = self.prepared.context
        layers = [[segment for _, segment in self._factors]] if self._factors else []
        tasks = [partial(band.code, notch, len(layers), context) for band in self._bands]
        results = list(run_in_order(tasks, context.threads))
        if residual := [segment for segments, _ in results for segment in segments]:
            layers.append(residual)
        sparse = all(one.segment.positions for layer in layers for one in layer)
        plan = self.prepared.plan(layers, sparse)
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

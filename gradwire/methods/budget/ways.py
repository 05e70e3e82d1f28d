"""`Ways`: the curves of all the parts under one budget, and what a point on one tells the coder."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import I64, Array
from ...threads import run_all
from . import constants
from .allocate import Parts
from .analysis import analyse
from .batch import Orders
from .coded import UNSENT, Coded
from .curves import Curves, log_odds, log_sizes
from .effort import Effort
from .exactly import TINY, VERY_FEW, exact_ways
from .parts import Part, in_batches
from .state import ERROR_BIAS, HISTORY_FIELDS, SIZE_BIAS, WAITED
from .views import View

# A measurement moves the other curves of its kind by at most this much, in logarithms.
_SHARED_BIAS = 1.0
# The exact ways are tried for a part that gets this share of the bytes that its signs and fractions
# take, or whose error is this small: with few distinct values, or with any.
_NEARLY_EXACT, _FEW_VALUES_ERROR, _FINEST_ERROR = 0.6, 1e-3, 1e-10


class Ways:
    """The first curves are forecasts. The rest are `known` results; the first sends nothing."""

    def __init__(self, parts: list[Part], effort: Effort, threads: int) -> None:
        for number, part in enumerate(parts):
            part.number = number
        # The largest first, so that threads end together.
        ordered = sorted(in_batches(parts), key=lambda batch: -batch[0].size)
        tasks = [partial(analyse, batch, effort) for batch in ordered]
        batches = [one for own in run_all(tasks, threads) for one in own]
        columns = zip(*[one[:4] for one in batches], strict=True)
        self._fields, self._sizes, self._odds, self._terms = map(np.concatenate, columns)
        self.all, self.views = parts, [view for one in batches for view in one.views]
        self._view_owners = np.array([view.part.number for view in self.views])
        firsts = np.cumsum([0] + [len(one.views) for one in batches[:-1]])
        self._views = self._fields[:, native.MATRIX].astype(np.intp)
        self._views += firsts.repeat([len(one.fields) for one in batches])
        # A view's curves with factors rest on the same guesses, and that without on others.
        self._kinds = 2 * self._views + (self._fields[:, native.RANK] > 0)
        self.measured = np.zeros(len(self._views), bool)
        self._measured_sizes = np.zeros(len(self._views))
        self.forecasts = self.unsent = len(self._views)
        self.survey = np.array([part.survey for part in parts])
        self.log_energies = np.array([part.log_energy for part in parts])
        self.live = self.log_energies > -np.inf
        self.history = _histories(self.all)
        self.is_warm = all([part.warm.history is not None for part in self.all])
        self._copies = np.array([part.prepared.copies for part in self.all], float)
        self.known: list[Coded] = [UNSENT]
        self._known_owners: list[int] = []
        self.tried = ~self.live
        self.counts = np.array([part.size for part in self.all])
        distinct = self.survey[:, native.DISTINCT]
        # A short vector has few distinct values for no better reason than that.
        distinct[4 * distinct > self.counts] = native.MOST_DISTINCT + 1
        self._try_exact(np.flatnonzero((self.counts <= TINY) | (distinct <= VERY_FEW)).tolist())
        self._tabulate()
        owners = self._owners[: self.forecasts]
        self.curves.size_biases[: self.forecasts] = self.history[owners, SIZE_BIAS]
        self.curves.error_biases[: self.forecasts] = self.history[owners, ERROR_BIAS]

    def _try_exact(self, places: list[int]) -> None:
        for place in places:
            if not self.tried[place]:
                self.tried[place] = True
                found = exact_ways(self.all[place], self.survey[place, native.DISTINCT])
                self.known += found
                self._known_owners += [place] * len(found)

    def _tabulate(self) -> None:
        known, count = self.known, len(self.all)
        sizes = log_sizes(np.array([one.size for one in known], float))
        odds = log_odds(np.array([one.error for one in known], float))
        origins = 2 * np.log2(self._fields[:, native.STEP_UNIT]) - native.UNIT_POINT
        origins += self._terms[self._views, native.LOG_UNIT]
        self.curves = Curves(
            _with_points(self._sizes, sizes),
            _with_points(self._odds, odds),
            np.append(origins, np.zeros(len(known))),
        )
        # These sizes are true to the byte, which float32 could not hold.
        self.curves.size_biases[self.forecasts :] = sizes - sizes.astype(np.float32) - 1e-12
        self._owners = np.append(self._view_owners[self._views], [count, *self._known_owners])
        order = self._owners.argsort(kind="stable")[:-1]
        owners = self._owners[order]
        columns = np.arange(len(order)) - owners.searchsorted(owners)
        ways = np.full((count, columns.max(initial=-1) + 2), self.unsent)
        ways[owners, columns + 1] = order
        self.parts = Parts(ways, self.log_energies, self._copies, self.history[:, WAITED])

    @cached_property
    def least_exact_sizes(self) -> Array:
        """A low guess for each part: its signs and fractions, or half the bits of a few values."""
        survey = self.survey
        bits = survey[:, native.FRACTION_BITS] + 1
        distinct = np.maximum(survey[:, native.DISTINCT], 1)
        few = distinct <= native.MOST_DISTINCT
        bits = np.where(few, np.minimum(bits, np.log2(distinct) / 2), bits)
        return np.asarray(survey[:, native.NONZEROS] * bits / 8)

    def add_exact(self, places: Array, ways: Array, points: Array) -> bool:
        """Tries the exact ways of the parts that these choices bring near them. Gives if any."""
        sizes, odds = self.curves.at(ways, points)
        few = self.survey[places, native.DISTINCT] <= native.MOST_DISTINCT
        near = np.exp2(sizes) >= _NEARLY_EXACT * self.least_exact_sizes[places]
        near |= odds < np.where(few, np.log2(_FEW_VALUES_ERROR), np.log2(_FINEST_ERROR))
        if not (places := places[near & ~self.tried[places]]).size:
            return False
        old, count = self.curves, self.forecasts
        self._try_exact(places.tolist())
        self._tabulate()
        self.curves.biases[:, :count] = old.biases[:, :count]
        return True

    def correct(
        self, ways: Array, points: Array, results: Sequence[Coded]
    ) -> tuple[Array, Array, Array]:
        """Moves these forecasts through what was measured, and unmeasured others of their kinds
        with them. Gives by how much in size and in error, and the errors' log odds."""
        curves, count = self.curves, self.forecasts
        found = log_sizes(np.array([one.size or 1 for one in results], float))
        if (again := self.measured[ways]).any():
            curves.tilt(ways[again], points[again], self._measured_sizes[ways[again]], found[again])
        sizes, odds = curves.at(ways, points)
        self.measured[ways], self._measured_sizes[ways], sizes = True, found, found - sizes
        found = log_odds(np.array([one.error for one in results], float))
        odds = found - odds
        misses, shared = np.array([sizes, odds.clip(-20, 20)]), np.zeros((2, 2 * len(self._terms)))
        shared[:, self._kinds[ways]] = misses.clip(-_SHARED_BIAS, _SHARED_BIAS)
        moves = shared.take(self._kinds, 1) * ~self.measured
        moves[:, ways] = misses
        curves.biases[:, :count] += moves
        return sizes, odds, found

    def expect(self, places: Array, size_bias: float, error_bias: float) -> None:
        """Forecasts tend to err alike, so those of these parts follow what others have shown."""
        chosen = np.zeros(len(self.all))
        chosen[places] = 1
        chosen = chosen[self._owners[: self.forecasts]]
        self.curves.size_biases[: self.forecasts] += size_bias * chosen
        self.curves.error_biases[: self.forecasts] += error_bias * chosen

    def views_of(self, ways: Array) -> list[View]:
        return [self.views[number] for number in self._views[ways].tolist()]

    def orders(self, ways: Array, points: Array, chosen_at: Array) -> Orders:
        """To code these points of forecasts. Contexts suit the points `chosen_at`."""
        fields, terms = self._fields[ways].T, self._terms[self._views[ways]].T
        octaves = (np.array([points, chosen_at]) - native.UNIT_POINT) / 2
        steps, chosen_steps = fields[native.STEP_UNIT] * np.exp2(octaves)
        settings = np.empty((native.SETTINGS, len(ways)))
        settings[native.STEP] = steps * fields[native.WITH_GRID]
        settings[native.CHOSEN_STEP] = chosen_steps
        settings[native.SPREAD] = terms[native.ENTRY_SPREAD]
        settings[native.MUST_SEND] = fields[native.RANK] == 0
        settings[native.MAY_USE_TRELLIS] = chosen_steps > terms[native.TRELLIS_STEP]
        least = fields[native.LEAST_FACTOR_STEP]
        factor_steps = np.maximum(steps * constants.FITTED.factor_step, least)
        return Orders(fields[native.RANK].astype(I64), factor_steps, settings.T.copy())


def _with_points(curves: Array, points: Array) -> Array:
    return np.concatenate([curves, points[:, None].repeat(native.POINTS, 1)], dtype=curves.dtype)


def _histories(parts: list[Part]) -> Array:
    rows, nothing = [], np.zeros(HISTORY_FIELDS)
    for part in parts:
        history = part.warm.history
        if history is not None and len(history) == part.count:
            rows.append(history[part.place])
        else:
            rows.append(nothing)
    found = np.concatenate(rows).reshape(len(parts), HISTORY_FIELDS).astype(float)
    # A saved state may hold anything.
    found[:, :WAITED] = found[:, :WAITED].clip(-1, 1)
    return found

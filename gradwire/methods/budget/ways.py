"""`Ways`: the curves of all the parts under one budget, and what a point on one tells the coder."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import I64, Array
from ...threads import run_in_order
from . import constants
from .allocate import Parts
from .batch import Orders
from .coded import UNSENT, Coded
from .curves import Curves, log_odds, log_sizes
from .effort import Effort
from .exactly import TINY, VERY_FEW, exact_ways
from .group import Group
from .parts import Part, in_batches
from .state import ERROR_BIAS, HISTORY_FIELDS, SIZE_BIAS, WAITED

# Up to this many values in all, copies of them are kept from one stage to the next.
_KEEP_UP_TO = 1 << 22
# A measurement moves the other curves of its kind by at most this much, in logarithms.
_SHARED_BIAS = 1.0
# The exact ways are tried for a part that gets this share of the bytes that its signs and fractions
# take, or whose error is this small: with few distinct values, or with any.
_NEARLY_EXACT, _FEW_VALUES_ERROR, _FINEST_ERROR = 0.6, 1e-3, 1e-10


class Ways:
    """Parts are numbered group by group. The first curves are forecasts. The rest are `known`
    results, of which the first sends nothing."""

    def __init__(self, parts: list[Part], effort: Effort, overwrite: bool, threads: int) -> None:
        ordered = sorted(in_batches(parts), key=lambda batch: -batch[0].size)
        keep = sum([part.size for part in parts]) <= _KEEP_UP_TO
        tasks = [
            partial(Group, batch, effort, overwrite, keep or len(batch) > 1) for batch in ordered
        ]
        self.groups = groups = list(run_in_order(tasks, threads))
        self.all = [part for group in groups for part in group.parts]
        self.firsts = list(accumulate([len(group.parts) for group in groups], initial=0))
        batches = [
            (one, first)
            for group, first in zip(groups, self.firsts, strict=False)
            for one in group.measured
        ]
        self._fields, self._sizes, self._odds, self._terms = map(
            np.concatenate, zip(*[one[:4] for one, _ in batches], strict=True)
        )
        self._view_owners = np.array([first + n for one, first in batches for n in one.owners])
        firsts = list(accumulate([len(one.owners) for one, _ in batches[:-1]], initial=0))
        self._views = self._fields[:, native.MATRIX].astype(np.intp)
        self._views += np.array(firsts).repeat( [len(one.fields) for one, _ in batches])
        counts = [sum([len(one.owners) for one in group.measured]) for group in groups]
        self._first_views = list(accumulate(counts, initial=0))
        for group in groups:
            group.measured.clear()
        # A view's curves with factors rest on the same guesses, and that without on others.
        self._kinds = 2 * self._views + (self._fields[:, native.RANK] > 0)
        self.measured = np.zeros(len(self._views), bool)
        self._measured_sizes = np.zeros(len(self._views))
        self.forecasts = self.unsent = len(self._views)
        self.survey = np.concatenate([group.survey for group in groups])
        self.log_energies = np.array([one for group in groups for one in group.log_energies])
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
        self._owners = np.concatenate(
            [self._view_owners[self._views], [count, *self._known_owners]]
        )
        order = self._owners.argsort(kind="stable")[:-1]
        owners = self._owners[order]
        columns = np.arange(len(order)) - owners.searchsorted(owners)
        ways = np.full((count, columns.max(initial=-1) + 2), self.unsent)
        ways[owners, columns + 1] = order
        self.parts = Parts(ways, self.log_energies, self._copies, self.history[:, WAITED])

    def least_exact_sizes(self) -> Array:
        """A low guess for each part: its signs and fractions, or half of what tells few values
        apart."""
        survey = self.survey
        bits, distinct = (
            survey[:, native.FRACTION_BITS] + 1,
            np.maximum(survey[:, native.DISTINCT], 1),
        )
        bits = np.where(
            distinct <= native.MOST_DISTINCT, np.minimum(bits, np.log2(distinct) / 2), bits
        )
        return np.asarray(survey[:, native.NONZEROS] * bits / 8)

    def add_exact(self, places: Array, ways: Array, points: Array) -> bool:
        """Tries the exact ways of the parts that these choices bring near them. Gives if any."""
        sizes, odds = self.curves.at(ways, points)
        few = self.survey[places, native.DISTINCT] <= native.MOST_DISTINCT
        near = np.exp2(sizes) >= _NEARLY_EXACT * self.least_exact_sizes()[places]
        near |= odds < np.where(few, np.log2(_FEW_VALUES_ERROR), np.log2(_FINEST_ERROR))
        if not (places := places[near & ~self.tried[places]]).size:
            return False
        old, count = self.curves, self.forecasts
        self._try_exact(places.tolist())
        self._tabulate()
        self.curves.size_biases[:count] = old.size_biases[:count]
        self.curves.error_biases[:count] = old.error_biases[:count]
        return True

    def correct(self, ways: Array, points: Array, results: Sequence[Coded]) -> tuple[Array, Array]:
        """Moves these forecasts through what was measured, and unmeasured others of their kinds
        with them. Gives by how much."""
        curves, count = self.curves, self.forecasts
        sizes, odds = curves.at(ways, points)
        found = log_sizes(np.array([one.size or 1 for one in results], float))
        if (again := self.measured[ways]).any():
            before = self._measured_sizes[ways[again]]
            curves.tilt(ways[again], sizes[again], sizes[again] - before, found[again] - before)
        self.measured[ways], self._measured_sizes[ways], sizes = True, found, found - sizes
        odds = log_odds(np.array([one.error for one in results], float)) - odds
        for biases, misses in (
            (curves.size_biases, sizes),
            (curves.error_biases, odds.clip(-20, 20)),
        ):
            shared = np.zeros(2 * len(self._terms))
            shared[self._kinds[ways]] = misses.clip(-_SHARED_BIAS, _SHARED_BIAS)
            biases[:count] += shared[self._kinds] * ~self.measured
            biases[ways] += misses
        return sizes, odds

    def expect(self, places: Array, size_bias: float, error_bias: float) -> None:
        """Forecasts tend to err alike, so those of these parts follow what others have shown."""
        chosen = np.zeros(len(self.all))
        chosen[places] = 1
        chosen = chosen[self._owners[: self.forecasts]]
        self.curves.size_biases[: self.forecasts] += size_bias * chosen
        self.curves.error_biases[: self.forecasts] += error_bias * chosen

    def orders(
        self, groups: list[int], ways: Array, points: Array, chosen_at: Array
    ) -> list[Orders]:
        """For each of these groups, to code these points of forecasts. Contexts suit the points
        `chosen_at`."""
        terms, count = self._terms, len(self._terms)
        views, fields = self._views[ways], self._fields[ways]
        units, ranks = fields[:, native.STEP_UNIT], fields[:, native.RANK]
        steps = units * np.exp2((points - native.UNIT_POINT) / 2)
        orders = Orders(
            np.zeros(count, bool),
            np.zeros(count, I64),
            np.ones(count),
            np.zeros((count, native.SETTINGS)),
        )
        orders.chosen[views], orders.ranks[views] = True, ranks
        least = fields[:, native.LEAST_FACTOR_STEP]
        orders.factor_steps[views] = np.maximum(steps * constants.FITTED.factor_step, least)
        settings = orders.settings.T
        settings[native.STEP, views] = steps * fields[:, native.WITH_GRID]
        settings[native.CHOSEN_STEP, views] = units * np.exp2((chosen_at - native.UNIT_POINT) / 2)
        settings[native.SPREAD], settings[native.MUST_SEND, views] = (
            terms[:, native.ENTRY_SPREAD],
            ranks == 0,
        )
        settings[native.MAY_USE_TRELLIS, views] = (
            settings[native.CHOSEN_STEP, views] > terms[views, native.TRELLIS_STEP]
        )
        edges = self._first_views
        return [orders.only(slice(edges[n], edges[n + 1])) for n in groups]


def _with_points(curves: Array, points: Array) -> Array:
    return np.concatenate([curves, points[:, None].repeat(native.POINTS, 1)], dtype=curves.dtype)


def _histories(parts: list[Part]) -> Array:
    rows, nothing = [], np.zeros(HISTORY_FIELDS)
    for part in parts:
        history = part.warm.history
        rows.append(
            history[part.place] if history is not None and len(history) == part.count else nothing
        )
    found = np.concatenate(rows).reshape(len(parts), HISTORY_FIELDS).astype(float)
    # A saved state may hold anything.
    found[:, :WAITED] = found[:, :WAITED].clip(-1, 1)
    return found

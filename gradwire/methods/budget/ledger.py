"""`Ledger`: what is chosen for each part, and what coding it that way has given."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from ...tensors.dtypes import Array
from ...threads import run_all
from .allocate import Choice, Goal, allocate
from .batch import Batch, Orders
from .coded import UNSENT, Coded, true_error
from .parts import in_batches
from .views import View
from .ways import Ways

# Points this near each other can do with the same contexts.
NEAR_POINTS = 0.5
# A forecast that was too hopeful by this much, in logarithms, may have picked the wrong way.
_SURPRISE = 0.1
# Beyond these logarithms of its energy, rounding to the working type may spoil a part's scales.
_PLAIN_RANGE = {4: (-150, 230), 8: (-1950, 2020)}


class Ledger:
    """Each array has an item for each of `ways.all`, and `places` are indexes into them.

    Contexts are chosen for the points `chosen_at`. `planned` is what the choice was to spend, and
    `spent` and `lost` what the result does.
    """

    def __init__(self, ways: Ways, goal: Goal, overwrite: bool, threads: int) -> None:
        self.ways, self.goal, self._overwrite, self._threads = ways, goal, overwrite, threads
        count = len(ways.all)
        self.chosen, self.results = np.full(count, ways.unsent), [UNSENT] * count
        self.points, self.chosen_at, self.planned, self.spent, self.lost = np.zeros((5, count))
        self.surprised = np.zeros(count, bool)
        # The last measurements: their places, and by how much they corrected size and error.
        self.misses = np.zeros(0, np.intp), np.zeros(0), np.zeros(0)
        self._measured_ways = np.full(count, -1)
        self._setting: float | None = None
        self._opened: dict[int, Batch] = {}

    def allocate(self, places: Array, allowance: float, ways: Array | None = None) -> Choice:
        """Among one or more parts. `ways` replaces those that they may take."""
        parts = self.ways.parts.only(places)
        parts = parts if ways is None else parts._replace(ways=ways)
        choice = allocate(self.ways.curves, parts, self.goal, max(allowance, 0), self._setting)
        self._setting = choice.setting
        self.choose(places, choice)
        return choice

    def choose(self, places: Array, choice: Choice) -> None:
        """A measurement speaks only for the contexts that it was made with, so those stay while the
        point is near."""
        near = np.abs(choice.points - self.chosen_at[places]) < NEAR_POINTS
        stay = near & (self._measured_ways[places] == choice.ways)
        self.chosen_at[places] = np.where(stay, self.chosen_at[places], choice.points)
        self.chosen[places], self.points[places], self.planned[places] = choice[1:4]

    def forecast(self, places: Array) -> Array:
        """Those whose chosen way is a forecast, and so must be coded."""
        found: Array = places[self.chosen[places] < self.ways.forecasts]
        return found

    def _orders(self, places: Array) -> Orders:
        return self.ways.orders(self.chosen[places], self.points[places], self.chosen_at[places])

    def probe(self, places: Array) -> Array:
        """Opens each alone for its way, which it must then keep. Gives those that were measured."""
        orders, views = self._orders(places), self.ways.views_of(self.chosen[places])
        tasks = [
            partial(self._probe, view, orders.only(slice(n, n + 1))) for n, view in enumerate(views)
        ]
        found = run_all(tasks, self._threads)
        places = places[[one is not None for one in found]]
        self._record(places, [one for one in found if one])
        return places

    def _probe(self, view: View, orders: Orders) -> Coded | None:
        batch = self._opened.pop(view.part.number, None) or Batch([view], orders, self._overwrite)
        coded = batch.probe(orders)
        # Factors that take most of the bytes must follow the step.
        if not coded or 2 * sum(map(len, coded.layers[1])) < coded.size:
            self._opened[view.part.number] = batch
        return coded

    def code(self, places: Array) -> None:
        ways, results = self.ways, self.results
        views = ways.views_of(self.chosen[self.forecast(places)])
        # The largest first, so that threads end together.
        batches = sorted(in_batches(views), key=lambda batch: -batch[0].size)
        coded = np.array([view.part.number for batch in batches for view in batch], np.intp)
        found: list[Coded] = []
        if batches:
            orders, ends = self._orders(coded), np.cumsum([0, *map(len, batches)]).tolist()
            tasks = [
                partial(self._code, batch, orders.only(slice(*pair)))
                for batch, pair in zip(batches, pairwise(ends), strict=True)
            ]
            found = [one for batch in run_all(tasks, self._threads) for one in batch]
            self._correct(coded, found)
        for place, way in zip(places.tolist(), self.chosen[places].tolist(), strict=True):
            results[place] = ways.known[way - ways.forecasts] if way >= ways.forecasts else UNSENT
        for place, one in zip(coded.tolist(), found, strict=True):
            results[place] = one if one.error < 1 else UNSENT
        self._count(places, [results[place] for place in places.tolist()])

    def _code(self, views: Sequence[View], orders: Orders) -> list[Coded]:
        opened = self._opened.pop(views[0].part.number, None)
        batch = opened or Batch(views, orders, self._overwrite)
        results, (low, high) = batch.code(orders), _PLAIN_RANGE[views[0].dtype.working.itemsize]
        for view, coded in zip(views, results, strict=True):
            measure = self.goal.by_error or not low < view.part.log_energy < high
            if measure and coded is not UNSENT:
                coded.error = true_error(view.part, coded)
        return results

    def _record(self, places: Array, results: list[Coded]) -> None:
        if results:
            self._correct(places, results)
            self._count(places, results)

    def _correct(self, places: Array, results: list[Coded]) -> None:
        sizes, errors, odds = self.ways.correct(self.chosen[places], self.points[places], results)
        # The smaller an error, the faster it falls with size.
        self.surprised[places] |= sizes * (-0.7 * odds).clip(1, 30) + errors > _SURPRISE
        self.misses, self._measured_ways[places] = (places, sizes, errors), self.chosen[places]

    def _count(self, places: Array, results: list[Coded]) -> None:
        sizes = np.array([one.size for one in results], float)
        errors = np.array([one.error for one in results], float)
        amounts = self.goal.amounts(self.ways.parts.only(places), sizes, errors)
        self.spent[places], self.lost[places] = amounts

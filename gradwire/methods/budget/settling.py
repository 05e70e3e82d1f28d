"""Settling a total that the waves have missed, or that a wrong forecast has made dearer than it
need be: some parts are coded again, and the best outcome within the allowance stands."""

import math
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from .coded import UNSENT, Coded
from .ledger import NEAR_POINTS, Ledger

# A miss is made up by parts that spend this many times as much.
_LEVERAGE = 6
# A part takes as long as this many more values would.
_FIXED_VALUES = 4096
# A share of the allowance that steps alone can make up.
_SMALL_MISS = 0.1
# Tries in which parts may change their ways, and further ones in which only their steps move.
_FREE_TRIES, _HELD_TRIES = 6, 16
# Another try must promise to lose no more than this share as much: if the total is wrong, if it is
# right; if trying also takes as long as so many values do; and if an `Encoder` can also send what
# is lost next time.
_PROMISES, _SLOW_FROM = (0.99, 0.96, 0.88, 0.8), 1 << 17


class _Outcome(NamedTuple):
    lost: float
    ways: Array
    results: list[Coded]


def settle(ledger: Ledger, allowance: float, enough: float) -> bool:
    """Gives whether the results are within the allowance, as those for a size always are."""
    if not ledger.ways.live.any():
        return True
    settling = _Settling(ledger, allowance, enough)
    settling.run()
    if not ledger.goal.by_error and math.fsum(ledger.spent.tolist()) > allowance:
        _drop_until(ledger, allowance)
        settling.is_good()
    if settling.best:
        _, ledger.chosen, ledger.results = settling.best
    return bool(settling.best)


class _Settling:
    def __init__(self, ledger: Ledger, allowance: float, enough: float) -> None:
        self._ledger, self._allowance, self._enough = ledger, allowance, enough
        self._aim = allowance - (allowance - enough) / 3
        self._live = np.flatnonzero(ledger.ways.live)
        self._waited = ledger.ways.parts.waited[self._live]
        self.best: _Outcome | None = None

    def is_good(self) -> bool:
        """Whether the results spend enough and no more. It keeps them if they are the best yet."""
        ledger = self._ledger
        spent = math.fsum(ledger.spent.tolist())
        if spent <= self._allowance and (not self.best or self._lost() < self.best.lost):
            self.best = _Outcome(self._lost(), ledger.chosen.copy(), ledger.results[:])
        return self._enough <= spent <= self._allowance

    def _lost(self) -> float:
        ledger = self._ledger
        return ledger.goal.loss(ledger.spent[self._live], ledger.lost[self._live], self._waited)

    def run(self) -> None:
        ledger, ways, good = self._ledger, self._ledger.ways, self.is_good()
        slow = int(ways.counts.sum()) > _SLOW_FROM
        # Whether the corrected curves may know of a better allocation than the waves came to.
        doubtful = True
        for attempt in range(_FREE_TRIES):
            if good and not doubtful:
                return
            spare, last = self._aim - float(ledger.spent.sum()), attempt + 1 == _FREE_TRIES
            before = ledger.chosen.copy(), ledger.points.copy(), ledger.chosen_at.copy()
            places, allowed = self._live, ways.parts.ways[self._live]
            if last:
                measured = np.append(ways.measured, np.ones(len(ways.known), bool))
                allowed[~measured[allowed]] = ways.unsent
            elif slow and not good and attempt < 3 and abs(spare) < _SMALL_MISS * self._aim:
                # Another way's forecast could miss by as much again.
                places = self._able_to_make_up(abs(spare) * 2**attempt)
                allowed = ledger.chosen[places, None]
            if not places.size:
                continue
            choice = ledger.allocate(places, spare + float(ledger.spent[places].sum()), allowed)
            if whole := places is self._live:
                promised = ledger.goal.loss(choice.spent, choice.lost, self._waited)
                needed = _PROMISES[good * (1 + slow * (1 + ways.is_warm))]
                if self.best and promised > needed * self.best.lost:
                    return
                ledger.surprised[:] = False
            if stuck := whole and attempt > 1 and np.array_equal(before[0], ledger.chosen):
                _, ledger.points, ledger.chosen_at = before
            else:
                ledger.code(places)
                good = self.is_good()
            doubtful = not whole or bool(ledger.surprised.any())
            if not good and (stuck or last):
                good = self._move_steps(ledger.forecast(places))
                if not good:
                    return

    def _able_to_make_up(self, miss: float) -> Array:
        """The parts that spend most for the time that they take."""
        ledger = self._ledger
        places = ledger.forecast(self._live)
        times = ledger.ways.counts[places] + _FIXED_VALUES
        places = places[np.argsort(-ledger.spent[places] / times)]
        return np.sort(places[: ledger.spent[places].cumsum().searchsorted(_LEVERAGE * miss) + 1])

    def _move_steps(self, places: Array) -> bool:
        """Trusts no forecast: moves all their steps alike, by secant or else by halving."""
        ledger, aim = self._ledger, self._aim
        start, last = ledger.points[places], ledger.ways.curves.last
        cheaper = -1 if ledger.goal.by_error else 1
        # Each is a move, and the total there.
        ends: dict[bool, tuple[float, float]] = {}
        move = 0.0
        for attempt in range(_HELD_TRIES if places.size else 0):
            total = float(ledger.spent.sum())
            ends[total > aim] = move, total
            if len(ends) == 1:
                move += cheaper * (1 if total > aim else -1) * 0.1 * 3**attempt
                if abs(move) > 3 * last:
                    break
            else:
                (over, more), (under, less) = ends[True], ends[False]
                if abs(over - under) < 1e-4:
                    break
                share = (more - aim) / (more - less) if attempt % 4 else 0.5
                move = over + (under - over) * min(max(share, 0.1), 0.9)
            ledger.points[places] = (start + move).clip(0, last)
            # Once the aim lies between two moves, contexts stay, or a jump could hide it.
            if len(ends) == 1 and abs(move) > NEAR_POINTS:
                ledger.chosen_at[places] = ledger.points[places]
            ledger.code(places)
            if self.is_good():
                return True
        return False


def _drop_until(ledger: Ledger, allowance: float) -> None:
    """The last resort: sends nothing of the parts that gain least for their bytes."""
    parts, spent = ledger.ways.parts, ledger.spent
    whole = ledger.goal.amounts(parts, spent, np.ones(len(spent)))[1]
    over = math.fsum(spent) - allowance
    for place in np.lexsort(((whole - ledger.lost) / (spent + 1e-9), parts.waited)).tolist():
        if over > 0:
            ledger.results[place], over = UNSENT, over - spent[place]
            spent[place], ledger.lost[place] = 0, whole[place]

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
# A share of the allowance that steps alone can make up.
_SMALL_MISS = 0.1
# Tries in which parts may change their ways, and further ones in which only their steps move.
_FREE_TRIES, _HELD_TRIES = 6, 16
# Another try must promise to lose no more than this share as much: if the total is wrong, if it is
# right, and if it is right and trying takes as long as so many values do.
_PROMISES, _SLOW_FROM = (0.99, 0.96, 0.88), 1 << 17


class _Outcome(NamedTuple):
    lost: float
    ways: Array
    results: list[Coded]


def settle(ledger: Ledger, allowance: float, enough: float) -> bool:
    """Gives whether the results are within the allowance, as those for a size always are."""
    settling = _Settling(ledger, allowance, enough)
    settling.run()
    if settling.best:
        _, ledger.chosen, ledger.results = settling.best
    elif not ledger.goal.by_error:
        _drop_until(ledger, allowance)
    return bool(settling.best) or not ledger.goal.by_error


class _Settling:
    def __init__(self, ledger: Ledger, allowance: float, enough: float) -> None:
        self._ledger, self._allowance, self._enough = ledger, allowance, enough
        self._aim = allowance - (allowance - enough) / 3
        self.best: _Outcome | None = None

    def _is_good(self) -> bool:
        ledger = self._ledger
        spent, lost = math.fsum(ledger.spent.tolist()), float(ledger.lost.sum())
        if spent <= self._allowance and (not self.best or lost < self.best.lost):
            self.best = _Outcome(lost, ledger.chosen.copy(), ledger.results[:])
        return self._enough <= spent <= self._allowance

    def run(self) -> None:
        ledger, ways, good = self._ledger, self._ledger.ways, self._is_good()
        slow = int(ways.counts.sum()) > _SLOW_FROM
        promises = _PROMISES[0], _PROMISES[1 + slow]
        for attempt in range(_FREE_TRIES):
            lost, spare = float(ledger.lost.sum()), self._aim - float(ledger.spent.sum())
            doubtful = ledger.surprised & (
                float(ledger.lost @ ledger.surprised) > 2 * (1 - promises[1]) * lost
            )
            if good and not doubtful.any():
                return
            places = self._able_to_make_up(abs(spare) * 2**attempt, doubtful)
            ledger.surprised[:], last, allowed = (
                False,
                attempt + 1 == _FREE_TRIES,
                ways.parts.ways[places],
            )
            if slow and attempt < 2 and not good and abs(spare) < _SMALL_MISS * self._aim:
                # Another way's forecast could miss by as much again.
                places = ledger.forecast(
                    self._able_to_make_up(abs(spare) * 2**attempt, doubtful & False)
                )
                allowed = ledger.chosen[places, None]
            elif last:
                allowed[~np.append(ways.measured, np.ones(len(ways.known), bool))[allowed]] = (
                    ways.unsent
                )
            before = ledger.chosen[places], ledger.points[places], ledger.chosen_at[places]
            lost -= float(ledger.lost[places].sum())
            lost += ledger.allocate(places, spare + float(ledger.spent[places].sum()), allowed)
            if self.best and lost > promises[good] * self.best.lost:
                return
            if stuck := attempt > 1 and np.array_equal(before[0], ledger.chosen[places]):
                _, ledger.points[places], ledger.chosen_at[places] = before
            else:
                ledger.code(places)
                good = self._is_good()
            if not good and (stuck or last):
                good = self._move_steps(ledger.forecast(places))
                if not good and places.size == ways.live.sum():
                    return

    def _able_to_make_up(self, miss: float, also: Array) -> Array:
        """The parts that spend most for the time that they take."""
        ledger, ways = self._ledger, self._ledger.ways
        movable = ledger.spent * (ledger.chosen < ways.forecasts)
        order = np.argsort(-movable / (ways.counts + 4096), kind="stable")
        chosen = also.copy()
        chosen[order[: movable[order].cumsum().searchsorted(_LEVERAGE * miss) + 1]] = True
        return np.flatnonzero(chosen & ways.live)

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
            # Once the aim lies between two moves, contexts stay as they are, or a jump could hide
            # it.
            if len(ends) == 1 and abs(move) > NEAR_POINTS:
                ledger.chosen_at[places] = ledger.points[places]
            ledger.code(places)
            if self._is_good():
                return True
        return False


def _drop_until(ledger: Ledger, allowance: float) -> None:
    """The last resort: sends nothing of the parts that gain least for their bytes."""
    parts, spent = ledger.ways.parts, ledger.spent
    gains = ledger.goal.amounts(parts, spent, np.ones(len(spent)))[1] - ledger.lost
    over = math.fsum(spent) - allowance
    for place in np.lexsort((gains / (spent + 1e-9), parts.waited)).tolist():
        if over > 0:
            ledger.results[place], over = UNSENT, over - spent[place]

"""Rate control: coding the parts so that their true total just meets an allowance.

Groups are coded once each, in a few waves, cheapest first. Before each wave, what is really left is
allocated again among the parts still to come, so misses are made up as they appear. A large matrix
that could upset the total is probed first. Only a miss at the end makes anything be coded again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ...tensors.dtypes import Array
from ...threads import run_in_order
from .allocate import Goal, allocate, at_errors
from .batch import Attempt, Batch, Orders
from .coded import UNSENT, Coded, true_error
from .curves import errors_of, log_odds
from .group import Group
from .ways import Ways

T = TypeVar("T")

# The waves end at these shares of the allowance: fewer when an `Encoder`'s last message has corrected the forecasts. Their residuals take memory, so each holds at most
# this many values, or one group.
_COLD_WAVE_ENDS, _WARM_WAVE_ENDS, _WAVE_VALUES = (0.45, 0.75), (0.72,), 1 << 24
# A matrix is probed if it takes this share of what is left; and again if its point then moves so
# far.
_PROBED_FROM, _PROBE_REACH, _PROBES = 0.12, 0.4, 3
# A curve's slope is trusted for a move of this many margins.
_TRUSTED_MOVE = 1.5
# The last wave aims below what is left by this share of it.
_MARGIN = 0.012
# At high rates a few unused bytes are much error. They may be worth this share of it, or be so few.
_TOLERANCE, _LEAST_TOLERANCE = 0.04, 3
# A miss is made up by groups that spend this many times as much.
_LEVERAGE = 8
# Tries in which parts may change their ways, and further ones in which only their steps move.
_FREE_TRIES, _HELD_TRIES = 6, 16
# A forecast that was too hopeful by this much, in logarithms, may have picked the wrong way; and
# another try must promise to lose no more than this share as much.
_SURPRISE, _PROMISE = 0.1, 0.96
# Beyond these logarithms of its energy, rounding to the working type may spoil a part's scales.
_PLAIN_RANGE = {4: (-150, 230), 8: (-1950, 2020)}
# With a cap on each part's error: the share of it that is aimed at, and that is good enough.
_AIM, _NEAR, _EACH_TRIES = 0.985, 0.93, 10


class _Outcome(NamedTuple):
    lost: float
    ways: Array
    results: list[Coded]
    attempts: list[dict[Batch, Attempt]]


class Control:
    """`results` has one for each of `ways.all`, and `attempts` what each group made them from."""

    def __init__(self, ways: Ways, goal: Goal, threads: int) -> None:
        self._ways, self._goal, self._threads = ways, goal, threads
        count = len(ways.all)
        self.chosen, self._points = np.full(count, ways.unsent), np.zeros(count)
        self._chosen_at, self._planned = np.zeros(count), np.zeros(count)
        self.results = [UNSENT] * count
        self.attempts: list[dict[Batch, Attempt]] = [{} for _ in ways.groups]
        self._spent, self._lost = np.zeros((2, count))
        self._setting: float | None = None
        self._surprised = np.zeros(count, bool)
        self._everything = list(range(len(ways.groups)))
        low, high = np.array(
            [_PLAIN_RANGE[one.parts[0].dtype.working.itemsize] for one in ways.groups]
        ).T
        counts = np.diff(ways.firsts)
        self._decoded = (ways.log_energies < low.repeat(counts)) | (
            ways.log_energies > high.repeat(counts)
        )
        self._decoded |= goal.by_error

    def plan(self, allowance: float) -> None:
        """A first allocation, which also finds the parts whose exact ways are worth trying."""
        places = self._places(self._everything)
        self._planned_loss = self._allocate(places, allowance)
        while self._ways.add_exact(places, self.chosen[places], self._points[places]):
            self._planned_loss = self._allocate(places, allowance)

    def run(self, allowance: float, enough: float) -> bool:
        """After `plan`. Gives whether the results are within the allowance."""
        waves, left, worth = self._waves(), allowance, self._worth()
        enough = max(enough, allowance - max(_TOLERANCE * worth, _LEAST_TOLERANCE))
        while waves:
            coming = self._places([group for wave in waves for group in wave])
            wave = waves.pop(0)
            target = (
                left
                if waves
                else left - min(_MARGIN * self._unsure(coming), (allowance - enough) / 3)
            )
            if left != allowance or not waves:
                self._allocate(coming, target)
            if not waves or not self._ways.is_warm:
                self._open_and_probe(wave, coming, target, math.inf if waves else left - target)
            places = self._code(wave, reopen=False)
            left -= float(self._spent[places].sum())
            if waves and self._planned[places].any():
                self._expect(np.setdiff1d(coming, places, True), places, allowance)
        return self._settle(allowance, enough)

    def run_each(self, error: float) -> bool:
        """For a cap on each part's relative error. Gives whether every part is within it."""
        ways, places = self._ways, self._places(self._everything)
        aims, best = np.full(len(ways.all), error * _AIM), dict[int, Coded]()
        for attempt in range(_EACH_TRIES):
            while True:
                choice = at_errors(ways.curves, ways.parts.only(places), log_odds(aims[places]))[
                    1:3
                ]
                if not ways.add_exact(places, *choice):
                    break
            self.chosen[:] = ways.unsent
            self.chosen[places], self._points[places] = choice
            self._chosen_at[:] = self._points
            self._code(np.unique(np.searchsorted(ways.firsts, places, "right") - 1).tolist())
            again = []
            for place in places.tolist():
                coded = self.results[place]
                if (
                    coded.error <= error
                    and coded.size < best.get(place, UNSENT).size + (place not in best) * math.inf
                ):
                    best[place] = coded
                wasteful = coded.error < _NEAR * error and self.chosen[place] < ways.forecasts
                if place not in best or (wasteful and attempt < 2):
                    again.append(place)
            if not again:
                break
            places = np.array(again)
            aims[places] *= 1 - 0.01 * attempt**2
        self.results = [best.get(place, UNSENT) for place in range(len(ways.all))]
        return len(best) == np.count_nonzero(ways.live)

    def _places(self, groups: list[int]) -> Array:
        """Of their parts that have anything to send, in ascending order."""
        firsts, wanted = self._ways.firsts, np.zeros(len(self.chosen), bool)
        for group in groups:
            wanted[firsts[group] : firsts[group + 1]] = True
        return np.flatnonzero(wanted & self._ways.live)

    def _allocate(
        self, places: Array, allowance: float, held: Array | None = None, last: bool = False
    ) -> float:
        """The parts that are `held` keep their ways, and a `last` try takes none that is
        unmeasured. Gives what the choice loses."""
        if not places.size:
            return 0.0
        ways = self._ways
        parts = ways.parts.only(places)
        if held is not None and held.size == places.size:
            parts = parts._replace(ways=self.chosen[places, None])
        elif held is not None:
            parts.ways[places.searchsorted(held)] = self.chosen[held, None]
        elif last:
            sure = np.append(ways.measured, np.ones(len(ways.known), bool))
            parts.ways[~sure[parts.ways]] = ways.unsent
        choice = allocate(ways.curves, parts, self._goal, max(allowance, 0), self._setting)
        self._setting, self.chosen[places], self._planned[places] = (
            choice.setting,
            choice.ways,
            choice.spent,
        )
        kept = self._chosen_at[places[:0] if held is None else held]
        self._points[places] = self._chosen_at[places] = choice.points
        if held is not None:
            # A probe speaks only for the contexts that it was made with.
            moved = np.abs(self._points[held] - kept) >= _PROBE_REACH
            self._chosen_at[held] = np.where(moved, self._points[held], kept)
        return choice.total_lost

    def _worth(self) -> float:
        """The bytes in which the error would all go, at the rate at which it goes now."""
        ways, places = self._ways, np.flatnonzero(self.chosen < self._ways.forecasts)
        parts, ends = ways.parts.only(places), []
        for move in -0.25, 0.25:
            sizes, odds = ways.curves.at(
                self.chosen[places], (self._points[places] + move).clip(0, ways.curves.last)
            )
            ends.append(
                [
                    float(one.sum())
                    for one in self._goal.amounts(parts, np.exp2(sizes), errors_of(odds))
                ]
            )
        (more, less), (fewer, greater) = ends
        if self._goal.by_error or not greater > less:
            return math.inf
        return (more - fewer) / (greater - less) * self._planned_loss

    def _unsure(self, places: Array) -> float:
        """What is planned for these parts on the word of forecasts."""
        return float(self._planned[places] @ (self.chosen[places] < self._ways.forecasts))

    def _by_group(self, amounts: Array) -> list[float]:
        return list(np.add.reduceat(amounts, self._ways.firsts[:-1]).tolist())

    def _waves(self) -> list[list[int]]:
        planned, groups = self._by_group(self._planned), self._ways.groups
        waves: dict[tuple[int, int], list[int]] = {}
        ends = _WARM_WAVE_ENDS if self._ways.is_warm else _COLD_WAVE_ENDS
        total, spent, values = sum(planned), 0.0, 0
        # Batches of small matrices cannot be probed, so they go first, the costliest first, and the
        # large make up for them.
        for group in sorted(
            self._everything,
            key=lambda n: (probed := groups[n].can_be_probed, planned[n] * (1 if probed else -1)),
        ):
            spent, values = spent + planned[group], values + groups[group].size
            stage = sum([spent > end * total for end in ends])
            waves.setdefault((stage, values // _WAVE_VALUES), []).append(group)
        # The largest first, so that threads end together.
        return [sorted(wave, key=lambda group: -groups[group].size) for wave in waves.values()]

    def _each(self, work: Callable[[Group, Orders], T], groups: list[int]) -> list[T]:
        ways, places = self._ways, self._places(groups)
        places = places[self.chosen[places] < ways.forecasts]
        orders = ways.orders(
            groups, self.chosen[places], self._points[places], self._chosen_at[places]
        )
        tasks = [partial(work, ways.groups[n], own) for n, own in zip(groups, orders, strict=True)]
        return list(run_in_order(tasks, self._threads))

    def _open_and_probe(self, wave: list[int], coming: Array, target: float, margin: float) -> None:
        """It probes again if the parts then move far, or by more than the `margin` can bear."""
        ways, planned = self._ways, self._by_group(self._planned)
        probed = [
            n for n in wave if ways.groups[n].can_be_probed and planned[n] > _PROBED_FROM * target
        ]
        held = self._places(probed)
        for attempt in range(_PROBES if probed else 0):
            work = partial(_probe, reopen=not attempt)
            found = {
                ways.firsts[n]: one
                for n, one in zip(probed, self._each(work, probed), strict=True)
                if one
            }
            if not found:
                break
            places = np.array(list(found))
            before = self._points[places]
            self._correct(places, list(found.values()))
            self._count(places, found)
            self._allocate(coming, target, held)
            moved = abs(float((self._planned - self._spent)[places].sum())) > _TRUSTED_MOVE * margin
            if not moved and np.abs(self._points[places] - before).max() < _PROBE_REACH:
                break

    def _correct(self, places: Array, results: list[Coded]) -> None:
        misses = self._ways.correct(self.chosen[places], self._points[places], results)
        # The smaller an error, the faster it falls with size.
        worth = np.maximum(-0.7 * log_odds(np.array([one.error for one in results], float)), 1)
        self._surprised[places] |= misses[0] * np.minimum(worth, 30) + misses[1] > _SURPRISE
        self._misses = places, *misses

    def _expect(self, coming: Array, done: Array, allowance: float) -> None:
        places, sizes, errors = self._misses
        # Few bytes say little, and one wild miss says nothing of the others.
        weights = self._spent[places] / (self._spent[places].sum() + allowance / 5 + 1e-300)
        self._ways.expect(
            coming, *(float(weights @ one.clip(-0.2, 0.2)) for one in (sizes, errors))
        )

    def _code(self, groups: list[int], reopen: bool = True) -> Array:
        """Gives the places of their parts."""
        ways, places = self._ways, self._places(groups)
        for place, way in zip(places.tolist(), self.chosen[places].tolist(), strict=True):
            if way >= ways.forecasts:
                self.results[place] = ways.known[way - ways.forecasts]
        work = partial(_code, reopen=reopen)
        for group, attempts in zip(groups, self._each(work, groups), strict=True):
            self.attempts[group], first = attempts, ways.firsts[group]
            for place, coded in ways.groups[group].results(attempts):
                self.results[first + place] = coded
        forecast = places[self.chosen[places] < ways.forecasts]
        decoded = forecast[self._decoded[forecast]].tolist()
        tasks = [partial(true_error, ways.all[place], self.results[place]) for place in decoded]
        for place, error in zip(
            decoded, run_in_order(tasks, self._threads) if tasks else (), strict=True
        ):
            self.results[place].error = error
        self._correct(forecast, [self.results[place] for place in forecast.tolist()])
        for place in places.tolist():
            if not self.results[place].error < 1:
                self.results[place] = UNSENT
        self._count(places, self.results)
        return places

    def _count(self, places: Array, results: Sequence[Coded] | Mapping[int, Coded]) -> None:
        sizes, errors = (
            np.array([(results[n].size, results[n].error) for n in places.tolist()])
            .reshape(-1, 2)
            .T
        )
        amounts = self._goal.amounts(self._ways.parts.only(places), sizes, errors)
        self._spent[places], self._lost[places] = amounts

    def _settle(self, allowance: float, enough: float) -> bool:
        """Codes some groups again until the total is right, and no other way promises better."""
        best: _Outcome | None = None

        def is_good() -> bool:
            nonlocal best
            spent, lost = math.fsum(self._spent), float(self._lost.sum())
            if spent <= allowance and (not best or lost < best.lost):
                best = _Outcome(lost, self.chosen.copy(), self.results[:], self.attempts[:])
            return enough <= spent <= allowance

        aim, good = allowance - (allowance - enough) / 3, is_good()
        for attempt in range(_FREE_TRIES):
            doubtful = self._by_group(self._lost * self._surprised)
            if good and sum(doubtful) <= (1 - _PROMISE) * self._lost.sum():
                break
            self._surprised[:] = False
            miss = abs(aim - self._spent.sum()) * 2**attempt
            groups = sorted({*self._able_to_make_up(miss), *np.flatnonzero(doubtful).tolist()})
            places, total = self._places(groups), self._lost.sum()
            ways, points, chosen_at = (
                self.chosen[places],
                self._points[places],
                self._chosen_at[places],
            )
            share = aim - self._spent.sum() + self._spent[places].sum()
            promised = (
                total
                - self._lost[places].sum()
                + self._allocate(places, share, last=attempt + 1 == _FREE_TRIES)
            )
            same = np.array_equal(ways, self.chosen[places])
            if best and promised > (_PROMISE if good else 1 - _TOLERANCE / 4) * best.lost:
                break
            if same and attempt:
                self._points[places], self._chosen_at[places] = points, chosen_at
            else:
                self._code(groups)
                good = is_good()
            if not good and ((same and attempt) or attempt + 1 == _FREE_TRIES):
                good = self._move_steps(groups, aim, is_good)
                if not good and len(groups) == len(self._everything):
                    break
        if best:
            _, self.chosen, self.results, self.attempts = best
        elif not self._goal.by_error:
            self._drop_until(allowance)
        return bool(best) or not self._goal.by_error

    def _able_to_make_up(self, miss: float) -> list[int]:
        """The groups that spend most for the time that they take."""
        groups, found, total = self._ways.groups, [], 0.0
        movable = self._by_group(self._spent * (self.chosen < self._ways.forecasts))
        for group in sorted(self._everything, key=lambda n: -movable[n] / groups[n].size):
            found.append(group)
            if (total := total + movable[group]) > _LEVERAGE * miss:
                break
        return found

    def _move_steps(self, groups: list[int], aim: float, is_good: Callable[[], bool]) -> bool:
        """Trusts no forecast: moves all their steps alike, by secant or else by halving."""
        places = self._places(groups)
        places = places[self.chosen[places] < self._ways.forecasts]
        start, last = self._points[places], self._ways.curves.last
        cheaper = -1 if self._goal.by_error else 1
        # Each is a move, and the total there.
        ends: dict[bool, tuple[float, float]] = {}
        move = 0.0
        for attempt in range(_HELD_TRIES if places.size else 0):
            total = math.fsum(self._spent)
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
            self._points[places] = (start + move).clip(0, last)
            # Once the aim lies between two moves, contexts stay as they are, so that no jump hides
            # it.
            if len(ends) == 1 and abs(move) > 0.5:
                self._chosen_at[places] = self._points[places]
            self._code(groups)
            if is_good():
                return True
        return False

    def _drop_until(self, allowance: float) -> None:
        """The last resort: sends nothing of the parts that gain least for their bytes."""
        parts, spent = self._ways.parts, self._spent
        gains = self._goal.amounts(parts, spent, np.ones(len(spent)))[1] - self._lost
        over = math.fsum(spent) - allowance
        for place in np.lexsort((gains / (spent + 1e-9), parts.waited)).tolist():
            if over > 0:
                self.results[place], over = UNSENT, over - spent[place]


def _probe(group: Group, orders: Orders, reopen: bool) -> Coded | None:
    if reopen:
        group.open(orders)
    return group.probe(orders)


def _code(group: Group, orders: Orders, reopen: bool) -> dict[Batch, Attempt]:
    if reopen or not group.is_open:
        group.open(orders)
    return group.code(orders)

"""The allocator: one point of one curve for each part, such that their total meets an allowance.

It knows nothing of tensors, and changes none of its arguments. One *setting* governs all parts. It
is the logarithm of the squared step, which fixes the price of a byte, and each part takes the way
with the least error and priced size together. With `equalize` it is the log odds of a relative
error instead, and each part takes the way that reaches that in the fewest bytes.

The total jumps where a part changes its way. So the ways on either side of the last jump are each
held while the setting moves on, and what is then still left goes where it does most good.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from .curves import Curves, errors_of, log_odds, log_sizes

# A total this near the allowance is not improved on.
_CLOSE = 0.998
# With `equalize`, a part counts as sent once its error's odds are down to this: a gain of 2^-14.
_BARELY_SENT = 14.0
# The finest setting lies this far below every curve's, where only exact ways are left to choose.
_BEYOND = 200.0
# Settings this near each other are taken to lie on either side of a jump.
_JUMP, _FIXED_JUMP = 0.02, 1e-4
_TOP_UPS = 8


class Parts(NamedTuple):
    """`ways` has a row of curves for each part, one of which sends nothing; it may repeat some. A
    part is paid for `copies` times. `waited` orders parts when not all can be sent."""

    ways: Array
    log_energies: Array
    copies: Array
    waited: Array

    def only(self, chosen: Array) -> "Parts":
        return Parts(*(field[chosen] for field in self))


class Goal(NamedTuple):
    """The allowance is bytes; or with `by_error`, squared error over 2^`log_unit`. A bit is worth
    `slope` squared steps."""

    by_error: bool
    equalize: bool
    log_unit: float
    slope: float

    def amounts(self, parts: Parts, sizes: Array, errors: Array) -> tuple[Array, Array]:
        """What each part spends of the allowance, and what it loses of the other thing."""
        sizes = sizes * parts.copies
        if not self.equalize:
            errors = errors * self.weights(parts)
        return (errors, sizes) if self.by_error else (sizes, errors)

    def weights(self, parts: Parts) -> Array:
        return np.asarray(np.exp2(parts.log_energies - self.log_unit) * parts.copies)


class Choice(NamedTuple):
    """For each part its curve and point, and what it spends and loses there."""

    setting: float
    ways: Array
    points: Array
    spent: Array
    lost: Array


def allocate(
    curves: Curves, parts: Parts, goal: Goal, allowance: float, near: float | None = None
) -> Choice:
    """If nothing meets the allowance, it gives what comes nearest. `near` is a guess of the
    setting."""
    allocator = _Allocator(curves, parts, goal, allowance)
    if goal.equalize:
        least = allocator.pick(parts.ways, _BARELY_SENT)
        if least.spent.sum() > allowance:
            return _take_turns(curves, parts, goal, allowance, least)
    under, over = allocator.search(parts.ways, near, _JUMP)
    choices = [under, *(allocator.across_jump(under, over) if over else ())]
    return min(map(allocator.topped_up, choices), key=lambda choice: float(choice.lost.sum()))


def at_errors(curves: Curves, ways: Array, odds: Array) -> tuple[Array, Array]:
    """For each part the way and point with the fewest bytes at an error of its own."""
    points = curves.within_error(ways, odds[:, None])
    sizes, found = curves.at(ways, points)
    best = np.arange(len(ways)), _cheapest_within(sizes, found, odds[:, None])
    return ways[best], points[best]


def _cheapest_within(sizes: Array, odds: Array, limit: Array | float) -> Array:
    """Where no way is within the limit, the one with the least error."""
    return np.asarray(np.where(odds <= limit + 1e-4, sizes, odds + 1e6).argmin(1))


def _take_turns(
    curves: Curves, parts: Parts, goal: Goal, allowance: float, least: Choice
) -> Choice:
    """Those that have waited longest go first, and among equals the cheapest."""
    sent, left, costs = np.zeros(len(parts.ways), bool), allowance, least.spent.tolist()
    for part in np.lexsort((least.spent, -parts.waited)).tolist():
        if costs[part] <= left * (1 - 1e-9):
            sent[part], left = True, left - costs[part]
    points = np.full(parts.ways.shape, float(curves.last))
    smallest = curves.at(parts.ways, points)[0].argmin(1)
    ways = parts.ways[np.arange(len(sent)), smallest]
    choice = Choice(_BARELY_SENT, ways, points[:, 0], np.zeros(len(sent)), np.ones(len(sent)))
    if sent.any():
        own = allocate(curves, parts.only(sent), goal, allowance)
        for whole, some in zip(choice[1:], own[1:], strict=True):
            whole[sent] = some
    return choice


class _Allocator:
    def __init__(self, curves: Curves, parts: Parts, goal: Goal, allowance: float) -> None:
        self._curves, self._parts, self._goal, self._allowance = curves, parts, goal, allowance
        self._each = np.arange(len(parts.ways))
        self._weights = np.ones(1) if goal.equalize else goal.weights(parts)
        self._range = -_BEYOND, _BARELY_SENT
        if not goal.equalize:
            energies = parts.log_energies
            self._range = float(energies.min()) - 2 * _BEYOND, float(energies.max()) + 4

    def pick(self, ways: Array, setting: float) -> Choice:
        curves, goal = self._curves, self._goal
        if goal.equalize:
            points = curves.within_error(ways, setting)
        else:
            points = np.minimum(np.maximum(setting - curves.origins.take(ways), 0), curves.last)
        logs, odds = curves.at(ways, points)
        if ways.shape[1] == 1:
            return self._choice(setting, ways[:, 0].copy(), points[:, 0], logs[:, 0], odds[:, 0])
        if goal.equalize:
            best = self._each, _cheapest_within(logs, odds, setting)
        else:
            prices = setting + math.log2(8 * goal.slope) - self._parts.log_energies[:, None]
            costs = errors_of(odds) + np.exp2(np.minimum(np.maximum(prices, -800), 100) + logs)
            best = self._each, costs.argmin(1)
        return self._choice(setting, ways[best], points[best], logs[best], odds[best])

    def _choice(
        self, setting: float, ways: Array, points: Array, logs: Array, odds: Array
    ) -> Choice:
        return Choice(setting, ways, points, *self._amounts(logs, odds))

    def _amounts(self, logs: Array, odds: Array) -> tuple[Array, Array]:
        """Parts lie along the last axis. A size that stands for nothing is 0."""
        sizes, errors = np.exp2(logs) * (logs > -20), errors_of(odds) * self._weights
        sizes *= self._parts.copies
        return (errors, sizes) if self._goal.by_error else (sizes, errors)

    def search(self, ways: Array, near: float | None, jump: float) -> tuple[Choice, Choice | None]:
        """The nearest choices found within the allowance and beyond it."""
        allowance, (low, high) = self._allowance, self._range
        cheaper = -1 if self._goal.by_error else 1
        setting, reach = (high - 16, 6.0) if near is None else (near, 0.25)
        under: tuple[Choice, float] | None = None
        over: tuple[Choice, float] | None = None
        while True:
            setting = min(max(setting, low), high)
            trial = self.pick(ways, setting)
            if (total := float(trial.spent.sum())) > allowance:
                over = trial, total
            elif total >= _CLOSE * allowance:
                return trial, None
            else:
                under = trial, total
            if under and over:
                start, width = over[0].setting, under[0].setting - over[0].setting
                if abs(width) < jump:
                    return under[0], over[0]
                share = 0.5
                if under[1] > 0:
                    target = (1 + _CLOSE) / 2 * allowance
                    share = math.log(over[1] / target) / math.log(over[1] / under[1])
                setting = start + width * min(max(share, 0.1), 0.9)
                continue
            move = reach * (cheaper if over else -cheaper)
            if setting == (high if move > 0 else low):
                return trial, None
            setting, reach = setting + move, 4 * reach

    def across_jump(self, under: Choice, over: Choice) -> Iterator[Choice]:
        """As many parts change their way as fit, or one more; the setting makes up the
        difference."""
        changing = np.flatnonzero(under.ways != over.ways)
        extra = (over.spent - under.spent)[changing].cumsum()
        fitting = int((extra <= self._allowance - under.spent.sum()).sum())
        for count in range(fitting, min(fitting + 1, changing.size) + 1):
            ways = under.ways.copy()
            ways[changing[:count]] = over.ways[changing[:count]]
            trial = self.search(ways[:, None], under.setting, _FIXED_JUMP)[0]
            if trial.spent.sum() <= self._allowance:
                yield trial

    def topped_up(self, choice: Choice) -> Choice:
        """Gives all that is left to the part that gains most by it, in whichever way; and again."""
        curves, ways = self._curves, self._parts.ways
        for turn in range(_TOP_UPS if ways.shape[1] > 1 else 0):
            spare = self._allowance - float(choice.spent.sum())
            # The price picks a way only nearly as well as this does, which shows on a lone part.
            if spare < 0 or (spare <= (1 - _CLOSE) * self._allowance and (turn or len(ways) > 1)):
                break
            room = choice.spent + spare
            if self._goal.by_error:
                odds = log_odds(room / np.maximum(self._weights, 1e-300))
                points = curves.within_error(ways, odds[:, None] - 1e-4)
            else:
                points = curves.within_size(
                    ways, log_sizes(room / self._parts.copies)[:, None] - 1e-6
                )
            spent, lost = self._amounts(*(one.T for one in curves.at(ways, points)))
            gains = np.where(spent <= room, choice.lost - lost, 0)
            way, part = np.unravel_index(gains.argmax(), gains.shape)
            if gains[way, part] <= 0:
                break
            choice.ways[part], choice.points[part] = ways[part, way], points[part, way]
            choice.spent[part], choice.lost[part] = spent[way, part], lost[way, part]
        return choice

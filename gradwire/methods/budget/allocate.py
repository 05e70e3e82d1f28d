"""The allocator: one point of one curve for each part, such that their total meets an allowance.

It knows nothing of tensors, and changes none of its arguments. One *setting* governs all parts. It
is the logarithm of the squared step, which fixes the price of a byte, and each part takes the way
with the least error and priced size together. With `equalize` it is the log odds of a relative
error instead, and each part takes the way that reaches that in the fewest bytes.

The total jumps where a part changes its way. So the ways on either side of the last jump are each
held while the setting moves on, and what is then still left goes where it does most good.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import I64, Array
from .curves import Curves, log_odds, log_sizes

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

    def loss(self, spent: Array, lost: Array, waited: Array) -> float:
        """What is to be least. With `equalize` that is mostly the parts that are left out, each the
        more the longer it has waited, and then the greatest of the others' errors."""
        if not self.equalize:
            return float(lost.sum())
        sent = lost[spent > 0]
        left_out = np.square(1 + waited[spent <= 0]).sum()
        return float(left_out + (np.max(sent, initial=0) + sent.sum() / len(lost)) / 2)

    def weights(self, parts: Parts) -> Array:
        return np.asarray(np.exp2(parts.log_energies - self.log_unit) * parts.copies)


class Choice(NamedTuple):
    """For each part its curve and point, and what it spends and loses there; and the totals."""

    setting: float
    ways: Array
    points: Array
    spent: Array
    lost: Array
    total_spent: float
    total_lost: float


def allocate(
    curves: Curves, parts: Parts, goal: Goal, allowance: float, near: float | None = None
) -> Choice:
    """If nothing meets the allowance, it gives what comes nearest. `near` is a guess of the
    setting."""
    allocator = _Allocator(curves, parts, goal, allowance)
    if goal.equalize and (least := allocator.at(parts.ways, _BARELY_SENT)).total_spent > allowance:
        return allocator.in_turns(least)
    under, over = allocator.search(parts.ways, near, _JUMP)
    if not over:
        return allocator.topped_up(under)
    return min(
        map(allocator.topped_up, [under, *allocator.across_jump(under, over)]),
        key=lambda one: goal.loss(one.spent, one.lost, parts.waited),
    )


def at_errors(curves: Curves, parts: Parts, odds: Array) -> Choice:
    """For each part the way and point with the fewest bytes at an error of its own."""
    allocator = _Allocator(curves, parts, Goal(False, True, 0, 0), math.inf)
    return allocator.pick(parts.ways, native.WITHIN_ERROR, 0, odds)


class _Allocator:
    def __init__(self, curves: Curves, parts: Parts, goal: Goal, allowance: float) -> None:
        self._curves, self._parts, self._goal, self._allowance = curves, parts, goal, allowance
        self._weights = np.ones((2, len(parts.ways)))
        self._weights[0] = parts.copies
        if goal.equalize:
            self._rule, self._offsets = native.WITHIN_ERROR, np.zeros(len(parts.ways))
            self._range = -_BEYOND, _BARELY_SENT
        else:
            energies, self._weights[1] = parts.log_energies, goal.weights(parts)
            self._rule, self._offsets = native.BY_PRICE, math.log2(8 * goal.slope) - energies
            self._range = float(energies.min()) - 2 * _BEYOND, float(energies.max()) + 4

    def at(self, ways: Array, setting: float) -> Choice:
        return self.pick(ways, self._rule, setting, self._offsets)

    def pick(self, ways: Array, rule: int, setting: float, offsets: Array) -> Choice:
        curves, chosen, picked = self._curves, np.empty(len(ways), I64), np.empty((3, len(ways)))
        tables = curves.sizes, curves.odds, curves.shifts
        size, error = native.pick_ways(
            *tables, ways, rule, setting, offsets, self._weights, chosen, picked
        )
        if self._goal.by_error:
            return Choice(setting, chosen, picked[0], picked[2], picked[1], error, size)
        return Choice(setting, chosen, picked[0], picked[1], picked[2], size, error)

    def search(self, ways: Array, near: float | None, jump: float) -> tuple[Choice, Choice | None]:
        """The nearest choices found within the allowance and beyond it."""
        allowance, (low, high) = self._allowance, self._range
        cheaper = -1 if self._goal.by_error else 1
        setting, reach = (high - 16, 4.0) if near is None else (near, 0.125)
        under: Choice | None = None
        over: Choice | None = None
        while True:
            setting = min(max(setting, low), high)
            trial = self.at(ways, setting)
            if trial.total_spent > allowance:
                over = trial
            elif trial.total_spent >= _CLOSE * allowance:
                return trial, None
            else:
                under = trial
            if under and over:
                if abs(width := under.setting - over.setting) < jump:
                    return under, over
                share, aim = 0.5, (1 + _CLOSE) / 2 * allowance
                if under.total_spent > 0:
                    more = math.log(over.total_spent)
                    share = (more - math.log(aim)) / (more - math.log(under.total_spent))
                setting = over.setting + width * min(max(share, 0.1), 0.9)
                continue
            move = reach * (cheaper if over else -cheaper)
            if setting == (high if move > 0 else low):
                return trial, None
            setting, reach = setting + move, 4 * reach

    def across_jump(self, under: Choice, over: Choice) -> Iterator[Choice]:
        """As many parts change their way as fit, or one more; the setting makes up the rest."""
        changing = np.flatnonzero(under.ways != over.ways)
        extra = (over.spent - under.spent)[changing].cumsum()
        fitting = int(np.count_nonzero(extra <= self._allowance - under.total_spent))
        for count in range(fitting, min(fitting + 1, changing.size) + 1):
            ways = under.ways.copy()
            ways[changing[:count]] = over.ways[changing[:count]]
            trial = self.search(ways, under.setting, _FIXED_JUMP)[0]
            if trial.total_spent <= self._allowance:
                yield trial

    def topped_up(self, choice: Choice) -> Choice:
        """Gives all that is left to the part that gains most by it, in whichever way; and again."""
        ways, (copies, weights) = self._parts.ways, self._weights
        for turn in range(_TOP_UPS if ways.shape[1] > 1 else 0):
            spare = self._allowance - choice.total_spent
            # The price picks a way only nearly as well as this does, which shows on a lone part.
            if spare < 0 or (spare <= (1 - _CLOSE) * self._allowance and (turn or len(ways) > 1)):
                break
            room = choice.spent + spare
            if self._goal.by_error:
                limits = log_odds(room / np.maximum(weights, 1e-300))
                best = self.pick(ways, native.WITHIN_ERROR, -1e-6, limits)
            else:
                best = self.pick(ways, native.WITHIN_SIZE, -5e-13, log_sizes(room / copies))
            gains = (choice.lost - best.lost) * (best.spent <= room)
            if gains[part := gains.argmax()] <= 0:
                break
            choice = _changed(choice, part, [own[part] for own in best[1:5]])
        return choice

    def in_turns(self, least: Choice) -> Choice:
        """Those that have waited longest go first, and among equals the cheapest."""
        parts, costs = self._parts, least.spent.tolist()
        sent, left = np.zeros(len(costs), bool), self._allowance
        for part in np.lexsort((least.spent, -parts.waited)).tolist():
            if costs[part] <= left * (1 - 1e-9):
                sent[part], left = True, left - costs[part]
        choice = self.pick(parts.ways, native.WITHIN_SIZE, -100, self._offsets)
        if not sent.any():
            return choice
        own = allocate(self._curves, parts.only(sent), self._goal, self._allowance)
        return _changed(choice, sent, own[1:5])._replace(setting=own.setting)


def _changed(choice: Choice, parts: Any, fields: Sequence[Any]) -> Choice:
    """It takes over the arrays of `choice`."""
    setting, ways, points, spent, lost = choice[:5]
    ways[parts], points[parts], spent[parts], lost[parts] = fields
    return Choice(setting, ways, points, spent, lost, float(spent.sum()), float(lost.sum()))

"""Rate control: one step for many tensors, such that their total just meets an allowance.

Tensors are coded once each, cheapest first. Before each, the step is solved from that tensor's
fresh forecast, the others' rough ones, and what is really left of the allowance. So errors of
forecast are made up as they appear, and the costliest tensor, which comes last, takes up the rest
with the least change of step. Only a miss at the end causes anything to be coded again.
"""

import math

import numpy as np

from ...dtypes import Array
from .coded import Coded
from .forecast import COARSEST, FINEST, NOTCHES, Forecast, at
from .model import notch_of
from .tensor import Scratch, Tensor

# A sweep is good if it uses this much of the allowance, and is repeated only below the second.
_GOOD, ENOUGH = 0.985, 0.97
_SWEEPS, _TRIES = 4, 24
# How far the step may stray, in notches, from the one that a tensor's factors were made for.
_STRAY = 0.6
# The common setting runs over this many notches, down from the coarsest that any tensor needs.
_SETTINGS = np.arange(160.0)


class Control:
    """The allowance is in bytes beyond the empty tensors', or with `by_error` in squared `unit`s."""

    def __init__(self, tensors: list[Tensor], by_error: bool, equalize: bool, unit: float) -> None:
        self._tensors, self._by_error, self._equalize, self._unit = (
            tensors,
            by_error,
            equalize,
            unit,
        )
        sizes = (
            t.prepared.entries.values.size * t.prepared.context.dtype.working.itemsize
            for t in tensors
        )
        self._scratch = Scratch(max(sizes))

    def cost(self, tensor: Tensor, coded: Coded) -> float:
        if self._by_error:
            return coded.error * (tensor.unit / self._unit) ** 2
        return coded.size - tensor.empty.size

    def run(self, allowance: float) -> list[Coded] | None:
        """The best result found within the allowance; None if there was none."""
        best, best_total = None, -1.0
        for _ in range(_SWEEPS):
            results = self._sweep(allowance)
            total = math.fsum(map(self.cost, self._tensors, results))
            if best_total < total <= allowance:
                best, best_total = results, total
            if best_total >= ENOUGH * allowance:
                break
        return best

    def _notches(self, tensor: Tensor, forecast: Forecast) -> Array:
        """The tensor's step at each setting, from fine to coarse."""
        if not self._equalize:
            top = COARSEST + notch_of(self._unit) - notch_of(tensor.unit)
            return np.asarray(_SETTINGS + (top - _SETTINGS[-1]))
        # A setting is then a relative error. Near 1, where bits change fast, it must move slowly.
        # An opened tensor's forecast ends at the energy that its factors leave, not at its own.
        energy = max(tensor.energy, forecast.errors[-1]) * 1.000001
        odds = np.log2(forecast.errors + 1e-300) - np.log2(energy - forecast.errors + 1e-300)
        return np.interp((_SETTINGS - 120) / 2, odds + NOTCHES * 1e-9, NOTCHES)

    def _costs(self, tensor: Tensor, forecast: Forecast) -> tuple[Array, Array]:
        notches = self._notches(tensor, forecast)
        curve = (
            forecast.errors * (tensor.unit / self._unit) ** 2 if self._by_error else forecast.sizes
        )
        return notches, np.interp(notches, NOTCHES, curve)

    def _setting(self, costs: Array, target: float) -> float:
        logs, wanted = np.log(np.maximum(costs, 1e-300)), math.log(max(target, 1e-300))
        if self._by_error:
            return float(np.interp(wanted, logs, _SETTINGS))
        return float(np.interp(wanted, logs[::-1], _SETTINGS[::-1]))

    def _solve(self, tensor: Tensor, forecast: Forecast, others: Array, target: float) -> float:
        notches, costs = self._costs(tensor, forecast)
        notch = float(np.interp(self._setting(costs + others, target), _SETTINGS, notches))
        return min(max(notch, FINEST), COARSEST)

    def _sweep(self, allowance: float) -> list[Coded]:
        tensors = self._tensors
        curves = np.array([self._costs(tensor, tensor.forecast)[1] for tensor in tensors])
        setting = round(self._setting(curves.sum(0), allowance))
        sizes = [at(t.forecast.sizes, self._notches(t, t.forecast)[setting]) for t in tensors]
        order = sorted(range(len(tensors)), key=sizes.__getitem__)
        # What the tensors after each one will cost, as forecast.
        after = np.vstack([curves[order[:0:-1]].cumsum(0)[::-1], np.zeros(_SETTINGS.size)])
        results: dict[int, Coded] = {}
        # Forecasts tend to err the same way, so the rest are scaled by how those so far have done.
        actual = expected = allowance / 50 + 1e-300
        left = allowance
        for place, others in zip(order, after, strict=True):
            tensor, last = tensors[place], place == order[-1]
            coded, notch = self._code(tensor, others * (actual / expected), left, allowance, last)
            cost = self.cost(tensor, coded)
            left, actual = left - cost, actual + cost
            expected += (
                at(tensor.forecast.errors, notch) * (tensor.unit / self._unit) ** 2
                if self._by_error
                else at(tensor.forecast.sizes, notch)
            )
            tensor.learn(notch, coded)
            tensor.close()
            coded.shrink()
            results[place] = coded
        return [results[place] for place in range(len(tensors))]

    def _code(
        self, tensor: Tensor, others: Array, left: float, allowance: float, last: bool
    ) -> tuple[Coded, float]:
        # A probe is good to about a hundredth, and the last tensor must not overshoot.
        target = left - min(0.012 * left, 0.01 * allowance) if last else left - 0.004 * allowance
        notch = self._solve(tensor, tensor.forecast, others, target)
        for _ in range(3):
            opened, forecast = notch, tensor.open(notch, self._scratch, 6 if last else 24)
            notch = self._solve(tensor, forecast, others, target)
            if abs(notch - opened) < _STRAY or not tensor.layered:
                break
            # The factors are wrong for that step. The rough forecast says how they would change.
            tensor.forecast.correct(opened, at(forecast.sizes, opened), at(forecast.errors, opened))
            notch = self._solve(tensor, tensor.forecast, others, target)
        else:
            notch = min(max(self._solve(tensor, forecast, others, target), opened - 2), opened + 2)
        coded = self._coded(tensor, notch)
        if not last:
            return coded, notch
        return self._home_in(tensor, forecast, (coded, notch), opened, left, allowance)

    def _coded(self, tensor: Tensor, notch: float) -> Coded:
        coded = tensor.code(notch)
        if self._by_error:
            coded.measure(tensor.unit)
        return coded

    def _home_in(
        self,
        tensor: Tensor,
        forecast: Forecast,
        tried: tuple[Coded, float],
        opened: float,
        left: float,
        allowance: float,
    ) -> tuple[Coded, float]:
        """Moves the last tensor's step until it fits well: by forecast, secant, or else halving."""
        direction = -1 if self._by_error else 1
        # In notches times `direction`: the tensor is too costly below `over`, and fits above `under`.
        over, under = sorted((direction * (FINEST - 1.0), direction * (COARSEST + 1.0)))
        best, lowest = None, left - (1 - _GOOD) * allowance
        previous: tuple[float, float] | None = None
        for attempt in range(_TRIES):
            coded, notch = tried
            cost = self.cost(tensor, coded)
            if cost > left:
                over = direction * notch
            else:
                under = direction * notch
                best = tried if not best or cost > self.cost(tensor, best[0]) else best
            if lowest <= cost <= left or under - over < 2e-3:
                break
            target = left - 0.004 * allowance
            if previous and min(cost, previous[1], target) > 0 and cost != previous[1]:
                slope = (notch - previous[0]) / math.log(cost / previous[1])
                guess = notch + slope * math.log(target / cost)
            else:
                forecast.correct(notch, coded.size - tensor.empty.size, coded.error)
                guess = self._solve(tensor, forecast, np.zeros(1), target)
            if (attempt > 2 and attempt % 2) or not over < direction * guess < under:
                reach = 2.0 ** (attempt - 2)
                guess = min(max(direction * (over + under) / 2, notch - reach), notch + reach)
            previous, notch = (notch, cost), guess
            if abs(notch - opened) > (_STRAY if attempt else 2 * _STRAY):
                opened, forecast = notch, tensor.open(notch, self._scratch, 6)
            tried = self._coded(tensor, notch), notch
        return best or tried

"""Rate control: one step for many tensors, such that their total just meets an allowance.

Tensors are coded once each, cheapest first. Before each, the step is solved from that tensor's
fresh forecast, the others' rough ones, and what is really left of the allowance. So errors of
forecast are made up as they appear, and the costliest tensor, which comes last, takes up the rest
with the least change of step. Only a miss at the end causes anything to be coded again.
"""

import math

import numpy as np

from ...tensors.dtypes import Array
from .coded import Coded
from .forecast import COARSEST, FINEST, NOTCHES, Forecast, at
from .model import notch_of
from .tensor import Scratch, Tensor

# A sweep is good if it uses this much of the allowance, and is repeated only below the second.
_GOOD, ENOUGH = 0.985, 0.97
_SWEEPS, _TRIES = 4, 24
# How far the step may stray, in notches, from the one that a tensor's factors were made for.
_STRAY = 0.6
# A tensor that will take less than this share of what is left is not probed.
_MINOR = 0.2
# The common setting runs over this many notches, down from the coarsest that any tensor needs.
_SETTINGS = np.arange(160.0)


def _between(values: Array, setting: float) -> float:
    place = min(int(setting), values.size - 2)
    low, high = values[place : place + 2].tolist()
    return float(low + (high - low) * (setting - place))


class Control:
    """The allowance is in bytes beyond the empty tensors'; with `by_error`, in squared `unit`s."""

    def __init__(self, tensors: list[Tensor], by_error: bool, equalize: bool, unit: float) -> None:
        self._tensors, self._by_error, self._equalize, self._unit = (
            tensors,
            by_error,
            equalize,
            unit,
        )
        sizes = [
            t.prepared.entries.values.size * t.prepared.context.dtype.working.itemsize
            for t in tensors
        ]
        self._scratch = Scratch(max(sizes))
        # Whether keeping every tensor's codes to the end would take much memory.
        self._crowded = sum(sizes) > 1 << 25

    def cost(self, tensor: Tensor, coded: Coded) -> float:
        if self._by_error:
            return coded.error * (tensor.unit / self._unit) ** 2 * tensor.prepared.copies
        return coded.size - tensor.empty.size

    def run(self, allowance: float) -> list[Coded] | None:
        """The best result found within the allowance; None if there was none."""
        best, best_total = None, -1.0
        if self._equalize and not any(tensor.recalled for tensor in self._tensors):
            # Equal errors need each tensor's forecast to be right, and not only their sum. An
            # Encoder's last message has done this already.
            self._sweep(allowance)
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
        return np.asarray(np.interp((_SETTINGS - 120) / 2, odds + NOTCHES * 1e-9, NOTCHES))

    def _curve(self, tensor: Tensor, forecast: Forecast) -> tuple[Array, float]:
        """The curve that the allowance bounds, and what turns it into the allowance's unit."""
        if self._by_error:
            return forecast.errors, (tensor.unit / self._unit) ** 2 * tensor.prepared.copies
        return forecast.sizes, tensor.prepared.copies

    def _costs(self, tensor: Tensor, forecast: Forecast) -> tuple[Array, Array]:
        notches, (curve, factor) = self._notches(tensor, forecast), self._curve(tensor, forecast)
        return notches, np.interp(notches, NOTCHES, curve) * factor

    def _setting(self, costs: Array, target: float) -> float:
        logs, wanted = np.log(np.maximum(costs, 1e-300)), math.log(max(target, 1e-300))
        if self._by_error:
            return float(np.interp(wanted, logs, _SETTINGS))
        return float(np.interp(wanted, logs[::-1], _SETTINGS[::-1]))

    def _solve(self, tensor: Tensor, forecast: Forecast, others: Array, target: float) -> float:
        notches, costs = self._costs(tensor, forecast)
        notch = _between(notches, self._setting(costs + others, target))
        return min(max(notch, FINEST), COARSEST)

    def _sweep(self, allowance: float) -> list[Coded]:
        tensors = self._tensors
        notches, curves = zip(*(self._costs(t, t.forecast) for t in tensors), strict=True)
        setting = self._setting(np.sum(curves, 0), allowance)
        planned = [_between(own, setting) for own in notches]
        order = sorted(range(len(tensors)), key=lambda n: at(tensors[n].forecast.sizes, planned[n]))
        # What the tensors after each one will cost, as forecast.
        after = np.cumsum([np.zeros(_SETTINGS.size), *(curves[n] for n in order[:0:-1])], 0)[::-1]
        results: dict[int, Coded] = {}
        # Forecasts tend to err the same way, so the rest are scaled by how those so far have done.
        actual = expected = allowance / 50 + 1e-300
        left, solved_at = allowance, allowance
        for place, others in zip(order, after, strict=True):
            tensor, last, bias = tensors[place], place == order[-1], actual / expected
            if last or _between(curves[place], setting) * bias > _MINOR * left:
                coded, notch = self._code(tensor, others * bias, left, allowance, last)
            else:
                # Those to come can make up for any miss, so the rough forecast will do.
                if left < solved_at * 0.98:
                    setting, solved_at = self._setting((curves[place] + others) * bias, left), left
                notch = min(max(_between(notches[place], setting), FINEST), COARSEST)
                tensor.open(notch, self._scratch)
                coded = self._coded(tensor, notch)
            cost = self.cost(tensor, coded)
            left, actual = left - cost, actual + cost
            curve, factor = self._curve(tensor, tensor.forecast)
            expected += at(curve, notch) * factor
            tensor.learn(notch, coded)
            tensor.close()
            if self._crowded:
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
            tensor.open(notch, self._scratch)
            opened, forecast = notch, tensor.probed(notch, 6 if last else 24)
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
        # In notches times `direction`: it is too costly below `over`, and fits above `under`.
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
                forecast.correct(notch, tensor.payload(coded), coded.error)
                guess = self._solve(tensor, forecast, np.zeros(1), target)
            if (attempt > 2 and attempt % 2) or not over < direction * guess < under:
                reach = 2.0 ** (attempt - 2)
                guess = min(max(direction * (over + under) / 2, notch - reach), notch + reach)
            previous, notch = (notch, cost), guess
            if abs(notch - opened) > (_STRAY if attempt else 2 * _STRAY):
                tensor.open(notch, self._scratch)
                opened, forecast = notch, tensor.probed(notch, 6)
            tried = self._coded(tensor, notch), notch
        return best or tried

"""`Message`: the float tensors under one budget, from their parts to their plans."""

import math

import numpy as np

from ...format.wire.records import HEADER_BYTES
from ...tensors.dtypes import Array
from ..plan import Plan, Remainder
from ..prepared import Prepared
from . import constants
from .allocate import Goal, allocate
from .coded import UNSENT, Coded, plan_of, size_of, true_energy, true_error, written
from .control import code_each_within, code_within, plan
from .effort import Effort
from .finishing import topped_up
from .ledger import Ledger
from .levels import Levels, suits_levels
from .parts import Part, factor_share, layouts_of, parts_of
from .remainders import subtract_results
from .state import ERROR_BIAS, SIZE_BIAS, WAITED, WarmStart, stacked
from .ways import Ways

# The share of a size, or of an error, that is used before anything is coded again for it.
ENOUGH = 0.97
# A stack is measured beside the plain matrix unless its factors are the smaller share of its
# values, or this many times the larger. The two are compared at these relative errors.
_AMBIGUOUS, _LAYOUT_ERRORS = 8, (0.3, 0.03, 0.003)
# How much of a forecast's last miss is expected of the next.
_MEMORY = 0.2
# Everything is tried exactly once this share of it has come near that.
_MOSTLY_EXACT = 0.8
# Fewer bytes hold little but a table.
_LEVELS_FROM = 48


class Message:
    def __init__(self, tensors: list[Prepared], effort: Effort) -> None:
        self._tensors, self._effort, self._threads = tensors, effort, tensors[0].context.threads
        parts = [self._cut(prepared) for prepared in tensors]
        self._ways = Ways([part for own in parts for part in own], effort, self._threads)
        self._places = [slice(own[0].number, own[-1].number + 1) for own in parts]

    def _cut(self, prepared: Prepared) -> list[Part]:
        first, *others = layouts_of(prepared.context.shape)
        if not others or first[0] > 1 or factor_share(others[0]) > _AMBIGUOUS * factor_share(first):
            return parts_of(prepared, first)
        return min((parts_of(prepared, one) for one in (first, *others)), key=self._typical_size)

    def _typical_size(self, parts: list[Part]) -> float:
        """The sum of the logarithms of what they would take at a few errors."""
        if not (ways := Ways(parts, self._effort, self._threads)).live.any():
            return 0.0
        live, goal = ways.parts.only(ways.live), _goal(ways, by_error=True)
        energy = float(goal.weights(live).sum())
        choices = (allocate(ways.curves, live, goal, error * energy) for error in _LAYOUT_ERRORS)
        return sum(math.log(choice.total_lost + 1) for choice in choices)

    def within_size(self, allowance: int, slack: float, equalize: bool, least: int) -> list[Plan]:
        """The plans take at most `allowance` bytes more than the `least` that they can, and if
        there is anything to gain by it, at most `slack` fewer than that."""
        ways, overwrite = self._ways, all([one.context.feedback for one in self._tensors])
        ledger = Ledger(ways, _goal(ways, equalize=equalize), overwrite, self._threads)
        lost, sizes = plan(ledger, allowance), ways.least_exact_sizes
        if sizes @ ways.tried >= _MOSTLY_EXACT * sizes.sum():
            plans = self.exact()
            if sum(map(size_of, plans, self._tensors)) <= least + allowance:
                return plans
        # The first segment of a tensor with several parts takes a record less than it is charged.
        several = sum([places.stop - places.start > 1 for places in self._places])
        slack = max(slack - HEADER_BYTES * several, 0)
        code_within(ledger, allowance, allowance - slack, lost)
        results = ledger.results
        spare = allowance - float(np.array([one.size for one in results]) @ ways.parts.copies)
        spare = self._try_levels(results, spare)
        plans = self._plans(results)
        if spare > slack:
            self._top_up(results, plans, least + allowance, slack)
        elif self._tensors[0].context.needs_reconstruction:
            energies = subtract_results(ways.all, results, self._threads)
            for own, prepared, places in zip(plans, self._tensors, self._places, strict=True):
                own.remainder = Remainder(prepared.entries.values, sum(energies[places]))
        return self._with_states(ledger, plans)

    def within_error(self, error: float, equalize: bool) -> list[Plan]:
        ways = self._ways
        # The margin covers any other order of summing the same squares.
        error *= 1 - 1e-6
        for place in np.flatnonzero(ways.live).tolist():
            unit, energy = true_energy(ways.all[place])
            ways.log_energies[place] = math.log2(energy) + 2 * math.log2(unit)
        goal = _goal(ways, by_error=True)
        ledger = Ledger(ways, goal, False, self._threads)
        if equalize:
            met = code_each_within(ledger, error)
        else:
            allowance = error * math.fsum(goal.weights(ways.parts))
            met = code_within(ledger, allowance, ENOUGH * allowance, plan(ledger, allowance))
        return self._with_states(ledger, self._plans(ledger.results)) if met else self.exact()

    def exact(self) -> list[Plan]:
        live = self._ways.live
        return [
            written(prepared.exact() if live[places].any() else prepared.plan([], True), prepared)
            for prepared, places in zip(self._tensors, self._places, strict=True)
        ]

    def _plans(self, results: list[Coded]) -> list[Plan]:
        each = zip(self._tensors, self._places, strict=True)
        return [plan_of(prepared, results[places]) for prepared, places in each]

    def _try_levels(self, results: list[Coded], spare: float) -> float:
        """Gives the bytes that are spare afterwards."""
        ways = self._ways
        for place in np.flatnonzero(suits_levels(ways.survey, ways.counts)).tolist():
            part, old = ways.all[place], results[place]
            room = old.size + int(spare / part.prepared.copies)
            if old.error and room >= _LEVELS_FROM:
                part.restore()
                error = true_error(part, old)
                if (new := Levels(part).within(room, error)) and new.error < error:
                    results[place] = new
                    spare -= (new.size - old.size) * part.prepared.copies
        return spare

    def _top_up(self, results: list[Coded], plans: list[Plan], room: int, slack: float) -> None:
        """The tensors with the most error go first."""
        ways = self._ways
        for part in ways.all:
            part.restore()
        errors = _goal(ways).weights(ways.parts) * [one.error for one in results]
        spare = room - sum(map(size_of, plans, self._tensors))
        for n in sorted(range(len(plans)), key=lambda n: -errors[self._places[n]].sum()):
            old, prepared, places = plans[n], self._tensors[n], self._places[n]
            if spare > slack and ways.live[places].any() and not results[places.start].plan:
                plans[n] = topped_up(old, prepared, spare)
                spare -= size_of(plans[n], prepared) - size_of(old, prepared)

    def _with_states(self, ledger: Ledger, plans: list[Plan]) -> list[Plan]:
        ways = self._ways
        if not self._tensors[0].context.needs_reconstruction:
            return plans
        history, curves, chosen = ways.history, ways.curves, ledger.chosen
        memory = _MEMORY * (chosen < ways.forecasts)
        for field, biases in (SIZE_BIAS, curves.size_biases), (ERROR_BIAS, curves.error_biases):
            history[:, field] += memory * (biases[chosen].clip(-1, 1) - history[:, field])
        unsent = np.array([one is UNSENT for one in ledger.results]) & ways.live
        history[:, WAITED] = (history[:, WAITED] + 1) * unsent
        bases: list[Array | None] = [None] * len(ways.all)
        for view in ways.views:
            if (basis := view.basis()) is not None:
                bases[view.part.number] = basis
        for own, places in zip(plans, self._places, strict=True):
            own.state = WarmStart(stacked(bases[places]), history[places])
        return plans


def _goal(ways: Ways, by_error: bool = False, equalize: bool = False) -> Goal:
    top = float(ways.log_energies.max())
    return Goal(by_error, equalize, top if top > -math.inf else 0, constants.FITTED.slope)

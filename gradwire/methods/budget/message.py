"""`Message`: the float tensors under one budget, from their parts to their plans."""

import math
from bisect import bisect
from collections.abc import Callable
from functools import partial

import numpy as np

from ...format.wire.records import HEADER_BYTES
from ...threads import run_in_order
from ..plan import Plan, Remainder
from ..prepared import Prepared
from . import constants
from .allocate import Goal, allocate
from .coded import UNSENT, plan_of, size_of, true_energy, true_error, written
from .control import Control
from .effort import Effort
from .finishing import topped_up
from .levels import Levels, suits_levels
from .parts import Part, factor_share, layouts_of, parts_of
from .state import ERROR_BIAS, SIZE_BIAS, WAITED, WarmStart, joined
from .ways import Ways

# The share of a size, or of an error, that is used before anything is coded again for it.
ENOUGH = 0.97
# A stack is measured beside the plain matrix unless its factors are the smaller share of its
# values, or this many times the larger. The two are compared at these relative errors.
_AMBIGUOUS, _LAYOUT_ERRORS = 8, (0.3, 0.03, 0.003)
# How much of a forecast's last miss is expected of the next.
_MEMORY = 0.7
# Everything is tried exactly once this share of it has come near that.
_MOSTLY_EXACT = 0.8
# Fewer bytes hold little but a table.
_LEVELS_FROM = 48


class Message:
    def __init__(self, tensors: list[Prepared], effort: Effort, by_error: bool) -> None:
        self._tensors, self._effort = tensors, effort
        context = tensors[0].context
        self._threads = context.threads
        self._parts = [self._cut(prepared) for prepared in tensors]
        parts = [part for own in self._parts for part in own]
        # An error is measured against the values, which must then stay as they are.
        overwrite = all([one.context.feedback for one in tensors]) and not by_error
        self._ways = Ways(parts, effort, overwrite, self._threads)
        places = {part: place for place, part in enumerate(self._ways.all)}
        self._places = [[places[part] for part in own] for own in self._parts]

    def _cut(self, prepared: Prepared) -> list[Part]:
        first, *others = layouts_of(prepared.context.shape)
        if not others or first[0] > 1 or factor_share(others[0]) > _AMBIGUOUS * factor_share(first):
            return parts_of(prepared, first)
        return min((parts_of(prepared, one) for one in (first, *others)), key=self._typical_size)

    def _typical_size(self, parts: list[Part]) -> float:
        """The sum of the logarithms of what they would take at a few errors."""
        if not parts or not (ways := Ways(parts, self._effort, False, self._threads)).live.any():
            return 0.0
        live = ways.parts.only(ways.live)
        goal = self._goal(ways, by_error=True)
        energy = float(goal.weights(live).sum())
        choices = (allocate(ways.curves, live, goal, error * energy) for error in _LAYOUT_ERRORS)
        return sum(math.log(choice.total_lost + 1) for choice in choices)

    @staticmethod
    def _goal(ways: Ways, by_error: bool = False, equalize: bool = False) -> Goal:
        top = float(ways.log_energies.max())
        return Goal(by_error, equalize, top if top > -math.inf else 0, constants.FITTED.slope)

    def within_size(self, allowance: int, slack: float, equalize: bool, least: int) -> list[Plan]:
        """The plans take at most `allowance` bytes more than the `least` that they can, and if
        there is anything to gain by it, at most `slack` fewer than that."""
        ways = self._ways
        control = Control(ways, self._goal(ways, equalize=equalize), self._threads)
        control.plan(allowance)
        sizes = ways.least_exact_sizes()
        if sizes[ways.tried].sum() >= _MOSTLY_EXACT * sizes.sum():
            plans = self.exact()
            if sum(map(size_of, plans, self._tensors)) <= least + allowance:
                return plans
        # The first segment of a tensor that has several parts takes a record less than it is
        # charged.
        slack -= HEADER_BYTES * sum([len(places) > 1 for places in self._places])
        control.run(allowance, allowance - (slack := max(slack, 0)))
        spare = allowance - float(
            np.array([one.size for one in control.results]) @ ways.parts.copies
        )
        spare = self._try_levels(control, spare)
        plans = self._plans(control)
        if spare > slack:
            for group in ways.groups:
                group.close()
            self._top_up(control, plans, least + allowance, slack)
        elif self._tensors[0].context.needs_reconstruction:
            self._subtract(control, plans)
        return self._with_states(control, plans)

    def within_error(self, error: float, equalize: bool) -> list[Plan]:
        ways = self._ways
        # The margin covers any other order of summing the same squares.
        error *= 1 - 1e-6
        for place in np.flatnonzero(ways.live).tolist():
            unit, energy = true_energy(ways.all[place])
            ways.log_energies[place] = math.log2(energy) + 2 * math.log2(unit)
        goal = self._goal(ways, by_error=True)
        control = Control(ways, goal, self._threads)
        if equalize:
            met = control.run_each(error)
        else:
            allowance = error * math.fsum(goal.weights(ways.parts))
            control.plan(allowance)
            met = control.run(allowance, ENOUGH * allowance)
        return self._with_states(control, self._plans(control)) if met else self.exact()

    def exact(self) -> list[Plan]:
        return [
            written(
                prepared.exact() if self._ways.live[places].any() else prepared.plan([], True),
                prepared,
            )
            for prepared, places in zip(self._tensors, self._places, strict=True)
        ]

    def _plans(self, control: Control) -> list[Plan]:
        results = control.results
        return [
            plan_of(prepared, [results[place] for place in places])
            for prepared, places in zip(self._tensors, self._places, strict=True)
        ]

    def _try_levels(self, control: Control, spare: float) -> float:
        """Gives the bytes that are spare afterwards."""
        ways, results = self._ways, control.results
        for place in np.flatnonzero(suits_levels(ways.survey, ways.counts)).tolist():
            part, old = ways.all[place], results[place]
            room = old.size + int(spare / part.prepared.copies)
            if old.error and room >= _LEVELS_FROM:
                ways.groups[bisect(ways.firsts, place) - 1].close()
                old.error = true_error(part, old)
                if (new := Levels(part).within(room, old.error)) and new.error < old.error:
                    results[place], spare = (
                        new,
                        spare - (new.size - old.size) * part.prepared.copies,
                    )
        return spare

    def _top_up(self, control: Control, plans: list[Plan], room: int, slack: float) -> None:
        """The tensors with the most error go first."""
        ways, results = self._ways, control.results
        errors = self._goal(ways).weights(ways.parts) * [one.error for one in results]
        order = sorted(range(len(plans)), key=lambda n: -errors[self._places[n]].sum())
        spare = room - sum(map(size_of, plans, self._tensors))
        for n in order:
            old, prepared, places = plans[n], self._tensors[n], self._places[n]
            if spare > slack and ways.live[places].any() and not results[places[0]].plan:
                plans[n] = topped_up(old, prepared, spare)
                spare -= size_of(plans[n], prepared) - size_of(old, prepared)

    def _subtract(self, control: Control, plans: list[Plan]) -> None:
        ways = self._ways
        tasks: list[Callable[[], list[float]]] = [
            partial(group.subtract, attempts, control.results[first : first + len(group.parts)])
            for group, attempts, first in zip(
                ways.groups, control.attempts, ways.firsts, strict=False
            )
        ]
        energies = [one for own in run_in_order(tasks, self._threads) for one in own]
        for plan, prepared, places in zip(plans, self._tensors, self._places, strict=True):
            plan.remainder = Remainder(prepared.entries.values, sum([energies[n] for n in places]))

    def _with_states(self, control: Control, plans: list[Plan]) -> list[Plan]:
        ways = self._ways
        if not self._tensors[0].context.needs_reconstruction:
            return plans
        history, curves, chosen = ways.history, ways.curves, control.chosen
        memory = _MEMORY * (chosen < ways.forecasts)
        for field, biases in (SIZE_BIAS, curves.size_biases), (ERROR_BIAS, curves.error_biases):
            history[:, field] += memory * (biases[chosen].clip(-1, 1) - history[:, field])
        unsent = np.array([one is UNSENT for one in control.results]) & ways.live
        history[:, WAITED] = (history[:, WAITED] + 1) * unsent
        bases = [basis for group in ways.groups for basis in group.bases]
        for plan, places in zip(plans, self._places, strict=True):
            if len(places) == 1:
                plan.state = WarmStart(bases[places[0]], history[places[0] : places[0] + 1])
            elif places:
                plan.state = WarmStart(joined([bases[n] for n in places]), history[places])
        return plans

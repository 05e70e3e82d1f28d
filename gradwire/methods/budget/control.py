"""Rate control: coding the parts so that their true total just meets an allowance.

Parts are coded once each, in a few waves. Before each wave, what is really left is allocated again
among the parts still to come, so misses are made up as they appear. A large matrix that could upset
the total is probed first. Only a miss at the end makes anything be coded again (`settling`).
"""

import math
from itertools import pairwise

import numpy as np

from ...tensors.dtypes import Array
from .allocate import at_errors
from .coded import UNSENT, Coded
from .curves import errors_of, log_odds
from .ledger import NEAR_POINTS, Ledger
from .parts import BATCHED_UP_TO
from .settling import settle

# The waves end at these shares of the allowance: fewer when an `Encoder`'s last message has
# corrected the forecasts.
_COLD_WAVE_ENDS, _WARM_WAVE_ENDS = (0.45, 0.8), (0.75,)
# A matrix is probed if it takes this share of what is left, and the residuals of those that are
# hold at most so many values, or one matrix.
_PROBED_FROM, _PROBED_VALUES = 0.1, 1 << 24
# It is probed again if its point then moves far, or its size by this many margins.
_PROBES, _TRUSTED_MOVE = 3, 1.0
# The last wave aims below what is left by this share of what it has only forecasts for.
_MARGIN = 0.03
# At high rates a few unused bytes are much error. They may be worth this share of it, or be so few.
_TOLERANCE, _LEAST_TOLERANCE = 0.04, 3
# With a cap on each part's error: the share of it that is aimed at, and that is good enough.
_AIM, _NEAR, _EACH_TRIES = 0.985, 0.93, 10


def plan(ledger: Ledger, allowance: float) -> float:
    """A first allocation, which also finds the parts whose exact ways are worth trying. Gives what
    it loses."""
    ways, places = ledger.ways, np.flatnonzero(ledger.ways.live)
    while places.size:
        choice = ledger.allocate(places, allowance)
        if not ways.add_exact(places, choice.ways, choice.points):
            return choice.total_lost
    return 0.0


def code_within(ledger: Ledger, allowance: float, enough: float, lost: float) -> bool:
    """After `plan`, which has said what is `lost`. Gives whether the results are within the
    allowance; they spend `enough` if they can."""
    waves, left = _waves(ledger), allowance
    if not ledger.goal.by_error:
        enough = max(enough, allowance - max(_TOLERANCE * lost * _rate(ledger), _LEAST_TOLERANCE))
    for number, wave in enumerate(waves):
        coming, last = np.sort(np.concatenate(waves[number:])), number + 1 == len(waves)
        unsure = float(ledger.planned[ledger.forecast(coming)].sum())
        margin = min(_MARGIN * unsure, (allowance - enough) / 3) if last else 0
        if number and not ledger.ways.is_warm:
            _expect(ledger, coming, allowance)
        if number or margin:
            ledger.allocate(coming, left - margin)
        if last or not ledger.ways.is_warm:
            _probe(ledger, wave, coming, left - margin, margin if last else math.inf)
        ledger.code(wave)
        left -= float(ledger.spent[wave].sum())
    return settle(ledger, allowance, enough)


def _rate(ledger: Ledger) -> float:
    """The bytes that a unit of error is worth, near the chosen points."""
    ways, places = ledger.ways, np.flatnonzero(ledger.chosen < ledger.ways.forecasts)
    points = (ledger.points[places] + [[-0.25], [0.25]]).clip(0, ways.curves.last)
    sizes, odds = ways.curves.at(ledger.chosen[places], points)
    amounts = ledger.goal.amounts(ways.parts.only(places), np.exp2(sizes), errors_of(odds))
    (more, fewer), (less, greater) = (one.sum(1).tolist() for one in amounts)
    return float((more - fewer) / (greater - less)) if greater > less else 1e300


def _waves(ledger: Ledger) -> list[Array]:
    """Small matrices cannot be probed, so they go first, and the costliest of them first. Then the
    large ones follow, the costliest last, since it can make up a miss with the least change."""
    ways, planned = ledger.ways, ledger.planned
    large = ways.counts > BATCHED_UP_TO
    order = np.lexsort((np.where(large, planned, -planned), large))
    order = order[ways.live[order]]
    totals = planned[order].cumsum()
    ends = np.multiply(_WARM_WAVE_ENDS if ways.is_warm else _COLD_WAVE_ENDS, totals[-1:].sum())
    edges = sorted({0, *totals.searchsorted(ends, "right").tolist(), len(order)})
    return [order[start:end] for start, end in pairwise(edges)]


def _expect(ledger: Ledger, coming: Array, allowance: float) -> None:
    places, sizes, errors = ledger.misses
    # Few bytes say little, and one wild miss says nothing of the others.
    weights = ledger.spent[places] / (ledger.spent[places].sum() + allowance / 5 + 1e-300)
    size_bias, error_bias = (float(weights @ one.clip(-0.2, 0.2)) for one in (sizes, errors))
    ledger.ways.expect(coming, size_bias, error_bias)


def _probe(ledger: Ledger, wave: Array, coming: Array, target: float, margin: float) -> None:
    ways, held = ledger.ways, ledger.forecast(wave)[::-1]
    costly = ledger.planned[held] > _PROBED_FROM * target
    if not (held := held[costly & (ways.counts[held] > BATCHED_UP_TO)]).size:
        return
    held = held[[view.is_range for view in ways.views_of(ledger.chosen[held])]]
    held = held[: max(ways.counts[held].cumsum().searchsorted(_PROBED_VALUES), 1)]
    if not held.size:
        return
    allowed, places = ways.parts.ways[coming], held
    allowed[coming.searchsorted(held)] = ledger.chosen[held, None]
    for _ in range(_PROBES):
        if not (places := ledger.probe(places)).size:
            break
        before = ledger.points[places]
        ledger.allocate(coming, target, allowed)
        near = np.abs(ledger.points[places] - before) < NEAR_POINTS
        moved = abs(float((ledger.planned[places] - ledger.spent[places]).sum()))
        if near.all() and moved <= _TRUSTED_MOVE * margin:
            break


def code_each_within(ledger: Ledger, error: float) -> bool:
    """For a cap on each part's relative error. Gives whether every part is within it."""
    ways, places = ledger.ways, np.flatnonzero(ledger.ways.live)
    aims, best = np.full(len(ways.all), error * _AIM), dict[int, Coded]()
    for attempt in range(_EACH_TRIES):
        if not places.size:
            break
        while True:
            choice = at_errors(ways.curves, ways.parts.only(places), log_odds(aims[places]))
            if not ways.add_exact(places, choice.ways, choice.points):
                break
        ledger.choose(places, choice)
        ledger.code(places)
        again = []
        for place in places.tolist():
            coded = ledger.results[place]
            if coded.error <= error and (place not in best or coded.size < best[place].size):
                best[place] = coded
            wasteful = coded.error < _NEAR * error and ledger.chosen[place] < ways.forecasts
            if place not in best or (wasteful and attempt < 2):
                again.append(place)
        places = np.array(again, np.intp)
        aims[places] *= 1 - 0.01 * attempt**2
    ledger.results = [best.get(place, UNSENT) for place in range(len(ways.all))]
    return len(best) == int(ways.live.sum())

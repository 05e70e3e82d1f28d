"""The allocator alone, on curves whose best allocation is known."""

import itertools

import numpy as np
import pytest
from samples import each

from gradwire.methods.budget.allocate import Goal, Parts, allocate, at_errors
from gradwire.methods.budget.curves import Curves, errors_of, log_odds, log_sizes

POINTS = np.arange(60.0)
SLOPE = 2 * np.log(2) / 12
SIZE, ERROR = Goal(False, False, 0, SLOPE), Goal(True, False, 0, SLOPE)
EQUAL = Goal(False, True, 0, SLOPE)


def gaussian(count, variance, fixed=0):
    """Sizes and relative errors at the limit for so many normal values, and the first log step."""
    origin = np.log2(variance) - 40
    errors = np.minimum(2.0 ** (origin + POINTS) / 12 / variance, 1 - 1e-6)
    return fixed + np.maximum(-count * np.log2(errors) / 16, 0.01), errors, origin


def point(size, error):
    return np.full(POINTS.size, float(size)), np.full(POINTS.size, float(error)), 0


def problem(ways, energies, copies=None, waited=None):
    """`ways` has a list of curves for each part."""
    sizes, errors, origins = map(np.array, zip(point(0, 1), *itertools.chain(*ways), strict=True))
    table, numbers = np.zeros((len(ways), 1 + max(map(len, ways))), np.int64), itertools.count(1)
    for row, own in zip(table, ways, strict=True):
        row[1 : 1 + len(own)] = [next(numbers) for _ in own]
    ones = np.ones(len(ways))
    parts = Parts(table, np.log2(energies), ones * (copies or 1), ones * (waited or 0))
    return Curves(log_sizes(sizes), log_odds(errors), origins), parts


def relative_errors(curves, choice):
    return errors_of(curves.at(choice.ways, choice.points)[1])


COUNTS, VARIANCES = np.array([8000, 1000, 4000, 500]), np.array([1, 300, 0.02, 1e-9])
NORMAL = [[gaussian(*one)] for one in zip(COUNTS, VARIANCES, strict=True)], COUNTS * VARIANCES


@each("level", [1e-4, 0.01, 0.2, 20])
def test_normal_values_get_reverse_water_filling(level):
    best = np.minimum(level, VARIANCES)
    size, error = COUNTS @ np.log2(VARIANCES / best) / 16, COUNTS @ best
    curves, parts = problem(*NORMAL)
    choice = allocate(curves, parts, SIZE, size)
    assert 0.995 * size <= choice.total_spent <= size
    assert choice.total_lost == pytest.approx(error, rel=0.04)
    choice = allocate(curves, parts, ERROR, error)
    assert 0.99 * error <= choice.total_spent <= error
    assert choice.total_lost == pytest.approx(size, rel=0.02)


def random_problem(seed, count):
    rng = np.random.default_rng(seed)
    sizes, variances = rng.integers(50, 5000, count), 10.0 ** rng.uniform(-3, 3, count)
    ways = [
        [gaussian(n, v, 20), point(4 * n, 0), point(rng.integers(10, 200), rng.random())]
        for n, v in zip(sizes, variances, strict=True)
    ]
    return problem(ways, sizes * variances)


@each("seed", range(8))
@each("goal", [SIZE, EQUAL])
def test_the_total_fits_and_more_never_loses_much_more(seed, goal):
    curves, parts = random_problem(seed, 1 + seed)
    before = [x.copy() for x in (curves.sizes, curves.odds, curves.shifts, *parts)]
    least = np.inf
    for allowance in np.geomspace(300 if goal.equalize else 1, 2e5, 60):
        choice = allocate(curves, parts, goal, allowance, near=seed * 7.0 - 30)
        assert choice.total_spent == pytest.approx(choice.spent.sum())
        assert choice.total_spent <= allowance
        lost = choice.lost.max() if goal.equalize else choice.total_lost
        assert lost <= 1.05 * least + 1e-200
        least = min(least, lost)
    assert least < 1e-200
    after = curves.sizes, curves.odds, curves.shifts, *parts
    assert all(map(np.array_equal, before, after))


def test_among_points_alone_it_is_near_the_best_of_all_choices():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(60):
        sizes = np.sort(rng.integers(1, 100, (5, 3)), 1)
        errors, energies = -np.sort(-rng.random((5, 3))), rng.lognormal(0, 1, 5)
        ways = [list(map(point, *own)) for own in zip(sizes, errors, strict=True)]
        options = [[(0, 1), *zip(*own, strict=True)] for own in zip(sizes, errors, strict=True)]
        totals = np.array(list(itertools.product(*options)))
        least = (totals[totals[:, :, 0].sum(1) <= 150, :, 1] @ energies).min()
        ratios.append(allocate(*problem(ways, energies), SIZE, 150.5).total_lost / least)
    # This is a knapsack, and a choice by price can miss the best one.
    assert min(ratios) > 0.9999 and np.median(ratios) < 1.001 and np.mean(ratios) < 1.03


def test_a_lone_part_takes_its_best_way_even_off_the_convex_hull():
    curves, parts = problem([[point(60, 0.7), point(100, 0)]], [1.0])
    assert relative_errors(curves, allocate(curves, parts, SIZE, 80)) == pytest.approx([0.7])


def test_a_tied_part_is_paid_for_under_each_name():
    curves, parts = problem([[gaussian(1000, 1)]] * 2, [1000, 1000], copies=[1, 3])
    choice = allocate(curves, parts, SIZE, 1000)
    assert choice.spent == pytest.approx([250, 750], rel=0.01)


def test_equalize_gives_one_relative_error_and_a_scalar_its_bytes():
    curves, parts = problem([*NORMAL[0], [point(9, 0)]], [*NORMAL[1], 1e-30])
    errors = relative_errors(curves, allocate(curves, parts, EQUAL, 900))
    assert errors[:4] == pytest.approx([2 ** (-16 * 891 / COUNTS.sum())] * 4, rel=0.03)
    assert errors[4] < 1e-200


def test_when_not_all_fit_those_that_have_waited_longest_go_first():
    ways = [[point(size, 0)] for size in (10, 20, 30, 500, 40)]
    for waited, sent in (
        ([0] * 5, [0, 1, 2]),
        ([0, 0, 0, 9, 1], [0, 4]),
        ([0, 0, 2, 0, 1], [0, 1, 2]),
    ):
        choice = allocate(*problem(ways, [1.0] * 5, waited=waited), EQUAL, 65)
        assert np.flatnonzero(choice.spent).tolist() == sent


def test_each_part_can_be_given_an_error_of_its_own():
    curves, parts = problem(*NORMAL)
    wanted = np.array([0.25, 0.01, 1e-4, 0.06])
    assert relative_errors(curves, at_errors(curves, parts, log_odds(wanted))) == pytest.approx(
        wanted
    )


def test_a_tilted_curve_keeps_its_pivot_and_takes_the_slope_that_was_found():
    curves, _ = problem(*NORMAL)
    rows, points = np.array([1, 1]), np.array([30.3, 30.8])
    pivot, other = curves.at(rows, points)[0]
    curves.tilt(rows[:1], points[:1], np.array([pivot - 0.1]), np.array([pivot + 0.1]))
    assert curves.at(rows, points)[0] == pytest.approx([pivot, pivot + 2 * (other - pivot)])

"""The ways of coding a part that have no step: as it is, in a narrower float, or as its few
distinct values. They cost as much to try as to use, so they are tried only where they may win."""

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import BY_NAME, F32, F64, U8, UNSIGNED, Array, narrow, widen
from ..entries import Entries
from ..plan import NoRounding, Rounding
from ..prepared import Prepared
from ..segments import cut
from .coded import Coded, as_bytes, size_of, true_error, written
from .levels import LEVELS_FROM, Levels, Table, as_multiples
from .parts import Part

# Up to this many values, a grid's fixed fields may cost more than the values themselves.
TINY = 32
# With so few distinct values a grid sends all of them or none. So these many shares of the exact
# size are ways too.
VERY_FEW, _SHARES = 4, 8
# Leaving zeros out is tried from this share of them on, and keeping them down to this share of
# others.
_ZERO_SHARE, _MOSTLY_ZERO = 1 / 6, 1 / 20
_NARROWER = [BY_NAME[name] for name in ("float16", "bfloat16")]


def exact_plan(prepared: Prepared) -> Coded:
    """For a whole tensor."""
    plan, empty = written(prepared.exact(), prepared), prepared.plan([], sparse=True)
    size = -((size_of(empty, prepared) - size_of(plan, prepared)) // prepared.copies)
    return Coded(((), (), ()), size, 0.0, plan)


def exact_ways(part: Part, distinct: float) -> list[Coded]:
    """`distinct` is how many values a survey told apart."""
    prepared, dtype, values = part.prepared, part.dtype, widen(part.values)
    ways = [exact_plan(prepared)] if part.count == 1 else []
    if part.size <= 2 and ways:
        return ways
    sets, nonzeros = [Entries(values, part.positions)], np.count_nonzero(values)
    if nonzeros <= (1 - _ZERO_SHARE) * part.size:
        places = np.flatnonzero(values)
        where = places + part.start if part.positions is None else part.positions[places]
        sets = [*sets * bool(nonzeros > _MOSTLY_ZERO * part.size), Entries(values[places], where)]
    for entries in sets:
        own: list[tuple[Array, Rounding]] = []
        if part.count > 1 or entries.values is not values:
            own.append((narrow(entries.values, dtype), NoRounding()))
        own += [(one, NoRounding()) for one in _narrowed(entries.values, dtype.size)]
        if distinct <= native.MOST_DISTINCT:
            own += _few_values(entries.values)
        ways += [
            _measured(part, Entries(one, entries.positions), rounding) for one, rounding in own
        ]
    if distinct <= VERY_FEW and part.size >= LEVELS_FROM and nonzeros > _MOSTLY_ZERO * part.size:
        levels, least = Levels(part), min([one.size for one in ways])
        ways += filter(None, [levels.within(least * n // _SHARES, 1) for n in range(1, _SHARES)])
    return ways


def _measured(part: Part, entries: Entries, rounding: Rounding) -> Coded:
    context = part.prepared.context
    plans = cut(0, entries, rounding, context, 1 << 19, alone=part.count == 1)
    for plan in plans if entries.positions is None else ():
        plan.start += part.start
    coded = Coded.of(part, ((), (), as_bytes(plans, part.prepared)), 1.0)
    coded.error = true_error(part, coded)
    return coded


def _narrowed(values: Array, size: int) -> list[Array]:
    """A grid is as good as these, but for its fixed fields, for going no finer than float32, and
    for being inexact."""
    with np.errstate(over="ignore"):
        single = values.astype(F32, copy=False)
    if not np.isfinite(single).all():
        return []
    halves = [narrow(single, one) for one in _NARROWER if size <= 2 or values.size <= TINY]
    return [single, *halves] if values.dtype == F64 else halves


def _few_values(values: Array) -> list[tuple[Array, Rounding]]:
    """Codes into a table; and if the values were quantized to multiples of a step, those, which
    need no table."""
    table = np.unique(values)
    if table.size > native.MOST_DISTINCT:
        return []
    codes = table.searchsorted(values).astype(U8)
    ways: list[tuple[Array, Rounding]] = [(codes, Table(table))]
    with np.errstate(all="ignore"):
        wide = table.astype(F64)
        # Narrow floats have rounded the larger values most, so the fit goes from zero outward.
        order = np.abs(wide).argsort()
        gaps = np.diff(np.sort(wide[order[:8]]))
        step = gaps[gaps <= 1.5 * gaps.min()].mean() if table.size > 1 else np.nan
        for count in 8, 24, 72, table.size:
            levels = np.rint(wide[order[:count]] / step)
            step = wide[order[:count]] / (levels @ levels) @ levels
        levels = np.rint(wide / step)
        if not levels[-1] - levels[0] < 1 << 16 or not np.abs(levels).max() < 1 << 23:
            return ways
        # One of its neighbours may be the very step that they were made with.
        fitted = table.dtype.type(step)
        near = fitted.view(UNSIGNED[table.itemsize]) + np.arange(5, dtype=U8) - 2
        steps = near.view(table.dtype)
        misses = np.abs(levels.astype(table.dtype) * steps[:, None] - table).sum(1)
    if np.isfinite(misses).all():
        ways.append(as_multiples(codes, levels, steps[[misses.argmin()]]))
    return ways

"""What no step can do: sending tensors, or their worst entries, exactly.

This serves budgets near the lossless size, and data so regular that size jumps with the step.
"""

import numpy as np

from ...format.header import REPLACE, Header
from ...tensors.dtypes import F64, UNSIGNED, widen
from ..plan import NoRounding, Plan
from ..prepared import Prepared
from ..segments import cut
from .coded import Coded


def exactly(prepared: Prepared) -> Coded:
    return Coded(prepared, prepared.exact(), 0.0)


def might_fit_exactly(tensors: list[Prepared], allowance: int) -> bool:
    """Whether lossless is worth a try. A sample's distinct values give a low guess of its size."""
    size = 0.0
    for prepared in sorted(tensors, key=lambda one: -one.entries.values.size):
        values = prepared.entries.values
        sample = values[:: values.size // 128 | 1].view(UNSIGNED[values.itemsize]).tolist()
        if sample and size <= allowance:
            distinct = len(set(sample)) / len(sample)
            size += values.size * distinct * distinct * prepared.context.dtype.size / 4
    return size <= allowance


def topped_up(coded: Coded, unit: float, room: int) -> Coded:
    """The tensor with as many of its worst entries replaced as fit in `room` more bytes."""
    prepared, context = coded.prepared, coded.prepared.context
    wanted, decoded = (widen(x).astype(F64) / unit for x in coded.compared())
    misses = np.abs(wanted - decoded)
    worst = np.flatnonzero(misses)
    if not worst.size:
        return coded
    exact = exactly(prepared)
    if exact.size <= coded.size + room:
        return exact
    worst, elements = worst[np.argsort(-misses[worst], kind="stable")], prepared.elements()
    old = coded.header
    header = Header(old.dtype, old.shape, (*old.kinds, REPLACE), old.sparse, old.based)

    def with_worst(count: int) -> Coded:
        places = np.sort(worst[:count])
        patch = prepared.entries.subset(places, elements[places])
        layer = cut(len(old.kinds), patch, NoRounding(), context)
        return Coded(prepared, Plan(header, [*coded.segments, *layer]), coded.error)

    best, fits, too_many = coded, 0, worst.size + 1
    count = min(max(room // (context.dtype.size + 1), 1), worst.size)
    while fits < count < too_many and best.size < coded.size + 0.995 * room:
        trial = with_worst(count)
        if trial.size <= coded.size + room:
            best, fits = trial, count
        else:
            too_many = count
        count = min(2 * count, (fits + too_many) // 2)
    return best

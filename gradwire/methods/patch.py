"""Planning an exact difference in format 2: a patch, whose parts are made and checked apart."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..format.changes import Changes, Comparison, joined
from ..format.checks import LARGEST_ORDER, Checks, check_of, part_size
from ..format.header import OFFSET, REPLACE, Header
from ..format.patch import write_by_class
from ..tensors.arrays import Source
from ..tensors.device import Elements
from ..tensors.dtypes import BOOL, I64, UNSIGNED
from .context import Context
from .entries import Entries
from .exact import offset_codes
from .plan import NoRounding, Plan, SegmentPlan
from .segments import cut, encode_segment

PART = part_size(LARGEST_ORDER)
# A segment ends once it has this many changes, which keeps it within a record and the cache. Over a
# long range fewer will do, since they are enough to pay for its tables.
_MOST_CHANGES, _ENOUGH_CHANGES, _LONG_RANGE = 1 << 18, 1 << 16, 1 << 21
# From this share of changed elements on, sending the others too costs less than positions would.
_MOSTLY_CHANGED = 0.97


class PatchedPart(NamedTuple):
    segments: list[bytes]
    base_check: bytes
    result_check: bytes


def layer_kind(context: Context, replace: bool) -> int:
    return REPLACE if replace or context.dtype is BOOL or context.dtype.size > 8 else OFFSET


def part_tasks(
    context: Context, changed: Elements, base: Elements, kind: int
) -> list[Callable[[], PatchedPart]]:
    """Any thread may take one."""
    starts = range(0, context.size, PART)
    return [partial(_patch_part, context, changed, base, kind, start) for start in starts]


def plan_patch(context: Context, parts: Sequence[PatchedPart], kind: int) -> Plan:
    """A tensor that has not changed needs only the checks of its base."""
    segments = [segment for part in parts for segment in part.segments]
    results = b"".join([part.result_check for part in parts]) if segments else None
    checks = Checks(LARGEST_ORDER, b"".join([part.base_check for part in parts]), results)
    kinds = (kind,) if segments else ()
    return Plan(Header(context.dtype, context.shape, kinds, based=True, checks=checks), segments)


def plan_replacements(context: Context, source: Source) -> Plan:
    """Entries that replace those of a base which the sender has not shown, and so has no checks."""
    segments = cut(0, Entries(source.values, source.positions), NoRounding(), context)
    kinds = (REPLACE,) if segments else ()
    return Plan(Header(context.dtype, context.shape, kinds, based=True), segments)


def _patch_part(
    context: Context, changed: Elements, base: Elements, kind: int, origin: int
) -> PatchedPart:
    by_class = kind == OFFSET and context.index_encoding == "auto"
    end, segments, gain = min(origin + PART, context.size), [], 0
    comparison = Comparison(base, changed, origin, end, by_class)
    for start, stop, changes in _ranges(comparison, origin, end):
        gain += changes.gain(origin)
        if by_class:
            keys = comparison.keys[start - origin : stop - origin]
            segments.append(write_by_class(changes, keys, start, context.size, context.coder))
        else:
            segments.append(_write_listed(context, changes, changed, kind, start, stop))
    return PatchedPart(segments, check_of(comparison.total), check_of(comparison.total + gain))


def _ranges(comparison: Comparison, start: int, end: int) -> Iterator[tuple[int, int, Changes]]:
    """The range and the changes of each segment."""
    pieces, count = [], 0
    for stop, changes in comparison:
        pieces.append(changes)
        count += changes.new.size
        is_long = min(stop - start, 2 * (end - stop)) >= _LONG_RANGE
        if count and (stop == end or count >= (_ENOUGH_CHANGES if is_long else _MOST_CHANGES)):
            yield start, stop, joined(pieces)
            pieces, count, start = [], 0, stop


def _write_listed(
    context: Context, changes: Changes, changed: Elements, kind: int, start: int, stop: int
) -> bytes:
    _, offsets, old, values = changes
    assert offsets is not None and old is not None
    positions = offsets.astype(I64) + changes.start
    if kind == OFFSET:
        unsigned = UNSIGNED[old.itemsize]
        values = offset_codes(values.view(unsigned), old.view(unsigned))
    elif values.size >= _MOSTLY_CHANGED * (stop - start):
        return _written(
            SegmentPlan(0, start, stop - start, None, changed[start:stop], 0, NoRounding()), context
        )
    return _written(
        SegmentPlan(0, start, stop - start, positions, values, 0, NoRounding()), context
    )


def _written(plan: SegmentPlan, context: Context) -> bytes:
    return b"".join(encode_segment(plan, context).parts)

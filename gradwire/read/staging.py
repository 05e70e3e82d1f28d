"""What a message's tensors would change in their base: decoded and checked, with nothing written.

Memory follows the changes. Only a lossy difference is built whole, one tensor at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

import numpy as np

from ..errors import DecodeError
from ..format.base import Base, base_elements
from ..format.changes import Changes, Comparison
from ..format.checks import LARGEST_ORDER, Checks, check_of, part_size, total_of, wrong_result
from ..format.header import ADD, REPLACE
from ..format.parser import StoredTensor
from ..format.patch import changes_of
from ..format.segment import Segment
from ..format.wire.refusals import refuse
from ..tensors.device import Elements
from ..tensors.dtypes import I64, Array
from ..tensors.structure import Key
from ..threads import run_bundled
from .reconstruct import TensorDecoder, located

# How many elements a task reads, and the task.
_Task = tuple[int, Callable[[], list[Changes]]]
_STRETCH = part_size(LARGEST_ORDER)


def stage(
    tensors: Iterable[StoredTensor],
    base: Base | None,
    threads: int,
    in_one_go: bool = False,
) -> Iterator[tuple[StoredTensor, list[Changes]]]:
    """The changes, a part or a segment at a time, each with its tensor."""

    def run(
        tensor: StoredTensor, task: Callable[[], list[Changes]]
    ) -> tuple[StoredTensor, list[Changes]]:
        try:
            return tensor, [_to_keep(one, not in_one_go) for one in task()]
        except (DecodeError, MemoryError) as error:
            raise located(error, tensor) from error.__cause__

    tasks = (
        (size, partial(run, tensor, task))
        for tensor in tensors
        for size, task in _tasks(tensor, base, in_one_go)
    )
    return run_bundled(tasks, threads)


def stage_all(
    tensors: list[StoredTensor], base: Base | None, threads: int, in_one_go: bool = False
) -> dict[Key, list[Changes]]:
    """Changes that are written `in_one_go` need no way back, and may finish an earlier attempt."""
    changes: dict[Key, list[Changes]] = {tensor.key: [] for tensor in tensors}
    own = []
    for tensor in tensors:
        first = tensor.tied_to
        if (
            first is not None
            and first in changes
            and (not base or base.is_one_array(first, tensor.key))
        ):
            changes[tensor.key] = changes[first]
        else:
            own.append(tensor)
    for tensor, found in stage(own, base, threads, in_one_go):
        changes[tensor.key] += found
    return changes


def _to_keep(changes: Changes, keep_old: bool) -> Changes:
    """A whole range's old elements may be the base's own memory."""
    if changes.offsets is not None or changes.old is None:
        return changes
    return changes._replace(old=changes.old.copy() if keep_old else None)


def _tasks(tensor: StoredTensor, base: Base | None, resume: bool) -> Iterator[_Task]:
    header, checks = tensor.header, tensor.header.checks
    if base is None:
        yield header.size, partial(_without_base, tensor)
        return
    on_device = base.find_on_device(tensor.key, header.dtype, header.shape)
    elements = on_device or base_elements(base, tensor.key, header)
    if not header.based or len(header.kinds) > 1 or ADD in header.kinds:
        yield header.size, partial(_built_whole, tensor, base, elements)
    elif checks and checks.result is not None:
        yield from _patch_tasks(tensor, checks, elements, resume)
    else:
        if checks:
            yield from _base_tasks(checks, elements, 0, header.size)
        for segment in tensor.segments():
            yield segment.span, partial(_listed, segment, header.kinds[0], elements)


def _listed(segment: Segment, kind: int, base: Elements | None) -> list[Changes]:
    try:
        return [changes_of(segment, kind, base, segment.start)[0]]
    except DecodeError as error:
        raise error.at(None, segment.offset) from error.__cause__


def _base_tasks(checks: Checks, base: Elements, start: int, end: int) -> Iterator[_Task]:
    """For parts that only need their base checked."""

    def check(start: int, end: int) -> list[Changes]:
        checks.check_base(base, start, end)
        numbers = range(start // checks.part_size, -(-end // checks.part_size))
        own = slice(4 * numbers.start, 4 * numbers.stop)
        if checks.result and checks.result[own] != checks.base[own]:
            raise wrong_result(next(n for n in numbers if len(set(checks.of_part(n))) > 1))
        return []

    for at in range(start, end, _STRETCH):
        yield min(end - at, _STRETCH), partial(check, at, min(at + _STRETCH, end))


def _patch_tasks(
    tensor: StoredTensor, checks: Checks, base: Elements, resume: bool
) -> Iterator[_Task]:
    part, kind, done = checks.part_size, tensor.header.kinds[0], 0
    for number, segments in groupby(tensor.segments(), lambda one: one.start // part):
        yield from _base_tasks(checks, base, done, number * part)
        done = min((number + 1) * part, base.size)
        task = partial(_patched_part, list(segments), kind, checks, base, number, resume)
        yield done - number * part, task
    yield from _base_tasks(checks, base, done, base.size)


def _patched_part(
    segments: list[Segment], kind: int, checks: Checks, base: Elements, number: int, resume: bool
) -> list[Changes]:
    """The base is checked in the pass that finds the changes, so a fault waits for that check.
    With `resume`, a part that has its result already is no error, and has no changes."""
    origin = at = number * checks.part_size
    found, total, gain, fault = [], 0, 0, None
    for segment in segments:
        try:
            changes, own = changes_of(segment, kind, base, origin)
        except DecodeError as error:
            fault = error.at(None, segment.offset)
            break
        if own is not None:
            total += own + total_of(base, at, segment.start, origin)
            at = segment.start + segment.span
        gain += changes.gain(origin)
        found.append(_compact(changes, base, segment))
    total += total_of(base, at, min(origin + checks.part_size, base.size), origin)
    before, after = checks.of_part(number)
    if check_of(total) != before:
        if resume and check_of(total) == after:
            return []
        raise checks.wrong_base(number)
    if fault or check_of(total + gain) != after:
        raise fault or wrong_result(number)
    return found


def _compact(changes: Changes, base: Elements, segment: Segment) -> Changes:
    """The segment's whole range, where a list of its changes would take more memory."""
    size, start = changes.new.itemsize, segment.start
    if changes.offsets is None or changes.new.size * (4 + 2 * size) <= segment.span * 2 * size:
        return changes
    old = base[start : start + segment.span]
    new = old.copy()
    new[changes.offsets - (start - changes.start)] = changes.new
    return Changes(start, None, old, new)


def _built_whole(tensor: StoredTensor, base: Base, elements: Elements) -> list[Changes]:
    built: Array = TensorDecoder(tensor, base, True, 1).finish().ravel()
    found, old = [], elements[:]
    for start in range(0, built.size, _STRETCH):
        at = start
        for end, changes in Comparison(old, built, start, min(start + _STRETCH, built.size)):
            if 3 * changes.new.size > end - at:
                found.append(Changes(at, None, old[at:end], built[at:end].copy()))
            elif changes.new.size:
                found.append(changes)
            at = end
    return found


def _without_base(tensor: StoredTensor) -> list[Changes]:
    kinds = tensor.header.kinds
    if not tensor.header.based:
        return [Changes(0, None, None, TensorDecoder(tensor, None, True, 1).finish().ravel())]
    if set(kinds) - {REPLACE}:
        error = refuse("base-tensor", "the changes are relative to the base's values")
        raise error.advise("base", "pass its tensors' base as base=")
    found = [one for segment in tensor.segments() for one in _listed(segment, REPLACE, None)]
    if len(kinds) < 2 or not found:
        return found
    # Where layers meet, the last one's value stands.
    positions, values = listed(found)
    positions, last = np.unique(positions[::-1], return_index=True)
    return [Changes(0, positions, None, values[::-1][last])]


def listed(pieces: list[Changes]) -> tuple[Array, Array]:
    """The positions and new elements of one or more pieces, in memory of their own."""
    positions, values = [], []
    for piece in pieces:
        where, new = piece.where, piece.new
        if isinstance(where, slice):
            where = np.arange(where.start, where.stop, dtype=I64)
            if piece.old is not None:
                differs = new.view((np.void, new.itemsize)) != piece.old.view(
                    (np.void, new.itemsize)
                )
                where, new = where[differs], new[differs]
        positions.append(where)
        values.append(new)
    return np.concatenate(positions), np.concatenate(values)

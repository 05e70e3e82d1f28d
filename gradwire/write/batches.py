"""Finding the small tensors of a message that can be planned together, and planning them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..errors import NonFiniteError
from ..methods.batch import SMALL_VALUES, Batch
from ..methods.batching import plan_exact_batch, plan_lossy_batch
from ..tensors.dtypes import DType, widen
from .job import Feedback, Job

# A batch's values, and what is made of them, should stay in the cache.
_BATCH_VALUES = 1 << 17
# An exact codec's bytes are about as many as its input's, and a batch copies them several times.
# So its tensors count as this many times larger.
_EXACT_WEIGHT = 2
# A job and its plan take about as much memory as this many values.
_JOB_VALUES = 256
# Large tensors wait with the small ones between them, and may be copies.
_WAITING_VALUES = 1 << 22
# Fewer tensors are done sooner one by one.
_FEWEST = 2


def planned_in_batches(jobs: Iterable[Job], feedback: Feedback | None) -> Iterator[Job]:
    """The jobs in order. It reads a few ahead, and gives plans to those that suit a batch."""
    waiting: list[Job] = []
    groups: dict[tuple[int, DType], list[Job]] = defaultdict(list)
    batched = total = 0
    for job in jobs:
        waiting.append(job)
        source, codec = job.source, job.rule.codec
        size = source.size * _EXACT_WEIGHT if codec.is_exact else source.size
        total += size + _JOB_VALUES
        if (
            0 < size <= SMALL_VALUES
            and codec.takes_batches
            and source.positions is None
            and job.base is None
            and not job.is_patch
            and job.tied_to is None
            and job.context.first_name == job.context.name
        ):
            # A plug-in's stage need not be hashable.
            groups[id(codec), source.dtype].append(job)
            batched += size + _JOB_VALUES
        if not groups or batched >= _BATCH_VALUES or total >= _WAITING_VALUES:
            yield from _released(waiting, groups, feedback)
            batched = total = 0
    yield from _released(waiting, groups, feedback)


def _released(
    waiting: list[Job], groups: dict[tuple[int, DType], list[Job]], feedback: Feedback | None
) -> Iterator[Job]:
    """Empties both, and lets go of each job as it passes."""
    for group in groups.values():
        if len(group) >= _FEWEST:
            _plan(group, feedback)
    groups.clear()
    waiting.reverse()
    while waiting:
        yield waiting.pop()


def _plan(jobs: list[Job], feedback: Feedback | None) -> None:
    """A job that gets no plan goes alone, which is also how a fault finds its tensor's name."""
    batch = feedback.add_batch(jobs) if feedback else Batch.of([job.source.values for job in jobs])
    if not batch:
        return
    codec, contexts = jobs[0].rule.codec, [job.context for job in jobs]
    if codec.is_exact or not contexts[0].dtype.is_float:
        for job, exact in zip(jobs, plan_exact_batch(batch, contexts, codec.shrinks), strict=True):
            job.plan = exact
        return
    try:
        plans, sent = plan_lossy_batch(codec, Batch(widen(batch.values), batch.ends), contexts)
    except NonFiniteError:
        return
    for job, plan in zip(jobs, plans, strict=True):
        job.plan = plan
    if feedback and sent:
        feedback.subtract_batch(jobs, batch, sent)

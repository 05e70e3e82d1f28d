"""Planning the exact differences of a format 2 message, with threads across its tensors."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ..methods.patch import PatchedPart, layer_kind, part_tasks, plan_patch
from ..threads import run_bundled
from .job import Job


def planned_as_patches(jobs: Iterable[Job], replace: bool, threads: int) -> Iterator[Job]:
    """The jobs in order, with plans for those that are patches. With several threads it reads a few
    ahead. `replace` asks for new values in place of steps, which a receiver can use without a
    base."""
    parts: list[PatchedPart] = []
    for job, part in run_bundled(_tasks(jobs, replace), threads):
        if part:
            parts.append(part)
            continue
        if job.is_patch:
            job.plan, parts = plan_patch(job.context, parts, layer_kind(job.context, replace)), []
        yield job


def _tasks(
    jobs: Iterable[Job], replace: bool
) -> Iterator[tuple[int, Callable[[], tuple[Job, PatchedPart | None]]]]:
    """One for each part of a job, and then one that gives no part."""
    for job in jobs:
        size = job.source.size
        if job.is_patch:
            changed, base = job.on_device or (job.source.dense(), job.base)
            assert base is not None
            for task in part_tasks(job.context, changed, base, layer_kind(job.context, replace)):
                yield size, partial(_with_job, job, task)
        # A waiting job may hold a copy of its tensor, so its size bounds how far ahead is read.
        yield 0 if job.is_patch else size, partial(_with_job, job, lambda: None)


def _with_job(job: Job, task: Callable[[], PatchedPart | None]) -> tuple[Job, PatchedPart | None]:
    return job, task()

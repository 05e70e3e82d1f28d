"""One message being written: what `encode`, `Writer` and `Encoder` have in common."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any

from .._kernels import ieee
from ..errors import GradwireError, InputError
from ..format.base import Base
from ..format.framing import hold_tensor, segment_record, start_message, tensor_record
from ..format.segment import EncodedSegment, Segment
from ..format.wire.fields import varint
from ..format.wire.metadata import pack_metadata
from ..format.wire.records import HEADER_BYTES, Preamble, Unlinked, version_to_write
from ..methods.context import Context
from ..methods.plan import Plan, SegmentPlan
from ..methods.rules import Rules
from ..methods.segments import encode_segment
from ..tensors.dtypes import Buffer
from ..tensors.inputs import read_tensor
from ..tensors.structure import MAPPING, Key, name_bytes
from ..threads import run_in_order, thread_count
from .batches import planned_in_batches
from .job import Feedback, Job
from .planning import plan_alone, plan_together, read_all
from .ties import Ties

# A record that lacks only its place in the message, and the segment that it holds.
Record = tuple[Unlinked, Segment | bytes | None]


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_seed(seed: int | None) -> int:
    if seed is None:
        return int.from_bytes(os.urandom(8), "little") >> 1
    if not _is_integer(seed):
        raise InputError(f"seed must be an integer or None, not {seed!r}")
    return int(seed)


def keeps_nonfinite(nonfinite: str) -> bool:
    if nonfinite not in ("raise", "keep"):
        raise InputError(f"nonfinite must be 'raise' or 'keep', not {nonfinite!r}")
    return nonfinite == "keep"


class MessageWriter:
    """A message being written. It checks its arguments at once, but writes nothing until
    `start`."""

    def __init__(
        self,
        structure: int,
        metadata: Mapping[str, Any] | None,
        seed: int | None,
        nonfinite: str,
        base: Any,
        version: int | None,
        threads: int | None,
        step: int = 0,
    ) -> None:
        if version is not None and not (_is_integer(version) and version >= 1):
            raise InputError(f"version must be a format version, from 1 up, not {version!r}")
        self._structure, self._seed = structure, b"%x %x " % (checked_seed(seed), step)
        self._preamble = Preamble(version_to_write(version), structure)
        self._keep_nonfinite, self._threads = keeps_nonfinite(nonfinite), thread_count(threads)
        self._metadata = None if metadata is None else pack_metadata(metadata)
        self._base = None if base is None else Base(base)
        self._digest = self._base.digest if self._base else None
        self.count = 0

    def start(self, write: Callable[[Buffer], Any]) -> None:
        self._chain = start_message(write, self._preamble, self._metadata, self._digest)

    def plans(
        self, items: Iterable[tuple[Key, Any]], rules: Rules, feedback: Feedback | None = None
    ) -> Iterator[tuple[Job, Plan]]:
        """Tensors are read a few at a time, and a lazy mapping's one at a time, unless a budget
        needs to see them together."""
        ties = Ties(items, self._base)
        jobs: Iterable[Job] = self._jobs(items, rules, ties, feedback)
        if rules.may_span:
            jobs = read_all(jobs) if ties.lazy else list(jobs)
            spanning = [job for job in jobs if job.rule.codec.spans_tensors]
            if feedback and not ties.lazy:
                feedback.add(spanning)
            plan_together(spanning, rules.only, self._framing(len(jobs)))
        # A lazy mapping may give the next tensor in this one's memory.
        if not ties.lazy and not (rules.only and not rules.only.codec.takes_batches):
            jobs = planned_in_batches(jobs, feedback)
        for job in jobs:
            try:
                if feedback and not (job.plan or job.x):
                    feedback.add([job])
                plan, job.plan = job.plan or plan_alone(job), None
            except GradwireError as error:
                raise error.at(job.context.name) from error.__cause__
            yield job, plan

    def write(self, context: Context, plan: Plan) -> Sequence[Segment | bytes]:
        """Writes one tensor, perhaps only with the next. Gives its segments if they are needed."""
        segments: Any = plan.segments
        for segment in segments:
            if type(segment) is not bytes:
                return self.add(self.records(context, plan), context.needs_reconstruction)
        hold_tensor(self._chain, plan.header, context.number, _name(context), segments)
        self.count += 1
        return list(segments)

    def records(self, context: Context, plan: Plan) -> Iterator[Record]:
        """A tensor's records in order. Threads encode a few ahead."""
        try:
            if len(plan.segments) < 2:
                yield _record(context, plan, 0)
            else:
                tasks = [partial(_record, context, plan, n) for n in range(len(plan.segments))]
                yield from run_in_order(tasks, self._threads)
        except GradwireError as error:
            raise error.at(context.name) from error.__cause__

    def add(self, records: Iterable[Record], keep: bool = False) -> list[Segment | bytes]:
        """Writes one tensor. With `keep` it gives the segments, which otherwise go as they pass."""
        kept = []
        for record, segment in records:
            self._chain.add(record)
            if keep and segment:
                kept.append(segment)
        self.count += 1
        return kept

    def end(self) -> int:
        """Gives the size of the whole message."""
        self._chain.end(self.count)
        return self._chain.offset

    @ieee
    def write_all(
        self, write: Callable[[Buffer], Any], items: Iterable[tuple[Key, Any]], rules: Rules
    ) -> int:
        self.start(write)
        for job, plan in self.plans(items, rules):
            self.write(job.context, plan)
        rules.warn_unused()
        return self.end()

    def _jobs(
        self, items: Iterable[tuple[Key, Any]], rules: Rules, ties: Ties, feedback: Feedback | None
    ) -> Iterator[Job]:
        named, keeps = self._structure == MAPPING, bool(feedback and feedback.keeps_residuals)
        for number, (key, tensor) in enumerate(items, self.count):
            if named:
                # A subclass of str would get other random draws, and make a saved state unloadable.
                key = name_bytes(key).decode()
            source = read_tensor(key, tensor)
            dtype, shape = source.dtype, source.shape
            rule = rules.only or rules.find(key, shape, dtype.numpy)
            codec = rule.codec
            base = self._base.find(key, dtype, shape) if self._base else None
            lossy = dtype.is_float and not codec.is_exact
            # A list has no names, and `[x] * n` is a way to draw n times.
            first_name = (
                ties.first_name(key, tensor, source, base, codec) if named and lossy else key
            )
            fields = (
                key, first_name, number, dtype, shape, source.size, codec.index, codec.coder,
                self._keep_nonfinite, self._threads, self._seed, count(1),
                lossy and keeps, lossy and feedback is not None,
            )  # fmt: skip
            job = Job(rule, tuple.__new__(Context, fields), source, base)
            if feedback and ties.lazy:
                feedback.add([job])
            yield job

    def _framing(self, tensors: int) -> int:
        """The bytes that belong to no tensor, but for the end record's offset."""
        empty = start_message(len, self._preamble, self._metadata, self._digest)
        return empty.offset + HEADER_BYTES + len(varint(self.count + tensors))


def _record(context: Context, plan: Plan, place: int) -> Record:
    """The tensor's record at this place: its first holds the header too."""
    last = place >= len(plan.segments) - 1
    segment = plan.segments[place] if plan.segments else None
    encoded = encode_segment(segment, context) if isinstance(segment, SegmentPlan) else segment
    kept = encoded.segment if isinstance(encoded, EncodedSegment) else encoded
    if encoded and place:
        return segment_record(context.number, encoded, last), kept
    return tensor_record(plan.header, context.number, _name(context), encoded, last), kept


def _name(context: Context) -> bytes:
    return context.name.encode() if isinstance(context.name, str) else b""

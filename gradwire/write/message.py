"""One message being written: what `encode`, `Writer` and `Encoder` have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from .._kernels import NOTHING, ieee
from ..errors import CodecError, GradwireError, InputError
from ..format.base import Base, state_name
from ..format.checks import LARGEST_ORDER, Checks, checks_of, part_size
from ..format.framing import hold_tensor, segment_record, start_message, stored_size, tensor_record
from ..format.header import Header
from ..format.segment import EncodedSegment, Segment
from ..format.tree import write_tree
from ..format.wire.fields import varint
from ..format.wire.limits import Limits, limits_or_default
from ..format.wire.metadata import pack_metadata
from ..format.wire.records import HEADER_BYTES, ChainWriter, Preamble, Unlinked
from ..methods.context import Context
from ..methods.patch import plan_replacements
from ..methods.plan import Plan, SegmentPlan
from ..methods.rules import Rules
from ..methods.segments import encode_segment
from ..tensors.arrays import Source
from ..tensors.device import DeviceElements, Elements, is_on_device
from ..tensors.dtypes import Buffer
from ..tensors.frameworks import dtype_of
from ..tensors.inputs import read_tensor
from ..tensors.nested.tree import Tree, checked_tree
from ..tensors.structure import MAPPING, Key, name_bytes
from ..threads import run_in_order, thread_count
from .batches import planned_in_batches
from .demands import Demands
from .job import Feedback, Job
from .options import checked_seed, keeps_nonfinite, needs_version_2, version_for
from .patches import planned_as_patches
from .planning import plan_alone, plan_together, read_all
from .ties import Ties

# A record that lacks only its place in the message, and the segment that it holds.
Record = tuple[Unlinked, Segment | bytes | None]


class MessageWriter:
    """A message being written. It checks its arguments at once, but writes nothing until `start`.
    The `items` that it will hold, if they are known, decide its version where none is asked for."""

    def __init__(
        self,
        structure: int,
        metadata: Mapping[str, Any] | None,
        seed: int | None,
        nonfinite: str,
        base: Any,
        version: int | None,
        threads: int | None,
        *,
        step: int = 0,
        follows: str | bytes | None = None,
        items: Iterable[tuple[Key, Any]] = (),
        tree: Tree | None = None,
        limits: Limits | None = None,
    ) -> None:
        self._tree_names = None if tree is None else checked_tree(tree).names
        self._limits = limits_or_default(limits)
        self._state = state_name(follows)
        self._version = version_for(version, items, self._state is not None)
        self._structure, self._seed = structure, b"%x %x " % (checked_seed(seed), step)
        self._keep_nonfinite, self._threads = keeps_nonfinite(nonfinite), thread_count(threads)
        self._metadata = None if metadata is None else pack_metadata(metadata)
        written = write_tree(tree) if tree else None
        self._tree = written.data if written else b""
        self.demands = Demands(self._metadata, written)
        self._base = None if base is None else Base(base)
        self._digest = self._base.digest if self._base and self._version == 1 else None
        if self._base and self._base.version > self._version:
            if version is not None:
                raise needs_version_2("a dtype of the base")
            self._version, self._digest = self._base.version, None
        self._preamble = Preamble(self._version, structure)
        # By number: the plan of each shared tensor, whose segments an `Encoder` needs for its ties.
        self._shared: dict[int, Plan] = {}
        self.count = 0

    def start(self, write: Callable[[Buffer], Any]) -> None:
        self._chain = self._started(write)

    def _started(self, write: Callable[[Buffer], Any]) -> ChainWriter:
        first = self._metadata, self._digest, self._state, self._tree
        return start_message(write, self._preamble, *first)

    def plans(
        self, items: Iterable[tuple[Key, Any]], rules: Rules, feedback: Feedback | None = None
    ) -> Iterator[tuple[Job, Plan]]:
        """Tensors are read a few at a time, and a lazy mapping's one at a time, unless a budget
        needs to see them together."""
        ties = Ties(items, self._base, self._version > 1 and self._structure == MAPPING)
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
        if self._base and self._version > 1 and not (ties.lazy or feedback):
            jobs = planned_as_patches(jobs, self._state is not None, self._threads)
        for job in jobs:
            try:
                if feedback and not (job.plan or job.x):
                    feedback.add([job])
                plan, job.plan = job.plan or self._plan(job), None
                if self._version > 1:
                    plan = self._extended(job, plan, feedback is not None)
            except GradwireError as error:
                raise error.at(job.context.name) from error.__cause__
            yield job, plan

    def _plan(self, job: Job) -> Plan:
        if job.tied_to is not None:
            first = self._shared[job.tied_to]
            return Plan(first.header, first.segments)
        if job.is_patch:
            (planned,) = planned_as_patches([job], self._state is not None, self._threads)
            assert planned.plan
            return planned.plan
        if self._state and job.source.positions is not None:
            return plan_replacements(job.context, job.source)
        return plan_alone(job)

    def _extended(self, job: Job, plan: Plan, keep: bool) -> Plan:
        """With what format 2 adds to its header: the checks of its base, and that it is shared."""
        if job.tied_to is not None or not (job.shared or job.base is not None):
            return plan
        checks, segments = plan.header.checks, plan.segments
        if job.base is not None and not checks:
            checks = Checks(LARGEST_ORDER, checks_of(job.base, part_size(LARGEST_ORDER)))
        header = plan.header.extended(checks, job.shared)
        if job.shared:
            # Segments may be views of values that an Encoder overwrites before the tie comes.
            if keep := keep and job.context.needs_reconstruction:
                segments = [_as_bytes(one, job.context) for one in segments]
            self._shared[job.context.number] = Plan(header, segments if keep else ())
        return Plan(header, segments, plan.state, plan.remainder)

    def write(self, job: Job, plan: Plan) -> Sequence[Segment | bytes]:
        """Writes one tensor, perhaps only with the next. Gives its segments if they are needed."""
        start, segments = self._chain.offset, self._write(job, plan)
        self.demands.add(job, self._chain.offset - start)
        return segments

    def _write(self, job: Job, plan: Plan) -> Sequence[Segment | bytes]:
        context, header = job.context, plan.header
        segments: Any = plan.segments
        for segment in segments:
            if type(segment) is not bytes:
                return self.add(self.records(context, plan), context.needs_reconstruction)
        if job.tied_to is None:
            hold_tensor(self._chain, header, context.number, _name(context), segments)
        else:
            hold_tensor(self._chain, _tie(context, job.tied_to), context.number, _name(context), ())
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
        if self._tree_names and self.count < len(self._tree_names):
            raise InputError("a tensor of the tree was not given").at(self._tree_names[self.count])
        self.demands.warn_beyond(self._limits, self.count)
        self._chain.end(self.count)
        return self._chain.offset

    @ieee
    def write_all(
        self, write: Callable[[Buffer], Any], items: Iterable[tuple[Key, Any]], rules: Rules
    ) -> int:
        self.start(write)
        for job, plan in self.plans(items, rules):
            self.write(job, plan)
        rules.warn_unused()
        return self.end()

    def _jobs(
        self, items: Iterable[tuple[Key, Any]], rules: Rules, ties: Ties, feedback: Feedback | None
    ) -> Iterator[Job]:
        named, keeps = self._structure == MAPPING, bool(feedback and feedback.keeps_residuals)
        exact = rules.only is not None and rules.only.codec.is_exact
        on_devices = exact and self._base is not None and self._version > 1 and not feedback
        for number, (key, tensor) in enumerate(items, self.count):
            if named:
                # A subclass of str would get other random draws, and make a saved state unloadable.
                key = name_bytes(key).decode()
            if self._tree_names is not None and self._tree_names[number : number + 1] != (key,):
                raise InputError("a tensor is not the next one of the tree").at(key)
            pair = self._on_device(key, tensor) if on_devices else None
            source = _described(tensor) if pair else read_tensor(key, tensor)
            dtype, shape = source.dtype, source.shape
            if dtype.version > self._version:
                raise needs_version_2(f"the dtype {dtype.name}").at(key)
            rule = rules.only or rules.find(key, shape, dtype.numpy)
            codec = rule.codec
            base = self._base.find(key, dtype, shape) if self._base and not pair else None
            lossy = dtype.is_float and not codec.is_exact
            if lossy and self._state:
                raise CodecError(f"follows= sends exact values, which {codec} does not").at(key)
            if feedback and base is not None:
                source = Source(dtype, shape, source.dense())
            # A list has no names, and `[x] * n` is a way to draw n times.
            first_name = ties.first_name(key, tensor, source, codec) if named and lossy else key
            fields = (
                key, first_name, number, dtype, shape, source.size, codec.index, codec.coder,
                self._keep_nonfinite, self._threads, self._seed, count(1),
                lossy and keeps, lossy and feedback is not None,
            )  # fmt: skip
            job = Job(rule, tuple.__new__(Context, fields), source, base)
            if self._version > 1:
                job.on_device = pair
                # An exact step sends each name's own residual.
                if lossy or not (feedback and feedback.has_residual(key)):
                    ties.mark(job, tensor)
                job.is_patch = bool(self._base) and not lossy and job.tied_to is None
                job.extra_bytes = _extra_bytes(job)
            if feedback and ties.lazy:
                feedback.add([job])
            yield job

    def _on_device(self, key: Key, tensor: Any) -> tuple[Elements, Elements] | None:
        """A tensor and its base, if they can be compared where they are."""
        if not self._base or not is_on_device(tensor):
            return None
        base = self._base.find_on_device(key, dtype_of(tensor), tuple(tensor.shape))
        return (DeviceElements(tensor), base) if base and base.device == tensor.device else None

    def _framing(self, tensors: int) -> int:
        """The bytes that belong to no tensor, but for the end record's offset."""
        return self._started(len).offset + HEADER_BYTES + len(varint(self.count + tensors))


def _described(tensor: Any) -> Source:
    """With no values, which stay on their device."""
    source = Source(dtype_of(tensor), tuple(tensor.shape), NOTHING)
    source.size = tensor.numel()
    return source


def _tie(context: Context, earlier: int) -> Header:
    return Header(context.dtype, context.shape, (), tied_to=earlier)


def _extra_bytes(job: Job) -> int:
    context = job.context
    if job.tied_to is not None:
        return stored_size(_tie(context, job.tied_to), context.number, context.name, ())
    if job.base is None:
        return int(job.shared)
    return 1 + 4 * -(-context.size // part_size(LARGEST_ORDER))


def _as_bytes(segment: SegmentPlan | EncodedSegment | bytes, context: Context) -> bytes:
    return (
        segment if isinstance(segment, bytes) else b"".join(encode_segment(segment, context).parts)
    )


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

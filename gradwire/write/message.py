"""One message being written: what `encode`, `Writer` and `Encoder` have in common."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from .._kernels import ieee
from ..errors import GradwireError, InputError
from ..format.base import Base
from ..format.framing import start_message, tensor_records
from ..format.segment import Segment
from ..format.wire.fields import varint
from ..format.wire.metadata import pack_metadata
from ..format.wire.records import HEADER_BYTES, Preamble, Unlinked, version_to_write
from ..methods.codec import Codec
from ..methods.context import Context, Entries, Plan
from ..methods.exact import Raw, plan_exact
from ..methods.pipeline import plan_stages
from ..methods.prepared import Prepared
from ..methods.rules import Rule, Rules, spans
from ..methods.stage import Layered
from ..tensors.dtypes import Buffer
from ..tensors.inputs import read_tensor
from ..tensors.structure import MAPPING, Key, name_bytes
from ..threads import thread_count
from .ties import Ties, checksums

# Gives an Encoder the chance to add its residual to a tensor, before the tensor is planned.
Carry = Callable[[Context, Codec], Entries | None]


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


class Composer:
    """Checks its arguments at once, and writes nothing until `start`."""

    def __init__(
        self,
        structure: int,
        *,
        metadata: Mapping[str, Any] | None,
        seed: int | None,
        nonfinite: str,
        threads: int | None,
        base: Any = None,
        version: int | None = None,
        step: int = 0,
    ) -> None:
        if version is not None and not (_is_integer(version) and version >= 1):
            raise InputError(f"version must be a format version, from 1 up, not {version!r}")
        self._structure, self._seed = structure, b"%x %x " % (checked_seed(seed), step)
        self._preamble = Preamble(version_to_write(version), structure)
        self._keep, self._threads = keeps_nonfinite(nonfinite), thread_count(threads)
        self._metadata = None if metadata is None else pack_metadata(metadata)
        self._base = None if base is None else Base(base)
        self._digest = self._base.digest if self._base else None
        self.count = 0

    def start(self, write: Callable[[Buffer], Any]) -> None:
        self._chain = start_message(write, self._preamble, self._metadata, self._digest)

    def plans(
        self, items: Iterable[tuple[Key, Any]], rules: Rules, carry: Carry | None = None
    ) -> Iterator[tuple[Context, Plan]]:
        """Tensors are read one at a time, unless a budget needs to see them together."""
        ties = Ties(items, self._base)
        jobs = (self._job(*item, n, rules, ties, carry) for n, item in enumerate(items, self.count))
        planned: dict[int, Plan] = {}
        if rules.may_span:
            together = _unchanged(jobs) if ties.lazy else list(jobs)
            planned, jobs = self._plan_spans(together, rules), (job for job in together)
        for rule, context, carried in jobs:
            try:
                ready = context.number in planned
                yield (
                    context,
                    planned.pop(context.number) if ready else _plan(rule.codec, context, carried),
                )
            except GradwireError as error:
                raise error.at(context.name) from error.__cause__

    def records(
        self, context: Context, plan: Plan, made: dict[int, Segment] | None = None
    ) -> Iterator[Unlinked]:
        name = context.name.encode() if isinstance(context.name, str) else b""
        try:
            yield from tensor_records(
                plan.header, context.number, name, plan.makers, context.coder, self._threads, made
            )
        except GradwireError as error:
            raise error.at(context.name) from error.__cause__

    def add(self, records: Iterable[Unlinked]) -> None:
        for record in records:
            self._chain.add(record)
        self.count += 1

    def end(self) -> int:
        """Gives the size of the whole message."""
        self._chain.end(self.count)
        return self._chain.offset

    @ieee
    def write_all(
        self, write: Callable[[Buffer], Any], items: Iterable[tuple[Key, Any]], rules: Rules
    ) -> int:
        self.start(write)
        for context, plan in self.plans(items, rules):
            self.add(self.records(context, plan))
        rules.warn_unused()
        return self.end()

    def _job(
        self, key: Key, tensor: Any, number: int, rules: Rules, ties: Ties, carry: Carry | None
    ) -> "_Job":
        if self._structure == MAPPING:
            # A subclass of str would get other random draws, and make a saved state unloadable.
            key = name_bytes(key).decode()
        source = read_tensor(key, tensor)
        rule = rules.find(key, source.shape, source.dtype.numpy)
        codec = rule.codec
        context = Context(key, number, source, self._seed, self._keep, self._threads)
        context.index, context.coder = codec.index, codec.coder
        if self._base:
            context.base = self._base.find(key, source.dtype, source.shape)
        # A list has no names, and `[x] * n` is a way to draw n times.
        if self._structure == MAPPING and source.dtype.is_float and not codec.is_exact:
            context.first_name = ties.first_name(tensor, context, codec)
        return rule, context, carry(context, codec) if carry else None

    def _plan_spans(self, jobs: "list[_Job]", rules: Rules) -> dict[int, Plan]:
        """A budget codes a tied array once, and pays for it under each of its names."""
        # Even a message with no tensors is held to its budget.
        groups: dict[Rule, dict[Key, Prepared]] = {rules.only: {}} if rules.only else {}
        tied = {context.first_name for _, context, _ in jobs if context.first_name != context.name}
        for rule, context, carried in jobs:
            if not spans(rule.codec):
                continue
            group = groups.setdefault(rule, {})
            if first := group.get(context.first_name):
                first.tied.append(context)
                context.warm = first.context.warm
                continue
            if carried and context.first_name in tied:
                # Segments may be views of these, which an Encoder overwrites after the first name.
                carried = Entries(carried.values.copy(), carried.positions)
            try:
                group[context.first_name] = Prepared(context, carried)
            except GradwireError as error:
                raise error.at(context.name) from None
        planned: dict[int, Plan] = {}
        across: dict[Key, dict[Prepared, Plan]] = {}
        for rule, group in groups.items():
            method = rule.codec.quantizer
            assert isinstance(method, Layered)
            plans = method.plan(list(group.values()), self._framing(len(jobs)))
            for (name, prepared), plan in zip(group.items(), plans, strict=True):
                planned[prepared.context.number] = plan
                if name in tied:
                    # Its names may lie under several equal budgets.
                    found = across.setdefault(name, {})
                    found[prepared] = plan
                    common = method.safest(found) if len(found) > 1 else None
                    for one, own in found.items():
                        planned |= {c.number: common or own for c in (one.context, *one.tied)}
        return planned

    def _framing(self, tensors: int) -> int:
        """The bytes that belong to no tensor, but for the end record's offset."""
        empty = start_message(len, self._preamble, self._metadata, self._digest)
        return empty.offset + HEADER_BYTES + len(varint(self.count + tensors))


_Job = tuple[Rule, Context, Entries | None]


def _unchanged(jobs: Iterable[_Job]) -> list[_Job]:
    """A lazy mapping may read each tensor into one buffer, and so overwrite those before it."""
    read = [(job, checksums(job[1].source)) for job in jobs]
    for (_, context, _), before in read:
        # Error feedback has made a copy, and goes back to the tensor only for non-finite values.
        copied = context.feedback and context.watched and not context.keep
        if not copied and checksums(context.source) != before:
            raise InputError(
                "the mapping overwrote this tensor while giving a later one, and a budget or a "
                "rule function reads them all first: give copies"
            ).at(context.name)
    return [job for job, _ in read]


def _plan(codec: Codec, context: Context, carried: Entries | None) -> Plan:
    if codec.is_exact or not context.dtype.is_float:
        return plan_exact(context, shrink=not (codec.is_exact and isinstance(codec.quantizer, Raw)))
    prepared = Prepared(context, carried)
    if isinstance(codec.quantizer, Layered):
        return codec.quantizer.plan([prepared], 0)[0]
    return plan_stages(codec, prepared)

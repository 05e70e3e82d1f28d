"""From a message's tensors to their plans: alone, or together where a budget spans them."""

from collections import Counter
from collections.abc import Iterable

from ..errors import GradwireError, InputError
from ..methods.entries import Entries
from ..methods.exact import plan_exact
from ..methods.pipeline import plan_stages
from ..methods.plan import Plan
from ..methods.prepared import Prepared
from ..methods.rules import Rule
from ..methods.stage import Layered
from ..tensors.structure import Key
from .job import Job
from .ties import checksums


def plan_alone(job: Job) -> Plan:
    codec, context = job.rule.codec, job.context
    if codec.is_exact or not context.dtype.is_float:
        return plan_exact(context, job.source, job.base, codec.shrinks)
    prepared = Prepared(context, job.source, job.base, job.with_residual, job.state)
    if isinstance(codec.quantizer, Layered):
        return codec.quantizer.plan([prepared], 0)[0]
    return plan_stages(codec, prepared)


def plan_together(jobs: list[Job], only: Rule | None, framing: int) -> None:
    """Gives plans to tensors that are under budgets. `only` is the rule if there is just one.

    A budget codes a tied array once. In format 1 it pays for it under each of its names.
    """
    # Even a message with no tensors is held to its budget.
    groups: dict[Rule, dict[Key, Prepared]] = {only: {}} if only else {}
    extra_bytes = Counter[Rule]()
    for job in jobs:
        if job.extra_bytes:
            extra_bytes[job.rule] += job.extra_bytes
            groups.setdefault(job.rule, {})
    jobs = [job for job in jobs if job.tied_to is None]
    tied = {job.context.first_name for job in jobs if job.context.first_name != job.context.name}
    rule: Rule | None = None
    for job in jobs:
        context, entries = job.context, job.with_residual
        if job.rule is not rule:
            rule = job.rule
            group = groups.setdefault(rule, {})
        if tied and (first := group.get(context.first_name)):
            first.tied.append(context)
            continue
        if tied and entries and context.first_name in tied:
            # Segments may be views of these, which an Encoder overwrites after the first name.
            entries = Entries(entries.values.copy(), entries.positions)
        try:
            group[context.first_name] = Prepared(context, job.source, job.base, entries, job.state)
        except GradwireError as error:
            raise error.at(context.name) from None
    planned: dict[int, Plan] = {}
    across: dict[Key, dict[Prepared, Plan]] = {}
    for rule, group in groups.items():
        method = rule.codec.quantizer
        assert isinstance(method, Layered)
        plans = method.plan(list(group.values()), framing + extra_bytes[rule])
        for (name, prepared), plan in zip(group.items(), plans, strict=True):
            planned[prepared.context.number] = plan
            if name in tied:
                # Its names may lie under several equal budgets.
                found = across.setdefault(name, {})
                found[prepared] = plan
                common = method.safest(found) if len(found) > 1 else None
                for one, own in found.items():
                    chosen = Plan(common.header, common.segments, own.state) if common else own
                    planned |= {context.number: chosen for context in (one.context, *one.tied)}
    for job in jobs:
        job.plan = planned[job.context.number]


def read_all(jobs: Iterable[Job]) -> list[Job]:
    """A lazy mapping may read each tensor into one buffer, and so overwrite those before it."""
    read = [(job, checksums(job.source)) for job in jobs]
    for job, before in read:
        context = job.context
        # Error feedback has made a copy, and goes back to the tensor only for non-finite values.
        copied = context.feedback and context.needs_reconstruction and not context.keep_nonfinite
        if not copied and checksums(job.source) != before:
            raise InputError(
                "the mapping overwrote this tensor while giving a later one, and a budget or a "
                "rule function reads them all first: give copies"
            ).at(context.name)
    return [job for job, _ in read]

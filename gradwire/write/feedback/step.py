"""`Step`: the error feedback of one message, against a state that it does not change."""

import math
from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from ..._kernels import NOTHING, native
from ...format.segment import Segment
from ...methods.batch import Batch, ends_of
from ...methods.budget import Budget
from ...methods.budget.blending import surveyed_columns
from ...methods.entries import Entries
from ...methods.plan import MethodState, Plan
from ...tensors.arrays import Source
from ...tensors.dtypes import F64, Array, narrow, widen
from ...tensors.structure import Key
from ..job import Job
from .residual import Residual, Sum, add_up, covering, subtract_sent, sum_of
from .state import EncoderState, Totals

_UNREAD = Entries(NOTHING)


class Step:
    """Adds residuals before tensors are planned, and collects the next ones as they are written."""

    def __init__(self, state: EncoderState, keeps_residuals: bool, decay: float) -> None:
        self.keeps_residuals, self._state, self._decay = keeps_residuals, state, decay
        self._old = state.residuals if keeps_residuals else {}
        self.residuals: dict[Key, Residual] = {}
        self.warm: dict[Key, MethodState] = {}
        self.finite = True
        self._bytes_in, self._squared_input, self._squared_error = 0, 0.0, 0.0

    def has_residual(self, name: Key) -> bool:
        return name in self._old

    def add(self, jobs: list[Job]) -> None:
        sums: list[Sum] = []
        adding: list[Job] = []
        for job in jobs:
            context, source = job.context, job.source
            if residual := self._old.get(context.name):
                residual.check(context.name, source)
            if not source.dtype.is_float:
                continue
            job.state = self._state.warm.get(context.first_name)
            if context.feedback or residual:
                spare = self._state.spares.pop(context.name, None)
                sums.append(one := sum_of(source, residual, self._decay, spare))
                if one.x.positions is None and isinstance(job.rule.codec.quantizer, Budget):
                    one.columns = surveyed_columns(one.given, source.shape)
                adding.append(job)
            else:
                job.x = job.with_residual = Entries(widen(source.values), source.positions)
                job.energy = native.energy(job.x.values)
        if not adding:
            return
        add_up(sums, adding[0].context.threads)
        for job, one in zip(adding, sums, strict=True):
            job.x = job.with_residual = x = one.x
            job.energy, context = one.energy, job.context
            if context.first_name != context.name:
                self._follow_tie(job, x)
            elif not context.feedback:
                self._send_residual(job, x)

    def _follow_tie(self, job: Job, x: Entries) -> None:
        """Tied names send the same values, the first's. Each keeps what it has not sent."""
        first = sum_of(job.source, self._old.get(job.context.first_name), self._decay, None)
        add_up([first], job.context.threads)
        job.with_residual = first.x
        job.x = covering(x, job.with_residual, job.source)

    def _send_residual(self, job: Job, x: Entries) -> None:
        """A lossless step also sends what lossy ones have left."""
        job.context, dtype = job.context._replace(feedback=True), job.source.dtype
        if math.isfinite(job.energy) or np.isfinite(x.values).all():
            job.source = Source(dtype, job.source.shape, narrow(x.values, dtype), x.positions)

    def add_batch(self, jobs: list[Job]) -> Batch | None:
        if jobs[0].context.feedback:
            return self._with_residuals(jobs)
        if any(job.context.name in self._old for job in jobs):
            return None
        batch = Batch.of([job.source.values for job in jobs])
        if not jobs[0].context.dtype.is_float:
            return batch
        wide, energies = widen(batch.values), np.empty(len(jobs), F64)
        native.energy_of_each(wide, batch.ends, energies)
        if not np.isfinite(energies).all():
            return None
        # With no residual to keep, nothing reads the values again.
        for job, energy in zip(jobs, energies.tolist(), strict=True):
            job.x, job.energy, job.left = _UNREAD, energy, 0.0
        return Batch(wide, batch.ends) if jobs[0].context.needs_reconstruction else batch

    def _with_residuals(self, jobs: list[Job]) -> Batch | None:
        dtype, arrays = jobs[0].context.dtype, [job.source.values for job in jobs]
        names, ends = [job.context.name for job in jobs], ends_of(arrays)
        residuals = list(map(self._old.get, names))
        if any([residual.positions is not None for residual in residuals if residual]):
            return None
        flat = self._spare_for(names, int(ends[-1]), dtype.working)
        parts = [flat[start:end] for start, end in pairwise([0, *ends.tolist()])]
        if dtype.is_narrow:
            native.widen(np.concatenate(arrays), dtype.id, flat)
            arrays = parts
        # Residuals lie apart, and a call for each costs less than gathering them would.
        energies = []
        for job, name, residual, given, x in zip(
            jobs, names, residuals, arrays, parts, strict=True
        ):
            if residual:
                residual.check(name, job.source)
                energies.append(native.blend(residual.values, self._decay, given, x))
            else:
                energies.append(native.blend(given, 0.0, given, x))
        if not math.isfinite(sum(energies)):
            return None
        for job, x, energy in zip(jobs, parts, energies, strict=True):
            job.x, job.energy = Entries(x), energy
        return Batch(flat, ends)

    def _spare_for(self, names: list[Key], size: int, working: np.dtype[Any]) -> Array:
        """An earlier batch's array, if these tensors' spares are all of it; or else a new one."""
        spares = list(map(self._state.spares.pop, names, repeat(NOTHING)))
        whole = spares[0].base
        fits = isinstance(whole, np.ndarray) and whole.shape == (size,) and whole.dtype == working
        if fits and sum([spare.size for spare in spares if spare.base is whole]) == size:
            assert whole is not None
            return whole
        return np.empty(size, working)

    def subtract_batch(self, jobs: list[Job], x: Batch, sent: Batch) -> None:
        energies = np.array([job.energy for job in jobs], F64)
        where = (False, NOTHING) if sent.positions is None else (True, sent.positions)
        native.subtract_from_each(sent.values, sent.ends, *where, x.values, x.ends, energies)
        for job, left in zip(jobs, energies.tolist(), strict=True):
            job.left = left

    def settle(self, job: Job, plan: Plan, segments: Sequence[Segment | bytes]) -> None:
        """For a tensor that has been written."""
        context, x, left = job.context, job.x, job.left
        self._bytes_in += job.source.size * job.source.dtype.size
        if x is None:
            return
        if not math.isfinite(job.energy) and not np.isfinite(x.values).all():
            self.finite &= not (context.needs_reconstruction or context.feedback)
            return
        energy = job.energy
        if job.base is not None:
            energy = native.blend(widen(job.base), -1.0, x.values, np.empty_like(x.values))
        # A tied name's remainder is of the first name's values, and a difference's is not rounded.
        if plan.remainder and context.first_name == context.name and job.base is None:
            values, left = plan.remainder
            x = Entries(values, x.positions)
        elif left is None:
            left = subtract_sent(x, job, plan.header, segments)
        self._squared_input += energy if math.isfinite(energy) else job.energy
        self._squared_error += left
        if context.feedback:
            self.residuals[context.name] = Residual.of(x, job.source)
        if plan.state and plan.state.to_arrays():
            self.warm[context.name] = plan.state

    def totals(self, bytes_out: int) -> Totals:
        return Totals(1, self._bytes_in, bytes_out, self._squared_input, self._squared_error)

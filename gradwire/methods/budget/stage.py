"""The `budget` stage: its options, and the hard caps."""

import math
from dataclasses import dataclass

from ...errors import BudgetError, GradwireError
from ...format.wire.fields import varint
from ...format.wire.records import HEADER_BYTES
from ...tensors.dtypes import widen
from ..plan import Plan
from ..prepared import Prepared
from ..stage import Layered
from .coded import Coded
from .control import ENOUGH, Control
from .effort import EFFORTS
from .finishing import exactly, might_fit_exactly, topped_up
from .tensor import Tensor, magnitude


@dataclass(frozen=True, kw_only=True)
class Budget(Layered):
    """The least error within `bits` a value or `bytes` in all, or the least size within a relative
    squared `error`. `effort` is 0 to 3. `equalize` gives each tensor the same relative error."""

    name = "budget"
    spans_tensors = True
    bits: float | None = None
    bytes: int | None = None
    error: float | None = None
    effort: int = 1
    equalize: bool = False

    def __post_init__(self) -> None:
        self._one_of("bits", "bytes", "error")
        self._positive("bits")
        self._integer("bytes", 1)
        self._number("error", lambda error: 0 <= error <= 1, "from 0 to 1")
        self._integer("effort", 0, len(EFFORTS) - 1)
        self._choice("effort", *range(len(EFFORTS)))
        self._choice("equalize", True, False)

    @property
    def total_bytes(self) -> int | None:
        return self.bytes

    def plan(self, tensors: list[Prepared], framing: int) -> list[Plan]:
        floats = self._analysed([one for one in tensors if one.context.dtype.is_float])
        coded = {p.context.number: exactly(p) for p in tensors if not p.context.dtype.is_float}
        if self.error is None:
            fixed = framing + sum(one.size for one in coded.values())
            values = sum(p.context.size * p.copies for p in tensors)
            results = self._within_size(floats, fixed, values)
        else:
            groups = [[tensor] for tensor in floats] if self.equalize else [floats]
            results = [one for group in groups for one in self._within_error(group, self.error)]
        plans = {number: Plan(one.header, one.segments) for number, one in coded.items()}
        for tensor, one in zip(floats, results, strict=True):
            plans[tensor.prepared.context.number] = Plan(one.header, one.segments, tensor.state)
        return [plans[prepared.context.number] for prepared in tensors]

    def safest(self, plans: dict[Prepared, Plan]) -> Plan | None:
        def cost(prepared: Prepared, plan: Plan) -> float:
            coded = Coded(prepared, plan, 0.0)
            if self.error is None:
                return coded.size
            coded.measure(magnitude(widen(prepared.entries.values), exact=True)[1])
            return coded.error

        # Sizes depend a little on the tensor's number, so each allowance is asked for itself.
        own = {prepared: cost(prepared, plan) for prepared, plan in plans.items()}
        safe = (plan for plan in plans.values() if all(cost(p, plan) <= own[p] for p in own))
        return next(safe, None)

    def _analysed(self, floats: list[Prepared]) -> list[Tensor]:
        tensors = []
        for prepared in floats:
            try:
                tensors.append(Tensor(prepared, EFFORTS[self.effort], self.error is not None))
            except GradwireError as error:
                raise error.at(prepared.context.name) from None
        return tensors

    def _within_size(self, tensors: list[Tensor], fixed: int, values: int) -> list[Coded]:
        cap = self.bytes or int(min((self.bits or 0) * values / 8, 2.0**62))
        floats = [tensor.prepared for tensor in tensors]
        least = fixed + sum(tensor.empty.size for tensor in tensors)
        minimum = least + len(varint(max(least - HEADER_BYTES - len(varint(len(floats))), 0)))
        if minimum > cap:
            raise _too_small(cap, minimum, values)
        # The end record gives its own offset, which takes more bytes in a longer message.
        room = max(cap - len(varint(cap)), least) - fixed
        if might_fit_exactly(floats, room):
            results = [t.empty if t.silent else exactly(t.prepared) for t in tensors]
            if sum(one.size for one in results) <= room:
                return results
        results = [tensor.empty for tensor in tensors]
        busy = [place for place, tensor in enumerate(tensors) if not tensor.silent]
        if not busy:
            return results
        unit = max(tensors[place].unit for place in busy)
        control = Control([tensors[place] for place in busy], False, self.equalize, unit)
        for place, coded in zip(busy, control.run(room + fixed - least) or (), strict=False):
            results[place] = coded
        busy.sort(key=lambda place: -results[place].error * (tensors[place].unit / unit) ** 2)
        for place in busy:
            spare = room - sum(one.size for one in results)
            if spare + len(varint(cap)) <= (1 - ENOUGH) * cap:
                break
            results[place] = topped_up(results[place], tensors[place].unit, spare)
        return results

    def _within_error(self, tensors: list[Tensor], error: float) -> list[Coded]:
        floats = [tensor.prepared for tensor in tensors]
        busy = [tensor for tensor in tensors if not tensor.silent]
        if not busy or error == 1:
            return [tensor.empty for tensor in tensors]
        unit = max(tensor.unit for tensor in busy)
        # The margin covers any other order of summing the same squares.
        energy = math.fsum(t.energy * (t.unit / unit) ** 2 * t.prepared.copies for t in busy)
        allowance = error * (1 - 1e-6) * energy
        found = Control(busy, True, False, unit).run(allowance) if error else None
        results = found or [exactly(tensor.prepared) for tensor in busy]
        if found and might_fit_exactly(floats, sum(one.size for one in found)):
            results = [min(exactly(one.prepared), one, key=lambda c: c.size) for one in found]
        chosen = dict(zip(busy, results, strict=True))
        return [chosen.get(tensor, tensor.empty) for tensor in tensors]


def _too_small(cap: int, minimum: int, values: int) -> BudgetError:
    bits = f" (bits={math.ceil(8000 * minimum / values) / 1000:g})" if values else ""
    error = BudgetError(
        f"a budget of {cap} bytes is too small: the headers, and whatever must travel exactly, "
        f"take at least {minimum} bytes{bits}"
    )
    error.minimum = minimum
    return error

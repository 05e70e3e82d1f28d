"""The `budget` stage: its options, and the hard caps."""

import math
from dataclasses import dataclass

from ...errors import BudgetError
from ...format.wire.fields import varint
from ...format.wire.records import HEADER_BYTES
from ..plan import Plan
from ..prepared import Prepared
from ..stage import Layered
from .coded import size_of, written
from .effort import EFFORTS
from .finishing import error_of
from .message import ENOUGH, Message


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
        floats = [one for one in tensors if one.context.dtype.is_float and one.entries.values.size]
        plans = {
            one: one.plan([], sparse=True)
            if one.context.dtype.is_float
            else written(one.exact(), one)
            for one in tensors
        }
        values = sum([one.context.size * one.copies for one in tensors])
        rate = self.bits or 8 * (self.bytes or 0) / max(values, 1)
        message = Message(floats, EFFORTS[self.effort].at_rate(rate)) if floats else None
        found: list[Plan] = []
        if self.error is None:
            sizes = {one: size_of(plan, one) for one, plan in plans.items()}
            cap = self.bytes or int(min((self.bits or 0) * values / 8, 2.0**62))
            count = sum([one.context.dtype.is_float for one in tensors])
            least = framing + sum(sizes.values())
            minimum = least + len(varint(max(least - HEADER_BYTES - len(varint(count)), 0)))
            if minimum > cap:
                raise _too_small(cap, minimum, values)
            # The end record gives its own offset, which takes more bytes in a longer message.
            allowance = max(cap - len(varint(cap)) - least, 0)
            if message:
                own = sum([sizes[one] for one in floats])
                found = message.within_size(allowance, (1 - ENOUGH) * cap - 1, self.equalize, own)
        elif message and not self.error:
            found = message.exact()
        elif message and self.error < 1:
            found = message.within_error(self.error, self.equalize)
        plans.update(zip(floats, found, strict=False))
        return list(plans.values())

    def safest(self, plans: dict[Prepared, Plan]) -> Plan | None:
        cost = size_of if self.error is None else error_of
        # Sizes depend a little on the tensor's number, so each allowance is asked for itself.
        own = {prepared: cost(plan, prepared) for prepared, plan in plans.items()}
        safe = (plan for plan in plans.values() if all(cost(plan, p) <= own[p] for p in own))
        return next(safe, None)


def _too_small(cap: int, minimum: int, values: int) -> BudgetError:
    bits = f" (bits={math.ceil(8000 * minimum / values) / 1000:g})" if values else ""
    error = BudgetError(
        f"a budget of {cap} bytes is too small: the headers, and whatever must travel exactly, "
        f"take at least {minimum} bytes{bits}"
    )
    error.minimum = minimum
    return error

"""`Job`: one tensor on its way into a message, and what error feedback may do to it."""

from dataclasses import dataclass
from typing import Protocol

from ..methods.batch import Batch
from ..methods.context import Context
from ..methods.entries import Entries
from ..methods.plan import MethodState, Plan
from ..methods.rules import Rule
from ..tensors.arrays import Source
from ..tensors.device import Elements
from ..tensors.dtypes import Array
from ..tensors.structure import Key


@dataclass(slots=True)
class Job:
    rule: Rule
    context: Context
    source: Source
    base: Array | None
    # If it was made ahead of the tensor's turn, together with others.
    plan: Plan | None = None

    # In format 2: whether a later tensor may be tied to it, and the number of the earlier one to
    # which it is; what that and any checks add to a budget's bytes; and whether it is a patch.
    shared: bool = False
    tied_to: int | None = None
    extra_bytes: int = 0
    is_patch: bool = False
    # A patch's tensor and base, if they stay on a device. `source` then has no values.
    on_device: tuple[Elements, Elements] | None = None

    # An `Encoder` fills in the rest, for floats. These two go to the method.
    with_residual: Entries | None = None
    state: MethodState | None = None
    # Input plus residual, which becomes the next residual, and its sum of squares.
    x: Entries | None = None
    energy: float = 0.0
    # The sum of squares that is left, if what was sent has been taken off x already.
    left: float | None = None


class Feedback(Protocol):
    """An `Encoder`'s part in planning a message. Each job goes through `add` or `add_batch`."""

    # Whether residuals are kept, or only errors measured.
    keeps_residuals: bool

    def has_residual(self, name: Key) -> bool: ...

    def add(self, jobs: list[Job]) -> None:
        """Adds each one's residual."""

    def add_batch(self, jobs: list[Job]) -> Batch | None:
        """The same for small dense tensors of one codec and dtype, in one array: their values to
        code. None if they must go one by one."""

    def subtract_batch(self, jobs: list[Job], x: Batch, sent: Batch) -> None:
        """Takes what a decoder will get off what `add_batch` gave."""

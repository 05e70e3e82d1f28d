"""`Job`: one tensor on its way into a message, and what error feedback may do to it."""

from dataclasses import dataclass
from typing import Protocol

from ..methods.batch import Batch
from ..methods.context import Context
from ..methods.entries import Entries
from ..methods.plan import MethodState, Plan
from ..methods.rules import Rule
from ..tensors.arrays import Source
from ..tensors.dtypes import Array


@dataclass(slots=True)
class Job:
    rule: Rule
    context: Context
    source: Source
    base: Array | None
    # If it was made ahead of the tensor's turn, together with others.
    plan: Plan | None = None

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

    def add(self, jobs: list[Job]) -> None:
        """Adds each one's residual."""

    def add_batch(self, jobs: list[Job]) -> Batch | None:
        """The same for small dense tensors of one codec and dtype, in one array: their values to
        code. None if they must go one by one."""

    def subtract_batch(self, jobs: list[Job], x: Batch, sent: Batch) -> None:
        """Takes what a decoder will get off what `add_batch` gave."""

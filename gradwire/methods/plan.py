"""What a method decides for a tensor, as plain data. `segments.encode_segment` makes its bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..format.header import Header
from ..format.indices.seeded import Seeded
from ..format.segment import EncodedSegment
from ..format.values import Block, RawBlock
from ..tensors.dtypes import Array
from .context import Context

# Long enough to hide a segment's framing and tables, short enough for its codes to stay in cache.
SEGMENT_VALUES = 1 << 18


class Rounding(Protocol):
    """The parameters that a quantizer has chosen for a layer: a record, and never a closure."""

    def round(self, values: Array, offset: int, context: Context) -> Block:
        """The block for the layer's values from `offset` on. It may run on any thread."""


class NoRounding(NamedTuple):
    """`shrink` tries byte planes."""

    shrink: bool = True

    def round(self, values: Array, offset: int, context: Context) -> Block:
        return RawBlock(values, self.shrink)


@dataclass(slots=True)
class SegmentPlan:
    """The `values` of a range of a layer, which start at `offset` among all the layer's values.

    `positions` are None for every position of the range; with `skip_zeros`, for those whose value
    has a bit set. Those are found only when the segment is encoded, so they take no memory now.
    """

    layer: int
    start: int
    span: int
    positions: Array | Seeded | None
    values: Array
    offset: int
    rounding: Rounding
    skip_zeros: bool = False


# A method that must know sizes before it chooses, or that codes many tensors at once, has encoded
# its segments already. Plain bytes are a whole segment, from its head on, not marked as the last.
Layer = Sequence[SegmentPlan | EncodedSegment | bytes]


class Remainder(NamedTuple):
    """What a plan leaves of a tensor's entries: each less what a decoder will get for it, in the
    working type, and the sum of the squares of that.

    An `Encoder` needs it if `context.needs_reconstruction`, and otherwise decodes the segments to
    find it. Only with `context.feedback` does it read `values`, and keep them as its residual. Only
    then may they be the entries' own array, overwritten: without it, that is the caller's. They may
    be a part of one array for many tensors, but nothing else may go on using them.
    """

    values: Array
    energy: float


class MethodState(Protocol):
    """What a method remembers of a tensor, from one message of an `Encoder` to the next.

    A method may be given another's state, or a saved one, and takes what it can use of its arrays.
    """

    def to_arrays(self) -> Mapping[str, Any]:
        """Finite floats and arrays of them, under names that every later release must accept."""


@dataclass(slots=True)
class Plan:
    header: Header
    segments: Layer
    state: MethodState | None = None
    remainder: Remainder | None = None

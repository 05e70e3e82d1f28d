"""Section 6: segments."""

from collections.abc import Sequence
from dataclasses import dataclass

from .blocks import LOWRANK, RAW, STEPS, read_steps, read_values
from .exponent import Classes
from .fields import Body
from .limits import MAX_ENTRIES, Limits
from .positions import DENSE, EXPONENT, SEEDED, read_positions
from .refusals import require
from .tensors import ADD, OFFSET, Description


@dataclass(frozen=True)
class Segment:
    layer: int
    last: bool
    end: int  # One past the range.
    positions: Sequence[int] | Classes
    values: Sequence[float]  # Integers, unless the layer is `add`.


def read_segment(
    body: Body, tensor: Description, previous: Segment | None, version: int, limits: Limits
) -> Segment:
    head = body.u8()
    require(head & 0x30 == 0, "segment-flags")
    layer, whole, last = head & 0x0F, bool(head & 0x40), bool(head & 0x80)
    require(layer < len(tensor.layers), "segment-layer")
    kind = tensor.layers[layer]

    encoding = body.u8()
    require(encoding <= (EXPONENT if version >= 2 else SEEDED), "index-encoding")
    require(not (tensor.sparse and encoding == DENSE), "sparse-flag")
    block = body.u8()
    require(block <= (STEPS if version >= 2 else LOWRANK), "value-block")
    if block == STEPS:
        require(kind == OFFSET and tensor.extension.patch, "block-use")
    else:
        require(block == RAW or kind == ADD, "block-use")
    require((block == STEPS) == (encoding == EXPONENT), "block-use")
    require(block != LOWRANK or encoding == DENSE, "block-use")

    start, span = (0, tensor.d) if whole else (body.varint(), body.varint())
    require(span >= 1 and start + span <= tensor.d, "segment-range")
    if tensor.extension.patch:
        part = tensor.extension.part_size
        require(start // part == (start + span - 1) // part, "segment-range")
    if previous is not None:
        follows = layer == previous.layer and start >= previous.end
        require(layer > previous.layer or follows, "segment-order")
    count = span if encoding == DENSE else body.varint()
    require(1 <= count <= span and (count <= MAX_ENTRIES or block == LOWRANK), "segment-count")

    positions = read_positions(body, encoding, start, span, count)
    values: Sequence[float]
    if isinstance(positions, Classes):
        values = read_steps(body, positions.counts, tensor.dtype)
    else:
        values = read_values(body, block, count, kind, tensor.dtype, version, limits)
    return Segment(layer, last, start + span, positions, values)

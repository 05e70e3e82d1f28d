"""A segment: positions and a value block for one range of one layer."""

from dataclasses import dataclass

from ..tensors.dtypes import UNSIGNED, Buffer, DType
from .header import ADD, KIND_NAMES, REPLACE, Header
from .indices import DENSE, ENCODINGS
from .indices.positions import Positions
from .values import BLOCKS, Block
from .wire.fields import Cursor, varint
from .wire.limits import MAX_ENTRIES
from .wire.refusals import refuse

_LAYER, _UNASSIGNED, _WHOLE, _LAST = 0x0F, 0x30, 0x40, 0x80


@dataclass(slots=True)
class Segment:
    """`positions` is None where they are dense."""

    layer: int
    start: int
    span: int
    positions: Positions | None
    block: Block
    # Only a segment that was read knows whether it is its tensor's last, its offset in the
    # message, and the bytes of its positions and of its values.
    last: bool = False
    offset: int | None = None
    sizes: tuple[int, int] = (0, 0)


@dataclass(slots=True)
class EncodedSegment:
    """A segment and its bytes, not yet marked as the last or not."""

    segment: Segment
    parts: list[Buffer]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def finished(self, last: bool) -> list[Buffer]:
        return [as_last(bytes(self.parts[0])), *self.parts[1:]] if last else self.parts


def as_last(start: bytes) -> bytes:
    """The start of a segment, marked as its tensor's last."""
    return bytes((start[0] | _LAST,)) + start[1:]


def write_segment(
    segment: Segment, size: int, coder: str, index: list[Buffer] | None = None
) -> EncodedSegment:
    """For a tensor of `size` values. `index` is the positions' bytes, if they are at hand."""
    span, positions, block = segment.span, segment.positions, segment.block
    whole = span == size
    fields = bytes((segment.layer | _WHOLE * whole, positions.id if positions else DENSE, block.id))
    if not whole:
        fields += varint(segment.start) + varint(span)
    if not positions:
        return EncodedSegment(segment, [fields, *block.write(coder)])
    fields += varint(block.count)
    return EncodedSegment(
        segment, [fields, *(index or positions.write(coder)), *block.write(coder)]
    )


def read_segment(cursor: Cursor, header: Header) -> Segment:
    offset = cursor.origin + cursor.at
    head = cursor.u8("segment head")
    layer = head & _LAYER
    if head & _UNASSIGNED:
        raise cursor.unassigned("segment-flags", "segment flag", head & _UNASSIGNED)
    if layer >= len(header.kinds):
        raise refuse("segment-layer", f"a segment is for layer {layer} of {len(header.kinds)}")
    read_positions = cursor.id_of(ENCODINGS, "index encoding", "index-encoding")
    block_type = cursor.id_of(BLOCKS, "value block", "value-block")
    kind = header.kinds[layer]
    if read_positions is None and header.sparse:
        raise refuse("sparse-flag", "a sparse tensor has a dense segment")
    if (kind != ADD and not block_type.is_exact) or (read_positions and block_type.is_factored):
        raise refuse("block-use", f"a {block_type.name} block cannot serve this segment")

    start, span = 0, header.size
    if not head & _WHOLE:
        start, span = cursor.varint("start"), cursor.varint("span")
    if not span or start + span > header.size:
        raise refuse("segment-range", f"{span} values from {start} are not within {header.size}")
    count = cursor.varint("count") if read_positions else span
    if not 0 < count <= span or (count > MAX_ENTRIES and not block_type.is_factored):
        raise refuse("segment-count", f"a segment of span {span} cannot have {count} values")

    positions_at = cursor.at
    positions = read_positions(cursor, start, span, count) if read_positions else None
    values_at = cursor.at
    block = block_type.read(cursor, count, header.dtype.working)
    if block.dtype and not _can_store(kind, header.dtype, block.dtype):
        what = f"the {KIND_NAMES[kind]} layer of a {header.dtype.name} tensor"
        raise refuse("raw-dtype", f"{what} cannot hold {block.dtype.name}")
    sizes = values_at - positions_at, cursor.at - values_at
    return Segment(layer, start, span, positions, block, head >= _LAST, offset, sizes)


def _can_store(kind: int, dtype: DType, stored: DType) -> bool:
    if kind == REPLACE:
        return stored is dtype
    if kind == ADD:
        return stored.is_float and stored.size <= dtype.working.itemsize
    return bool(stored.numpy == UNSIGNED[dtype.size])

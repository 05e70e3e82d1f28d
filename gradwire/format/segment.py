"""A segment: positions and a value block for one range of one layer."""

from ..tensors.dtypes import UNSIGNED, Buffer, DType
from .header import ADD, KIND_NAMES, REPLACE, Header
from .indices import DENSE, ENCODINGS
from .indices.positions import Positions
from .values import BLOCKS, Block, LowRankBlock, RawBlock
from .wire.fields import Cursor, varint
from .wire.limits import MAX_ENTRIES
from .wire.refusals import refuse

_LAYER, _UNASSIGNED, _WHOLE, _LAST = 0x0F, 0x30, 0x40, 0x80


class Segment:
    """`positions` is None where they are dense. A segment that was read also knows whether it is
    the `last`, its `offset` in the message, and the `sizes` of its positions and values."""

    __slots__ = (
        "block",
        "last",
        "layer",
        "offset",
        "positions",
        "sizes",
        "span",
        "start",
        "written",
    )
    last: bool
    sizes: tuple[int, int]

    def __init__(
        self, layer: int, start: int, span: int, positions: Positions | None, block: Block
    ) -> None:
        self.layer, self.start, self.span = layer, start, span
        self.positions, self.block = positions, block
        self.offset: int | None = None
        # Kept by an encoder that had to know the size before it chose this segment.
        self.written: list[Buffer] | None = None

    def write(self, size: int, coder: str) -> list[Buffer]:
        """For a tensor of `size` values."""
        whole = self.span == size
        encoding = self.positions.id if self.positions else DENSE
        fields = bytes((self.layer | _WHOLE * whole, encoding, self.block.id))
        if not whole:
            fields += varint(self.start) + varint(self.span)
        if not self.positions:
            return [fields, *self.block.write(coder)]
        fields += varint(self.block.count)
        return [
            fields,
            *(self.positions.written or self.positions.write(coder)),
            *self.block.write(coder),
        ]


def marked_last(parts: list[Buffer]) -> list[Buffer]:
    return [bytes((parts[0][0] | _LAST,)) + parts[0][1:], *parts[1:]]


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
    if (kind != ADD and block_type is not RawBlock) or (
        read_positions and block_type is LowRankBlock
    ):
        raise refuse("block-use", f"a {block_type.name} block cannot serve this segment")

    start, span = 0, header.size
    if not head & _WHOLE:
        start, span = cursor.varint("start"), cursor.varint("span")
    if not span or start + span > header.size:
        raise refuse("segment-range", f"{span} values from {start} are not within {header.size}")
    count = cursor.varint("count") if read_positions else span
    if not 0 < count <= span or (count > MAX_ENTRIES and block_type is not LowRankBlock):
        raise refuse("segment-count", f"a segment of span {span} cannot have {count} values")

    positions_at = cursor.at
    positions = read_positions(cursor, start, span, count) if read_positions else None
    values_at = cursor.at
    block = block_type.read(cursor, count, header.dtype.working)
    if isinstance(block, RawBlock) and not _can_store(kind, header.dtype, block.dtype):
        what = f"the {KIND_NAMES[kind]} layer of a {header.dtype.name} tensor"
        raise refuse("raw-dtype", f"{what} cannot hold {block.dtype.name}")
    segment = Segment(layer, start, span, positions, block)
    segment.last, segment.offset = head >= _LAST, offset
    segment.sizes = values_at - positions_at, cursor.at - values_at
    return segment


def _can_store(kind: int, dtype: DType, stored: DType) -> bool:
    if kind == REPLACE:
        return stored is dtype
    if kind == ADD:
        return stored.is_float and stored.size <= dtype.working.itemsize
    return bool(stored.numpy == UNSIGNED[dtype.size])

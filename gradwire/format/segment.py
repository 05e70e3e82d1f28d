"""A segment: positions and a value block for one range of one layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from ..tensors.dtypes import DTYPES, UNSIGNED, Buffer, DType
from .header import ADD, KIND_NAMES, OFFSET, REPLACE, Header
from .indices import DENSE, ENCODINGS
from .indices.exponent import Exponent
from .indices.positions import Positions
from .values import BLOCKS, Block
from .values.steps import StepsBlock
from .wire.fields import Cursor, Fields, varint
from .wire.limits import MAX_ENTRIES
from .wire.refusals import refuse

_LAYER, _UNASSIGNED, _WHOLE, _LAST = 0x0F, 0x30, 0x40, 0x80

# Where a segment's own fields are among those that `parse_segment` gives. ORIGIN is its record's.
LAYER, START, SPAN, COUNT, ENCODING, LAST, KIND, BLOCK, ORIGIN, HEAD_AT = range(10)
# By id. Looking these up on a class takes as long as reading a field.
_POSITION_PARSERS = tuple(encoding.parse if encoding else None for encoding in ENCODINGS)
_BLOCK_PARSERS = tuple((block.parse, block.is_exact, block.is_factored) for block in BLOCKS)
# Version 2 added the last encoding and the last block, which go together.
_EXPONENT, _STEPS = Exponent.id, StepsBlock.id
_LAST_HEADS = [bytes((head | _LAST,)) for head in range(256)]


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
    return _LAST_HEADS[start[0]] + start[1:]


@lru_cache(maxsize=1024)
def whole_segment_fields(encoding: int, block: int, count: int) -> bytes:
    """What precedes the positions and the block, in a first layer's only segment."""
    return bytes((_WHOLE, encoding, block)) + (b"" if encoding == DENSE else varint(count))


def segment_fields(
    start: int, span: int, size: int, encoding: int, block: int, count: int
) -> bytes:
    """The same for any range of a tensor of `size` values."""
    if span == size:
        return whole_segment_fields(encoding, block, count)
    fields = bytes((0, encoding, block)) + varint(start) + varint(span)
    return fields if encoding == DENSE else fields + varint(count)


def in_layer(segment: bytes, layer: int) -> bytes:
    """A first layer's segment, moved to this layer."""
    return bytes((segment[0] | layer,)) + segment[1:] if layer else segment


def write_segment(
    segment: Segment, size: int, coder: str, index: list[Buffer] | None = None
) -> EncodedSegment:
    """For a tensor of `size` values. `index` is the positions' bytes, if they are at hand."""
    positions, block = segment.positions, segment.block
    encoding = positions.id if positions else DENSE
    fields = segment_fields(segment.start, segment.span, size, encoding, block.id, block.count)
    index = (index or positions.write(coder)) if positions else []
    return EncodedSegment(segment, [in_layer(fields, segment.layer), *index, *block.write(coder)])


def parse_segment(cursor: Cursor, header: Header) -> Fields:
    """The segment's own fields, then those of its positions, then those of its block."""
    head_at = cursor.at
    head = cursor.u8("segment head")
    layer = head & _LAYER
    if head & _UNASSIGNED:
        raise cursor.unassigned("segment-flags", "segment flag", head & _UNASSIGNED)
    if layer >= len(header.kinds):
        raise refuse("segment-layer", f"a segment is for layer {layer} of {len(header.kinds)}")
    if (encoding := cursor.u8("index encoding")) >= _EXPONENT and (
        encoding > _EXPONENT or cursor.version < 2
    ):
        raise cursor.unknown_id("index-encoding", "index encoding", encoding)
    if (block_id := cursor.u8("value block")) >= _STEPS and (
        block_id > _STEPS or cursor.version < 2
    ):
        raise cursor.unknown_id("value-block", "value block", block_id)
    parse_positions, kind = _POSITION_PARSERS[encoding], header.kinds[layer]
    parse_block, is_exact, is_factored = _BLOCK_PARSERS[block_id]
    if header.sparse and not parse_positions:
        raise refuse("sparse-flag", "a sparse tensor has a dense segment")
    if by_class := encoding == _EXPONENT or block_id == _STEPS:
        misused = (encoding, block_id, kind) != (_EXPONENT, _STEPS, OFFSET) or not header.is_patch
    else:
        misused = (kind != ADD and not is_exact) or (is_factored and parse_positions is not None)
    if misused:
        raise refuse("block-use", f"a {BLOCKS[block_id].name} block cannot serve this segment")

    start, span = 0, header.size
    if not head & _WHOLE:
        start, span = cursor.varint("start"), cursor.varint("span")
    if not span or start + span > header.size:
        raise refuse("segment-range", f"{span} values from {start} are not within {header.size}")
    checks = header.checks
    if checks and checks.result and start % checks.part_size + span > checks.part_size:
        raise refuse("segment-range", "a segment of a patch lies in more than one part")
    count = cursor.varint("count") if parse_positions else span
    if not 0 < count <= span or (count > MAX_ENTRIES and not is_factored):
        raise refuse("segment-count", f"a segment of span {span} cannot have {count} values")

    positions_at = cursor.at
    positions = parse_positions(cursor, span, count) if parse_positions else ()
    values_at = cursor.at
    if by_class:
        block = StepsBlock.parse_classes(cursor, Exponent.counts_in(positions), header.dtype.size)
    else:
        block = parse_block(cursor, count, header.dtype.working.itemsize)
    if is_exact and not _can_store(kind, header.dtype, DTYPES[block[0]]):
        what = f"the {KIND_NAMES[kind]} layer of a {header.dtype.name} tensor"
        raise refuse("raw-dtype", f"{what} cannot hold {DTYPES[block[0]].name}")
    own = (
        layer, start, span, count, encoding, head & _LAST, kind, block_id,
        cursor.origin, head_at, positions_at, values_at, cursor.at,
    )  # fmt: skip
    return own + positions + block


def load_segment(fields: Iterator[int], body: memoryview, header: Header) -> Segment:
    layer, start, span, count, encoding, last, _, block_id = islice(fields, 8)
    origin, head_at, positions_at, values_at, end = islice(fields, 5)
    positions_type = ENCODINGS[encoding]
    positions = positions_type.load(fields, body, start, span, count) if positions_type else None
    block = BLOCKS[block_id].load(fields, body, count, header.dtype.working)
    sizes = values_at - positions_at, end - values_at
    return Segment(layer, start, span, positions, block, bool(last), origin + head_at, sizes)


def read_segment(cursor: Cursor, header: Header) -> Segment:
    return load_segment(iter(parse_segment(cursor, header)), cursor.body, header)


def _can_store(kind: int, dtype: DType, stored: DType) -> bool:
    if kind == REPLACE:
        return stored is dtype
    if kind == ADD:
        return stored.is_float and stored.size <= dtype.working.itemsize
    return bool(stored.numpy == UNSIGNED[dtype.size])

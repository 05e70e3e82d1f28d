"""`inspect` and `annotate`: what a message holds and where its bytes went. No value is decoded."""

from dataclasses import InitVar, dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from ..format.base import state_text
from ..format.coders.stored import Stored
from ..format.header import KIND_NAMES
from ..format.parser import Parser, StoredTensor, as_bytes
from ..format.segment import Segment
from ..format.tree import StoredTree
from ..format.wire.fields import Cursor
from ..format.wire.limits import Limits, limits_or_default
from ..format.wire.metadata import unpack_metadata
from ..format.wire.records import HEADER_BYTES, HEADER_FIELDS, PREAMBLE_FIELDS, read_preamble
from ..tensors.dtypes import Buffer
from ..tensors.nested.tree import Tree
from ..tensors.structure import STRUCTURES, Key


@dataclass(frozen=True)
class LayerInfo:
    """One layer of a tensor. `entries` counts values; `rank` is a low-rank layer's, else None."""

    kind: str
    segments: int
    entries: int
    index_encodings: tuple[str, ...]
    value_blocks: tuple[str, ...]
    coders: tuple[str, ...]
    rank: int | None
    index_bytes: int
    value_bytes: int


@dataclass(frozen=True)
class TensorInfo:
    """One tensor. `name` is None outside a mapping. Its three counts of bytes add up to `size`.

    One that is `tied_to` an earlier name or number has no layers of its own. `checks` is None,
    "base" or "base and result".
    """

    name: str | None
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    based: bool
    transform: str | None
    layers: tuple[LayerInfo, ...]
    size: int
    header_bytes: int
    index_bytes: int
    value_bytes: int
    tied_to: Key | None = None
    checks: str | None = None


@dataclass(frozen=True)
class MessageInfo:
    """A message. `structure` is "tensor", "list" or "mapping". `base_digest` is in hex. `follows`
    is the state that it names. If it is `nested`, it has a `tree`."""

    version: int
    structure: str
    size: int
    base_digest: str | None
    tensors: tuple[TensorInfo, ...]
    raw_metadata: bytes | None = field(repr=False)
    follows: str | bytes | None = None
    nested: bool = False
    # Not a field, so that `dataclasses.asdict` gives only plain values.
    stored_tree: InitVar[StoredTree | None] = None

    def __post_init__(self, stored_tree: StoredTree | None) -> None:
        object.__setattr__(self, "_tree", stored_tree)

    @property
    def tree(self) -> Tree | None:
        """Of a nested structure, for `unflatten`. Like the metadata, it is parsed here."""
        stored: StoredTree | None = vars(self)["_tree"]
        if stored is None:
            return None
        return stored.read([n if x.name is None else x.name for n, x in enumerate(self.tensors)])

    @property
    def metadata(self) -> dict[str, Any]:
        """Empty if there is none. It is parsed here, so only this can fail for bad metadata."""
        return unpack_metadata(self.raw_metadata)


def _describe_layer(kind: int, segments: list[Segment]) -> LayerInfo:
    streams = [stream for segment in segments for stream in segment.block.streams()]
    streams += [stream for s in segments if s.positions for stream in s.positions.streams()]
    ranks = [s.block.rank for s in segments if s.block.rank]
    return LayerInfo(
        kind=KIND_NAMES[kind],
        segments=len(segments),
        entries=sum(segment.block.count for segment in segments),
        index_encodings=tuple(
            sorted({s.positions.name if s.positions else "dense" for s in segments})
        ),
        value_blocks=tuple(sorted({segment.block.name for segment in segments})),
        coders=tuple(sorted({stream.coder for stream in streams if isinstance(stream, Stored)})),
        rank=max(ranks, default=None),
        index_bytes=sum(segment.sizes[0] for segment in segments),
        value_bytes=sum(segment.sizes[1] for segment in segments),
    )


def _describe(tensor: StoredTensor) -> TensorInfo:
    header = tensor.header
    kinds, segments = (header.kinds, tensor.segments()) if tensor.tied_to is None else ((), ())
    by_layer = {layer: list(run) for layer, run in groupby(segments, lambda s: s.layer)}
    layers = tuple(_describe_layer(kind, by_layer.get(n, [])) for n, kind in enumerate(kinds))
    index_bytes = sum(layer.index_bytes for layer in layers)
    value_bytes = sum(layer.value_bytes for layer in layers)
    return TensorInfo(
        name=tensor.key if isinstance(tensor.key, str) else None,
        shape=header.shape,
        dtype=header.dtype.name,
        sparse=header.sparse,
        based=header.based,
        transform=str(header.transform) if header.transform else None,
        layers=layers,
        size=tensor.size,
        header_bytes=tensor.size - index_bytes - value_bytes,
        index_bytes=index_bytes,
        value_bytes=value_bytes,
        tied_to=tensor.tied_to,
        checks=("base and result" if header.is_patch else "base") if header.checks else None,
    )


def inspect(data: Buffer, *, limits: Limits | None = None) -> MessageInfo:
    """Checks checksums and layout. It needs no base and no plug-in, and ignores `max_bytes`."""
    view = as_bytes(data)
    parser = Parser(read_preamble(view), limits_or_default(limits), "nothing")
    tensors = tuple(map(_describe, parser.read_all(view)))
    digest = parser.digest.hex() if parser.digest else None
    name, follows = STRUCTURES[parser.structure], parser.state and state_text(parser.state)
    rest = parser.metadata, follows, parser.tree is not None, parser.tree
    return MessageInfo(parser.version, name, len(view), digest, tensors, *rest)


class Field(NamedTuple):
    """One field of a message. `value` is None for a run of bytes."""

    offset: int
    size: int
    name: str
    value: int | None


def annotate(data: Buffer, *, limits: Limits | None = None) -> list[Field]:
    """Every field of a message, in order. Together they cover each byte once."""
    view = as_bytes(data)
    fields: list[Field] = []

    def note(offset: int, layout: dict[str, int]) -> None:
        for name, size in layout.items():
            number = int.from_bytes(view[offset : offset + size], "little")
            fields.append(Field(offset, size, name, None if name == "magic" else number))
            offset += size

    class Tracing(Cursor):
        """A cursor that notes each field as the parser reads it."""

        def __init__(self, body: memoryview, origin: int, limits: Limits, version: int) -> None:
            super().__init__(body, origin, limits, version)
            note(origin - HEADER_BYTES, HEADER_FIELDS)

        def u8(self, field: str) -> int:
            value = super().u8(field)
            note(self.origin + self.at - 1, {field: 1})
            return value

        def varint(self, field: str) -> int:
            at, value = self.at, super().varint(field)
            fields.append(Field(self.origin + at, self.at - at, field, value))
            return value

        def skip(self, size: int, field: str) -> int:
            if size:
                fields.append(Field(self.origin + self.at, size, field, None))
            return super().skip(size, field)

        def take(self, size: int, field: str) -> memoryview:
            return self.body[self.skip(size, field) : self.at]

    note(0, PREAMBLE_FIELDS)
    limits = limits_or_default(limits)
    Parser(read_preamble(view), limits, "nothing", cursor_type=Tracing).read_all(view)
    return fields

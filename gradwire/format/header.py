"""What a tensor record says before its first segment."""

import math
from functools import lru_cache

from ..tensors.dtypes import BOOL, DTYPES, DType
from ..tensors.structure import MAPPING, Key
from .transforms import TRANSFORMS, StoredTransform
from .wire.fields import Cursor, varint
from .wire.refusals import refuse

REPLACE, ADD, OFFSET = KINDS = (0, 1, 2)
KIND_NAMES = ("replace", "add", "offset")
_SPARSE, _BASED, _TRANSFORMED, _UNASSIGNED = 1, 2, 4, 8

# In a tensor record, so many bytes from the dtype on come before any value.
_GUESS_FROM = 8
_LONGEST_KNOWN, _MOST_KNOWN = 32, 1024


class Header:
    """A tensor's header. `kinds` has each layer's kind, and `based` marks a difference."""

    __slots__ = ("based", "dtype", "kinds", "shape", "size", "sparse", "transform")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        kinds: tuple[int, ...],
        sparse: bool = False,
        based: bool = False,
        transform: StoredTransform | None = None,
    ) -> None:
        self.dtype, self.shape, self.size, self.kinds = dtype, shape, math.prod(shape), kinds
        self.sparse, self.based, self.transform = sparse, based, transform

    def write(self, number: int, name: bytes) -> bytes:
        flags = self.sparse | self.based << 1 | (self.transform is not None) << 2
        form = _form(self.dtype.id, self.shape, flags, self.kinds)
        fields = _number_and_length(number, len(name)) + name + form
        return fields + self.transform.write() if self.transform else fields


@lru_cache(maxsize=1024)
def _form(dtype: int, shape: tuple[int, ...], flags: int, kinds: tuple[int, ...]) -> bytes:
    layers = bytes((flags | len(kinds) << 4, *kinds))
    return b"".join((bytes((dtype, len(shape))), *map(varint, shape), layers))


@lru_cache(maxsize=4096)
def _number_and_length(number: int, length: int) -> bytes:
    return varint(number) + varint(length)


def read_key(cursor: Cursor, structure: int, number: int) -> Key:
    length = cursor.varint("name length")
    if structure != MAPPING:
        if length:
            raise refuse("name-unexpected", "a tensor has a name, but the message is no mapping")
        return number
    if length > cursor.limits.max_name_bytes:
        raise cursor.limits.exceeded("max_name_bytes", length)
    try:
        return str(cursor.take(length, "name"), "utf-8")
    except UnicodeDecodeError:
        raise refuse("name-utf8", "a tensor's name is not UTF-8") from None


class HeaderReader:
    """The headers of one message. A model has few distinct ones, and each is parsed only once."""

    __slots__ = ("_known", "_sizes")

    def __init__(self) -> None:
        self._known: dict[bytes, Header] = {}
        # From a header's first bytes, a guess at its size. No header is the start of another.
        self._sizes: dict[bytes, int] = {}

    def read(self, cursor: Cursor) -> Header:
        at = cursor.at
        ahead = cursor.body[at : at + _LONGEST_KNOWN].tobytes()
        start = ahead[:_GUESS_FROM]
        key = ahead[: self._sizes.get(start, 0)]
        if header := self._known.get(key):
            cursor.at = at + len(key)
            return header
        header = read_header(cursor)
        if (size := cursor.at - at) <= _LONGEST_KNOWN and len(self._known) < _MOST_KNOWN:
            self._sizes[start], self._known[ahead[:size]] = size, header
        return header


def read_header(cursor: Cursor) -> Header:
    limits = cursor.limits
    dtype = cursor.id_of(DTYPES, "dtype", "dtype")
    rank = cursor.u8("rank")
    if rank > limits.max_rank:
        raise limits.exceeded("max_rank", rank)
    shape = tuple([cursor.varint("dimension") for _ in range(rank)])
    if ((math.prod(shape) or math.prod(filter(None, shape))) * dtype.size) >> 63:
        raise refuse("shape-size", f"a tensor of shape {shape} is too large for any machine")
    flags = cursor.u8("tensor flags")
    if flags & _UNASSIGNED:
        raise cursor.unassigned("tensor-flags", "tensor flag", _UNASSIGNED)
    if flags >> 4 > limits.max_layers:
        raise limits.exceeded("max_layers", flags >> 4)
    if flags & _SPARSE and flags & (_BASED | _TRANSFORMED):
        raise refuse("sparse-flag", "a sparse tensor is based or transformed")
    kinds = tuple([cursor.id_of(KINDS, "layer kind", "layer-kind") for _ in range(flags >> 4)])
    adds = kinds.count(ADD)
    if adds and not (dtype.is_float and kinds[:adds].count(ADD) == adds):
        raise refuse("layer-use", "an add layer follows another kind, or is not in a float tensor")
    if OFFSET in kinds and (not flags & _BASED or dtype is BOOL or dtype.size > 8):
        raise refuse("layer-use", f"an offset layer has no base, or cannot serve {dtype.name}")
    transform = None
    if flags & _TRANSFORMED:
        if not adds:
            raise refuse("layer-use", "a transformed tensor has no add layer")
        transform = cursor.id_of(TRANSFORMS, "transform", "transform").read(cursor)
    return Header(dtype, shape, kinds, bool(flags & _SPARSE), bool(flags & _BASED), transform)

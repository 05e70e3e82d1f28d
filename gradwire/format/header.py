"""What a tensor record says before its first segment."""

import math
from functools import lru_cache

from ..tensors.dtypes import BOOL, DTYPES_OF_VERSION, DType
from ..tensors.structure import MAPPING, Key
from .checks import Checks, part_size
from .transforms import TRANSFORMS, StoredTransform
from .wire.fields import Cursor, varint
from .wire.refusals import refuse

REPLACE, ADD, OFFSET = KINDS = (0, 1, 2)
KIND_NAMES = ("replace", "add", "offset")
_SPARSE, _BASED, _TRANSFORMED, _EXTENDED = 1, 2, 4, 8
# The fields of the extension.
_CHECKS, _TIED, _SHARED, _ORDER, _UNASSIGNED = 0x03, 0x04, 0x08, 0x70, 0x80

# In a tensor record, so many bytes from the dtype on come before any value.
_GUESS_FROM = 8
_LONGEST_KNOWN, _MOST_KNOWN = 32, 1024


class Header:
    """A tensor's header. `kinds` has each layer's kind, and `based` marks a difference.

    `tied_to` is the number of an earlier tensor, which must be `shared`.
    """

    __slots__ = (
        *("based", "checks", "dtype", "kinds", "shape", "shared", "size", "sparse", "tied_to"),
        "transform",
    )

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        kinds: tuple[int, ...],
        sparse: bool = False,
        based: bool = False,
        transform: StoredTransform | None = None,
        checks: Checks | None = None,
        shared: bool = False,
        tied_to: int | None = None,
    ) -> None:
        self.dtype, self.shape, self.size, self.kinds = dtype, shape, math.prod(shape), kinds
        self.sparse, self.based, self.transform = sparse, based, transform
        self.checks, self.shared, self.tied_to = checks, shared, tied_to

    @property
    def is_patch(self) -> bool:
        return self.checks is not None and self.checks.result is not None

    def extended(self, checks: Checks | None, shared: bool) -> "Header":
        own = self.dtype, self.shape, self.kinds, self.sparse, self.based, self.transform
        return Header(*own, self.checks or checks, shared)

    def write(self, number: int, name: bytes) -> bytes:
        flags = self.sparse | self.based << 1 | (self.transform is not None) << 2
        extension, rest = 0, self.transform.write() if self.transform else b""
        if checks := self.checks:
            extension = (2 if self.is_patch else 1) | checks.order << 4
            rest += checks.base + (checks.result or b"")
        if self.shared:
            extension |= _SHARED
        elif self.tied_to is not None:
            extension, rest = _TIED, varint(self.tied_to)
        form = _form(self.dtype.id, self.shape, flags, extension, self.kinds)
        return _number_and_length(number, len(name)) + name + form + rest


@lru_cache(maxsize=1024)
def _form(
    dtype: int, shape: tuple[int, ...], flags: int, extension: int, kinds: tuple[int, ...]
) -> bytes:
    flags |= len(kinds) << 4
    layers = bytes((flags | _EXTENDED, extension, *kinds) if extension else (flags, *kinds))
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
    dtype = cursor.id_of(DTYPES_OF_VERSION[cursor.version], "dtype", "dtype")
    rank = cursor.u8("rank")
    if rank > limits.max_rank:
        raise limits.exceeded("max_rank", rank)
    shape = tuple([cursor.varint("dimension") for _ in range(rank)])
    if ((math.prod(shape) or math.prod(filter(None, shape))) * dtype.size) >> 63:
        raise refuse("shape-size", f"a tensor of shape {shape} is too large for any machine")
    flags = cursor.u8("tensor flags")
    extension = _read_extension(cursor, flags) if flags & _EXTENDED else 0
    if extension & _TIED:
        return Header(dtype, shape, (), tied_to=cursor.varint("earlier tensor"))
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
    if extension & _CHECKS == 2 and (len(kinds) != 1 or adds):
        raise refuse("layer-use", "a patch has other layers than one of replace or offset")
    transform = None
    if flags & _TRANSFORMED:
        if not adds:
            raise refuse("layer-use", "a transformed tensor has no add layer")
        transform = cursor.id_of(TRANSFORMS, "transform", "transform").read(cursor)
    checks = _read_checks(cursor, extension, math.prod(shape)) if extension & _CHECKS else None
    sparse, based, shared = bool(flags & _SPARSE), bool(flags & _BASED), bool(extension & _SHARED)
    return Header(dtype, shape, kinds, sparse, based, transform, checks, shared)


def _read_extension(cursor: Cursor, flags: int) -> int:
    if cursor.version < 2:
        raise cursor.unassigned("tensor-flags", "tensor flag", _EXTENDED)
    extension = cursor.u8("tensor extension")
    if extension & _UNASSIGNED or extension & _CHECKS == _CHECKS:
        raise cursor.unassigned("tensor-flags", "tensor extension", extension)
    if extension & _TIED and (flags, extension) != (_EXTENDED, _TIED):
        raise refuse("tie", "a tied tensor has flags or layers of its own")
    if not flags & _BASED if extension & _CHECKS else extension & _ORDER:
        raise refuse("checks", "a tensor has checks but no base, or parts but no checks")
    return extension


def _read_checks(cursor: Cursor, extension: int, size: int) -> Checks:
    order = (extension & _ORDER) >> 4
    length = 4 * -(-size // part_size(order))
    base = bytes(cursor.take(length, "base checks"))
    is_patch = extension & _CHECKS == 2
    return Checks(order, base, bytes(cursor.take(length, "result checks")) if is_patch else None)

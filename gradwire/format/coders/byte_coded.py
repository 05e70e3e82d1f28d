"""Streams whose packed symbols go through a byte coder."""

from collections.abc import Iterator

from ...errors import CodecError
from ...tensors.dtypes import Array, Buffer
from ..wire.fields import Cursor, Fields, load_bytes, varint
from ..wire.refusals import refuse
from .packed import pack, packed_size, unpack
from .registry import NAME, find_coder
from .stored import Stored

IDS = {"zstd": 4, "deflate": 5}
NAMES = {id: name for name, id in IDS.items()}
PLUG_IN = 255


def write_byte_coded(symbols: Array, width: int, name: str) -> list[Buffer]:
    coder = find_coder(name)
    if coder is None:
        raise CodecError(f"there is no coder named {name!r}")
    try:
        payload = memoryview(coder.compress(bytes(pack(symbols, width)))).cast("B")
    except Exception as error:
        raise CodecError(f"the coder {name!r} failed: {error!r}") from error
    start = bytes((IDS.get(name, PLUG_IN), width))
    if name not in IDS:
        start += bytes((len(name),)) + name.encode()
    return [start + varint(len(payload)), payload]


def parse_byte_coded(cursor: Cursor, width: int, id: int) -> Fields:
    fields: Fields = id, width
    if id == PLUG_IN:
        start = cursor.skip(cursor.u8("coder name length"), "coder name")
        name = str(cursor.body[start : cursor.at], "latin-1")
        if not NAME.fullmatch(name):
            raise refuse("coder-name", f"{name!r} is not a valid name for a coder")
        fields += start, cursor.at
    return (*fields, cursor.skip(cursor.varint("length"), "payload"), cursor.at)


class ByteCoded(Stored):
    __slots__ = ("_coder", "coder")

    def __init__(
        self, fields: Iterator[int], body: memoryview, count: int, width: int, id: int
    ) -> None:
        self.count, self.width = count, width
        self.coder = str(load_bytes(fields, body), "latin-1") if id == PLUG_IN else NAMES[id]
        self._coder = None if id == PLUG_IN and self.coder in IDS else self.coder
        self.payload = load_bytes(fields, body)

    def symbols(self) -> Array:
        why = f"the message needs the coder {self.coder!r}, which is not installed or registered"
        try:
            coder = find_coder(self._coder) if self._coder else None
        except CodecError as error:
            coder, why = None, str(error)
        if coder is None:
            raise refuse("coder-missing", why)
        size = packed_size(self.count, self.width)
        try:
            data = memoryview(coder.decompress(bytes(self.payload), size)).cast("B")
        except MemoryError:
            raise
        except Exception as error:
            raise refuse("payload", f"{self.coder} refused its payload: {error!r}") from error
        if len(data) != size:
            raise refuse("payload", f"{self.coder} gave {len(data)} bytes where {size} were due")
        return unpack(data, self.count, self.width)

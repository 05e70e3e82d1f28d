"""The one gate through which every reader's records pass: order, counts and limits."""

from collections.abc import Callable, Container
from typing import Literal

from ..errors import DecodeError, InputError
from ..tensors.dtypes import Buffer, DType
from ..tensors.structure import SINGLE, Key
from .header import Header, read_header, read_key
from .indices.bitmap import Bitmap
from .indices.seeded import Seeded
from .segment import Segment, read_segment
from .wire import records
from .wire.fields import Cursor
from .wire.limits import Limits
from .wire.records import HEADER_BYTES, ChainReader, Preamble, read_preamble, truncated
from .wire.refusals import refuse

# What counts against max_bytes: every tensor's dense size; entries for the sparse ones; nothing.
Counting = Literal["dense", "entries", "nothing"]


class StoredTensor:
    """A tensor of a message. `size` is the bytes of its records so far."""

    __slots__ = ("header", "key", "offset", "place", "segments", "size")

    def __init__(self, key: Key, header: Header, offset: int) -> None:
        self.key, self.header, self.offset = key, header, offset
        self.segments: list[Segment] = []
        self.size = 0
        # The layer and position at which the last segment ended.
        self.place = (0, 0)

    def read_segment(self, cursor: Cursor) -> Segment:
        segment = read_segment(cursor, self.header)
        if (segment.layer, segment.start) < self.place:
            raise refuse("segment-order", "a segment overlaps or goes back", segment.offset)
        self.place = segment.layer, segment.start + segment.span
        self.segments.append(segment)
        return segment


def _entry_bytes(segment: Segment, header: Header) -> int:
    """A bitmap counts too: a few bytes of message could otherwise ask for any number of them."""
    bitmap = (segment.span + 7) >> 3 if isinstance(segment.positions, Bitmap | Seeded) else 0
    return segment.block.count * (8 + header.dtype.size) + bitmap


class Parser:
    """`expect` may refuse a tensor from its header; only `wanted` ones count against max_bytes."""

    def __init__(
        self,
        preamble: Preamble,
        limits: Limits,
        counting: Counting = "dense",
        expect: Callable[[Key, DType, tuple[int, ...]], None] | None = None,
        wanted: Container[Key] | None = None,
        cursor_type: Callable[[memoryview, int, Limits, int], Cursor] = Cursor,
    ) -> None:
        (self.version, self.structure), self.limits = preamble, limits
        self.chain = ChainReader(preamble, limits)
        self.metadata: bytes | None = None
        self.digest: bytes | None = None
        self.keys: set[Key] = set()
        self.open: StoredTensor | None = None
        self.ended = False
        self._counting, self._expect, self._wanted = counting, expect, wanted
        self._cursor_type = cursor_type
        self._bytes = 0

    def record(self, data: memoryview, at: int, end: int) -> StoredTensor | None:
        """Takes a record whose header `chain` has checked, and gives the tensor it belongs to."""
        offset = self.chain.offset
        cursor = self._cursor_type(
            data[at + HEADER_BYTES : end], offset + HEADER_BYTES, self.limits, self.version
        )
        tensor = self.open
        key = tensor.key if tensor else None
        try:
            kind = self.chain.body(data, at, end)
            if kind == records.TENSOR and not tensor:
                key = self._read_key(cursor)
                tensor = self._read_tensor(cursor, key, offset)
            elif kind == records.SEGMENT and tensor:
                self._check_number(cursor, len(self.keys) - 1)
            else:
                self._read_other(kind, cursor, offset)
                return None
            if tensor.header.kinds:
                segment = tensor.read_segment(cursor)
                self.open = None if segment.last else tensor
                if self._counting == "entries" and tensor.header.sparse:
                    self._count(tensor.key, _entry_bytes(segment, tensor.header))
            cursor.finish()
            tensor.size += end - at
            return tensor
        except DecodeError as error:
            raise error.at(key, cursor.origin + cursor.at) from None

    def _check_number(self, cursor: Cursor, due: int) -> None:
        number = cursor.varint("tensor number")
        if number != due:
            raise refuse("tensor-number", f"expected tensor number {due}, found {number}")

    def _read_key(self, cursor: Cursor) -> Key:
        number = len(self.keys)
        if number >= self.limits.max_tensors:
            raise self.limits.exceeded("max_tensors", number + 1)
        if number and self.structure == SINGLE:
            raise refuse("single", "a message of one tensor holds a second")
        self._check_number(cursor, number)
        return read_key(cursor, self.structure, number)

    def _read_tensor(self, cursor: Cursor, key: Key, offset: int) -> StoredTensor:
        if key in self.keys:
            raise refuse("name-repeated", "two tensors have the same name")
        self.keys.add(key)
        header = read_header(cursor)
        if header.based and self.digest is None:
            raise refuse("base-record", "a tensor is a difference, but no base record came first")
        if self._expect:
            self._expect(key, header.dtype, header.shape)
        if self._counting == "dense" or (self._counting == "entries" and not header.sparse):
            self._count(key, header.size * header.dtype.size)
        return StoredTensor(key, header, offset)

    def _count(self, key: Key, size: int) -> None:
        if self._wanted is None or key in self._wanted:
            self._bytes += size
        if self._bytes > self.limits.max_bytes:
            raise self.limits.exceeded("max_bytes", self._bytes)

    def _read_other(self, kind: int, cursor: Cursor, offset: int) -> None:
        if kind == records.END and not self.open:
            self._read_end(cursor, offset)
        elif kind == records.BASE and not self.keys and self.digest is None:
            self.digest = bytes(cursor.take(records.DIGEST_BYTES, "base digest"))
        elif kind == records.METADATA and not self.keys and self.metadata is None:
            self.metadata = bytes(cursor.take(len(cursor.body), "metadata"))
        elif kind > records.METADATA:
            cursor.take(len(cursor.body), "optional record")
        elif records.TENSOR <= kind <= records.BASE or kind == records.METADATA:
            raise refuse("record-order", f"a record of kind {kind} is out of place", offset)
        else:
            raise cursor.unassigned("record-kind", "record kind", kind, offset)
        cursor.finish()

    def _read_end(self, cursor: Cursor, offset: int) -> None:
        tensors = cursor.varint("tensor count")
        if tensors != len(self.keys):
            raise refuse(
                "end-count", f"the message says {tensors} tensors, and has {len(self.keys)}"
            )
        if self.structure == SINGLE and not tensors:
            raise refuse("single", "a message of one tensor holds none")
        if cursor.varint("end offset") != offset:
            raise refuse("end-offset", "the end record is not where it says it is")
        self.ended = True

    def read_all(self, data: memoryview) -> list[StoredTensor]:
        """Checks the checksums and layout of a whole message, and decodes no values."""
        tensors = []
        at, size, header, record = records.PREAMBLE_BYTES, len(data), self.chain.header, self.record
        try:
            while not self.ended:
                if at + HEADER_BYTES > size or (end := at + header(data, at)) > size:
                    raise truncated(size)
                tensor = record(data, at, end)
                if tensor and not self.open:
                    tensors.append(tensor)
                at = end
        except DecodeError as error:
            raise error.at(self.open.key if self.open else None) from None
        if at != size:
            raise refuse("trailing", f"{size - at} bytes follow the end of the message", at)
        return tensors


def as_bytes(data: Buffer) -> memoryview:
    """Any buffer as flat bytes, without a copy if it is contiguous."""
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        if not hasattr(data, "numpy"):
            raise InputError(f"a message is bytes or a buffer, not {type(data).__name__}") from None
        return as_bytes(data.cpu().numpy())
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def open_message(data: Buffer) -> tuple[memoryview, Preamble]:
    """The bytes of a whole message, and its preamble."""
    view = as_bytes(data)
    return view, read_preamble(view)

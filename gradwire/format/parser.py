"""The one parser, which every reader's records pass through: their order, counts and limits.

`take` parses a record that is known to be intact. `record` first checks that it is, and `read_all`
does that for a whole message. Salvage finds intact records by itself, and calls `take` directly.
"""

from collections.abc import Container
from typing import Literal

from ..errors import DecodeError, InputError
from ..tensors.dtypes import Buffer
from ..tensors.expected import Expected
from ..tensors.structure import SINGLE, Key
from .header import Header, read_header, read_key
from .indices.bitmap import Bitmap
from .indices.seeded import Seeded
from .segment import Segment, read_segment
from .wire import records
from .wire.fields import Cursor
from .wire.limits import Limits
from .wire.records import HEADER_BYTES, ChainReader, Preamble, truncated
from .wire.refusals import refuse

# What counts against max_bytes: every tensor's dense size; entries for the sparse ones; nothing.
Counting = Literal["dense", "entries", "nothing"]


class StoredTensor:
    """A tensor as it lies in a message, not yet decoded. `size` is its records' bytes so far."""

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


def _check_number(cursor: Cursor, due: int) -> None:
    number = cursor.varint("tensor number")
    if number != due:
        raise refuse("tensor-number", f"expected tensor number {due}, found {number}")


class Parser:
    """The state of one message being parsed. Only `wanted` tensors count against max_bytes.

    `open` is the tensor whose last segment is still to come. `key` is that tensor's, and is known
    even if the rest of its header is refused.
    """

    def __init__(
        self,
        preamble: Preamble,
        limits: Limits,
        counting: Counting = "dense",
        expected: Expected | None = None,
        wanted: Container[Key] | None = None,
        cursor_type: type[Cursor] = Cursor,
    ) -> None:
        self.version, self.structure = preamble
        if expected:
            expected.check_structure(self.structure)
        self.limits, self.chain = limits, ChainReader(preamble, limits)
        self.metadata: bytes | None = None
        self.digest: bytes | None = None
        self.keys: set[Key] = set()
        self.key: Key | None = None
        self.open: StoredTensor | None = None
        self.ended = False
        self._counting, self._expected, self._wanted = counting, expected, wanted
        self._cursor_type = cursor_type
        self._next_number = self._bytes = 0

    def record(self, data: memoryview, at: int, end: int) -> StoredTensor | None:
        """Checks and takes the record from `at` to `end`, whose header `chain` has checked."""
        offset = self.chain.offset
        body = data[at + HEADER_BYTES : end]
        cursor = self._cursor_type(body, offset + HEADER_BYTES, self.limits, self.version)
        try:
            return self.take(self.chain.body(data, at, end), cursor, offset)
        except DecodeError as error:
            raise error.at(self.key, cursor.origin + cursor.at) from None

    def take(self, kind: int, cursor: Cursor, offset: int) -> StoredTensor | None:
        """Parses the body of the record at `offset`, and gives the tensor that it belongs to."""
        tensor = self.open
        if kind == records.TENSOR and not tensor:
            tensor = self._read_tensor(cursor, offset)
        elif kind == records.SEGMENT and tensor:
            _check_number(cursor, self._next_number - 1)
        else:
            self._read_other(kind, cursor, offset)
            return None
        if tensor.header.kinds:
            segment = tensor.read_segment(cursor)
            self.open = None if segment.last else tensor
            if self._counting == "entries" and tensor.header.sparse:
                self.count_bytes(tensor.key, _entry_bytes(segment, tensor.header))
        cursor.finish()
        tensor.size += HEADER_BYTES + cursor.at
        if not self.open:
            self.key = None
        return tensor

    def skip_to(self, number: int) -> None:
        """Gives up on the tensors before `number`, after a refusal or a loss of records."""
        self._next_number, self.open, self.key = number, None, None

    def count_bytes(self, key: Key, size: int) -> None:
        """Adds to what counts against max_bytes, unless that would exceed it."""
        if self._wanted is None or key in self._wanted:
            if self._bytes + size > self.limits.max_bytes:
                raise self.limits.exceeded("max_bytes", self._bytes + size)
            self._bytes += size

    def _read_tensor(self, cursor: Cursor, offset: int) -> StoredTensor:
        number = self._next_number
        if len(self.keys) >= self.limits.max_tensors:
            raise self.limits.exceeded("max_tensors", len(self.keys) + 1)
        if number and self.structure == SINGLE:
            raise refuse("single", "a message of one tensor holds a second")
        _check_number(cursor, number)
        self.key = key = read_key(cursor, self.structure, number)
        if key in self.keys:
            raise refuse("name-repeated", "two tensors have the same name")
        self.keys.add(key)
        self._next_number = number + 1
        header = read_header(cursor)
        if header.based and self.digest is None:
            raise refuse("base-record", "a tensor is a difference, but no base record came first")
        if self._expected:
            self._expected.check(key, header.dtype, header.shape)
        if self._counting == "dense" or (self._counting == "entries" and not header.sparse):
            self.count_bytes(key, header.size * header.dtype.size)
        return StoredTensor(key, header, offset)

    def _read_other(self, kind: int, cursor: Cursor, offset: int) -> None:
        if kind == records.END and not self.open:
            self._check_end(*records.read_end(cursor), offset)
        elif kind == records.BASE and not self._next_number and self.digest is None:
            self.digest = bytes(cursor.body)
            cursor.take(records.DIGEST_BYTES, "base digest")
            cursor.finish()
        elif kind == records.METADATA and not self._next_number and self.metadata is None:
            records.check_optional_length(kind, len(cursor.body), self.limits, offset)
            self.metadata = bytes(cursor.take(len(cursor.body), "metadata"))
        elif kind > records.METADATA:
            cursor.take(len(cursor.body), "optional record")
        elif records.TENSOR <= kind <= records.BASE or kind == records.METADATA:
            raise refuse("record-order", f"a record of kind {kind} is out of place", offset)
        else:
            raise cursor.unassigned("record-kind", "record kind", kind, offset)

    def _check_end(self, count: int, stated_offset: int, offset: int) -> None:
        if count != len(self.keys):
            why = f"the message says {count} tensors, and has {len(self.keys)}"
            raise refuse("end-count", why, offset)
        if self.structure == SINGLE and not count:
            raise refuse("single", "a message of one tensor holds none", offset)
        if stated_offset != offset:
            raise refuse("end-offset", "the end record is not where it says it is", offset)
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
            raise error.at(self.key) from None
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

"""`salvage`: every value that can be proven from a damaged message.

`wire.resync` finds the intact records. Here they are gathered by tensor, and each tensor stands or
falls alone. Its fields pass the same checks as in `decode`.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from typing import Any

from ...errors import DecodeError
from ...format.base import Base, check_digest
from ...format.coders.registry import searching_once
from ...format.header import read_header, read_key
from ...format.parser import StoredTensor, as_bytes
from ...format.wire import records
from ...format.wire.fields import Cursor
from ...format.wire.limits import Limits, limits_or_default
from ...format.wire.records import HEADER_BYTES, PREAMBLE_BYTES
from ...format.wire.refusals import out_of_memory, refuse
from ...tensors.dtypes import Buffer
from ...tensors.frameworks import Converter, converter_for
from ...tensors.structure import LIST, MAPPING, SINGLE, STRUCTURES, Key
from ...threads import thread_count
from ..reconstruct import TensorDecoder
from .ranges import Place, proven_ranges
from .result import LostBytes, LostTensors, PartialTensor, Salvaged
from .resync import Record, Resync

_LINK_BYTES = 4
_NO_RECORD = "the tensor record is damaged or missing"

# A record, with how many times the message's bytes had gone missing before it.
_Piece = tuple[Record, int]


def salvage(
    data: Buffer, *, base: Any = None, limits: Limits | None = None, framework: str = "numpy"
) -> Salvaged:
    """What is provably intact in a message with damaged, missing or inserted bytes.

    A tensor that is malformed, over a limit or without its base is listed as lost, with the reason.
    The only refusals are `UnsupportedError`, for a version, structure or required record that may
    change the meaning of the rest, and `LimitError` if there is no memory to list the records.
    """
    convert, under = converter_for(framework), None if base is None else Base(base)
    try:
        with searching_once():
            return _Salvager(as_bytes(data), under, limits_or_default(limits), convert).run()
    except MemoryError:
        raise out_of_memory() from None


def _lost_bytes(data: memoryview, resync: Resync, structure: int | None) -> list[LostBytes]:
    found, place, offset = resync.records, 0, 0
    if resync.end_link_lost and found and (end := found[-1]).kind == records.END:
        rest = Record(
            end.place + _LINK_BYTES, end.offset + _LINK_BYTES, end.size - _LINK_BYTES, end.kind
        )
        found = [*found[:-1], rest]
    if structure is not None:
        possible = [resync.preamble] if resync.preamble else records.known_preambles()
        starts = [one.write() for one in possible if one.structure == structure]
        first = found[0] if found else None
        room = first.place - PREAMBLE_BYTES if first else 0
        # Bytes may have been inserted before the preamble, or after it.
        for at in room if first and first.offset == PREAMBLE_BYTES else 0, 0:
            if room >= 0 and data[at : at + PREAMBLE_BYTES] in starts:
                found = [Record(at, 0, PREAMBLE_BYTES, 0), *found]
                break
    lost = []
    for record in found:
        if (record.place, record.offset) != (place, offset):
            lost.append(LostBytes(range(place, record.place), offset, record.offset))
        place, offset = record.place + record.size, record.offset + record.size
    ended = bool(found) and found[-1].kind == records.END
    if not ended or place < len(data):
        lost.append(LostBytes(range(place, len(data)), offset, offset if ended else None))
    return lost


class _Salvager:
    def __init__(
        self, data: memoryview, base: Base | None, limits: Limits, convert: Converter
    ) -> None:
        self._data, self._base, self._limits, self._convert = data, base, limits, convert
        resync = Resync(data)
        self._records = resync.records
        # A later version only adds to the earlier ones, so the newest reads a message of any.
        self._version = resync.preamble.version if resync.preamble else records.NEWEST_VERSION
        self._structure = resync.preamble.structure if resync.preamble else self._guess_structure()
        self._lost_bytes = _lost_bytes(data, resync, self._structure)
        self._intact: dict[Key, Any] = {}
        self._partial: dict[Key, PartialTensor] = {}
        self._lost: list[LostTensors] = []
        self._keys: set[Key] = set()
        self._metadata: bytes | None = None
        self._digest: bytes | None = None
        self._count: int | None = None
        self._next_number = self._bytes = 0
        self._threads = thread_count(None)

    def run(self) -> Salvaged:
        for number, pieces, gaps_at_end in self._tensors():
            self._lose_until(number)
            self._next_number = number + 1
            self._take_tensor(number, pieces, gaps_at_end)
        if self._count is not None and self._count < self._next_number:
            self._count = None
        self._lose_until(self._count or 0)
        return Salvaged(
            intact=self._intact,
            partial=self._partial,
            lost_tensors=tuple(self._lost),
            lost_bytes=tuple(self._lost_bytes),
            count=self._count,
            structure=None if self._structure is None else STRUCTURES[self._structure],
            raw_metadata=self._metadata,
        )

    def _cursor(self, record: Record) -> Cursor:
        body = self._data[record.place + HEADER_BYTES : record.place + record.size]
        return Cursor(body, record.offset + HEADER_BYTES, self._limits, self._version)

    def _guess_structure(self) -> int | None:
        """For want of the first link. Only a mapping has names, and only one of them is empty."""
        unnamed = 0
        for record in self._records:
            if record.kind == records.TENSOR:
                with suppress(DecodeError):
                    cursor = self._cursor(record)
                    cursor.varint("tensor number")
                    if cursor.varint("name length"):
                        return MAPPING
                    unnamed += 1
        # The preamble may be damaged too, so it must not decide what a tensor is called.
        if unnamed:
            return LIST if unnamed > 1 else None
        with suppress(DecodeError):
            return records.read_preamble(self._data).structure
        return None

    def _tensors(self) -> Iterator[tuple[int, list[_Piece], int]]:
        """Each number with its records, and the count of gaps by the time it must be over."""
        number, gaps, offset = -1, 0, PREAMBLE_BYTES
        pieces: list[_Piece] = []
        for record in self._records:
            gaps += record.offset != offset
            offset = record.offset + record.size
            if record.kind not in (records.TENSOR, records.SEGMENT):
                self._take_other(record, begun=number >= 0)
                continue
            try:
                stated = self._cursor(record).varint("tensor number")
            except DecodeError:
                stated = -1
            if number < stated < 1 << 62:
                if pieces:
                    yield number, pieces, gaps
                number, pieces = stated, [(record, gaps)]
            elif stated == number >= 0 and record.kind == records.SEGMENT:
                pieces.append((record, gaps))
            else:
                gaps += 1
        if pieces:
            yield number, pieces, gaps + (self._count is None)

    def _take_other(self, record: Record, begun: bool) -> None:
        cursor = self._cursor(record)
        if record.kind == records.END:
            with suppress(DecodeError):
                count = cursor.varint("tensor count")
                self._count = None if count >> 62 else count
        elif record.kind == records.BASE:
            if not begun and self._digest is None:
                self._digest = bytes(cursor.body)
        elif record.kind == records.METADATA:
            wanted = not begun and self._metadata is None
            if wanted and len(cursor.body) <= self._limits.max_metadata_bytes:
                self._metadata = bytes(cursor.body)
        elif record.kind < records.FIRST_OPTIONAL:
            raise cursor.unassigned("record-kind", "record kind", record.kind, record.offset)

    def _lose_until(self, number: int) -> None:
        if self._next_number < number:
            self._lost.append(LostTensors(range(self._next_number, number), None, _NO_RECORD))

    def _take_tensor(self, number: int, pieces: list[_Piece], gaps_at_end: int) -> None:
        key: Key = number
        reason, cause = _NO_RECORD, None
        try:
            if pieces[0][0].kind == records.TENSOR:
                if len(self._keys) >= self._limits.max_tensors:
                    raise self._limits.exceeded("max_tensors", len(self._keys) + 1)
                cursor = self._cursor(pieces[0][0])
                cursor.varint("tensor number")
                key = read_key(cursor, self._structure or SINGLE, number)
                if key in self._keys:
                    raise refuse("name-repeated", "two tensors have the same name")
                self._keys.add(key)
                tensor = StoredTensor(key, read_header(cursor), pieces[0][0].offset)
                if self._build(tensor, self._read_segments(tensor, cursor, pieces, gaps_at_end)):
                    return
                reason = "every value may depend on a segment that is lost"
        except DecodeError as error:
            # A copy has no traceback, which would keep the whole input alive.
            reason, cause = str(error), copy(error)
        name = key if isinstance(key, str) else None
        self._lost.append(LostTensors(range(number, number + 1), name, reason, cause))

    def _read_segments(
        self, tensor: StoredTensor, cursor: Cursor, pieces: list[_Piece], gaps_at_end: int
    ) -> list[tuple[Place, Place]]:
        """Gives the places between which segments may be lost."""
        header, losses = tensor.header, []
        closed, gaps_before = not header.kinds, pieces[0][1]
        for record, gaps in pieces:
            if record.size - HEADER_BYTES > self._limits.max_record_bytes:
                raise self._limits.exceeded("max_record_bytes", record.size - HEADER_BYTES)
            if record.kind == records.SEGMENT:
                if closed:
                    raise refuse("record-order", "a segment follows the last", record.offset)
                cursor = self._cursor(record)
                cursor.varint("tensor number")
            if not closed:
                after = tensor.place
                segment = tensor.read_segment(cursor)
                if gaps != gaps_before:
                    losses.append((after, (segment.layer, segment.start)))
                closed, gaps_before = segment.last, gaps
            cursor.finish()
        if not closed:
            if gaps_at_end == gaps_before:
                raise refuse("record-order", "a tensor has no last segment", tensor.offset)
            losses.append((tensor.place, (len(header.kinds) - 1, header.size)))
        return losses

    def _build(self, tensor: StoredTensor, losses: list[tuple[Place, Place]]) -> bool:
        header = tensor.header
        ranges = proven_ranges(header, losses)
        if losses and not ranges:
            return False
        if header.based:
            self._check_base()
        total = self._bytes + header.size * header.dtype.size
        if total > self._limits.max_bytes:
            raise self._limits.exceeded("max_bytes", total)
        self._bytes = total
        values = TensorDecoder(tensor, self._base, True, self._threads).finish(
            converter_for("numpy")
        )
        if sum(map(len, ranges)) == header.size:
            self._intact[tensor.key] = self._convert(values)
            return True
        flat, at = values.reshape(-1), 0
        for proven in (*ranges, range(header.size, header.size)):
            flat[at : proven.start], at = 0, proven.stop
        self._partial[tensor.key] = PartialTensor(self._convert(values), ranges)
        return True

    def _check_base(self) -> None:
        if self._digest is None and self._base:
            self._digest = self._digest_from_remains(self._base.digest)
        if not self._digest:
            raise refuse("base-record", "the base record is lost, so no base can be proven right")
        check_digest(self._base, self._digest)

    def _digest_from_remains(self, digest: bytes) -> bytes:
        """A damaged base record still vouches for a base, by its checksum or else by its body."""
        fields = records.seal(records.BASE, [digest])[0].to_bytes(8, "little")
        first = next(record for record in self._records if record.kind == records.TENSOR)
        for lost in self._lost_bytes:
            if lost.start < first.offset:
                at = lost.found.start + (0 if lost.start else PREAMBLE_BYTES)
                # Too few bytes to reach the base record of a message stored in a lost tensor.
                remains = bytes(self._data[max(at - PREAMBLE_BYTES, 0) : at + 56])
                if fields in remains[:32] or digest in remains:
                    return digest
        return b""

"""Finding a message's intact records among damaged, missing and inserted bytes.

A record's *place* is where it lies in the data, and its *shift* is its offset less its place. A
link binds an offset, so a header proves its shift. Where the chain breaks, it resumes only at

- an *anchor*: two chained headers at shift 0, or at the shift of an end record that ends the data;
- two chained headers at the shift of the run before;
- a header that chains to the last one, though it has moved.

The last is the weakest proof, since a message stored inside a tensor chains to the outer one if
both begin alike. So that search stops at a preamble, and its finds are tentative until an anchor.
"""

import re
from bisect import bisect_left
from typing import NamedTuple

from ..._kernels import native
from ...errors import DecodeError
from ...format.wire import records
from ...format.wire.fields import Cursor
from ...format.wire.limits import DEFAULT_LIMITS
from ...format.wire.records import HEADER, HEADER_BYTES, PREAMBLE_BYTES, crc32c

_FIRST_WINDOW = 256
# Each of many overlapping headers may claim 16 MiB. Checksums that do not advance the scan may
# cover the data this many times, which accidental damage does not approach.
_SPARE_PASSES = 16


class Record(NamedTuple):
    """An intact record. `size` includes the header."""

    place: int
    offset: int
    size: int
    kind: int


class _Point(NamedTuple):
    """Where the chain stands: the next record's offset, and the link that it must follow."""

    offset: int
    link: int


def _end_offset(data: memoryview, place: int) -> int | None:
    """The offset that an end record states, if one runs from `place` to the end of the data."""
    fields = HEADER.unpack_from(data, place)[1]
    body = data[place + HEADER_BYTES :]
    if (
        fields
        != crc32c(data[place + records.CHECKED_FROM :], 0) | (len(body) | records.END << 24) << 32
    ):
        return None
    try:
        offset = records.read_end(Cursor(body, 0, DEFAULT_LIMITS))[1]
    except DecodeError:
        return None
    return None if offset >> 63 else offset


class Resync:
    """A scan for the intact `records`, in order. `preamble` is None unless a link proves it."""

    def __init__(self, data: memoryview) -> None:
        self.records: list[Record] = []
        self.preamble: records.Preamble | None = None
        # An end record proves its own offset, so it is kept even if its link is wrong.
        self.end_link_lost = False
        self._data, self._size = data, len(data)
        self._spare = _SPARE_PASSES * len(data)
        self._first_links = {records.first_link(one): one for one in records.known_preambles()}
        versions = bytes({one.version for one in self._first_links.values()})
        starts = re.finditer(b"%b[%b]" % (re.escape(records.MAGIC), re.escape(versions)), data)
        self._preambles = [match.start() for match in starts]
        self._pairs: dict[int, int] = {}
        self._end: Record | None = None
        # Two varints take from 2 to 20 bytes.
        for size in range(HEADER_BYTES + 2, min(HEADER_BYTES + 20, len(data)) + 1):
            if (offset := _end_offset(data, len(data) - size)) is not None:
                self._end = Record(len(data) - size, offset, size, records.END)

        self._point = _Point(PREAMBLE_BYTES, 0)
        self._shift = self._anchored_shift = 0
        # No record can start before this place, and the latest tensor record lies at that one.
        self._searched = self._tensor_place = 0
        # While runs are tentative: how many records came before them, and the offset they began at.
        self._tentative: tuple[int, int] | None = None
        # At the first return to shift 0: the records so far, and the latest tensor's place.
        self._first_break: tuple[int, int] | None = None
        self._ended = False
        self._scan()

    def _scan(self) -> None:
        place: int | None = PREAMBLE_BYTES
        if not self._opens_chain(PREAMBLE_BYTES):
            self._refuse_newer()
            place = self._resume()
        while place is not None:
            self._walk(place)
            place = self._after_end() if self._ended else self._resume()

    def _opens_chain(self, place: int) -> bool:
        """Whether this is the first header, whose link tells what the preamble was."""
        for link, preamble in self._first_links.items():
            if self._chains(place, _Point(PREAMBLE_BYTES, link)):
                self.preamble = preamble
                return True
        return False

    def _refuse_newer(self) -> None:
        """An unassigned version or structure that is not damage may change what anything means."""
        stated = crc32c(self._data[:PREAMBLE_BYTES], 0)
        if self._data[:4] == records.MAGIC and self._chains(
            PREAMBLE_BYTES, _Point(PREAMBLE_BYTES, stated)
        ):
            records.read_preamble(self._data)

    def _chains(self, place: int, point: _Point) -> bool:
        if place + HEADER_BYTES > self._size:
            return False
        link, fields = HEADER.unpack_from(self._data, place)
        return bool(link == records.link_of(point.offset, point.link, fields))

    def _size_at(self, place: int) -> int:
        return HEADER_BYTES + int(
            HEADER.unpack_from(self._data, place)[1] >> 32 & records.MAX_LENGTH
        )

    def _intact(self, place: int, passing: bool = False) -> bool:
        """`passing` says that the scan will move past this record whatever the answer."""
        size = self._size_at(place)
        if place + size > self._size or (not passing and size > self._spare):
            return False
        checksum = HEADER.unpack_from(self._data, place)[1] & 0xFFFFFFFF
        self._spare -= 0 if passing else size
        return bool(crc32c(self._data[place + records.CHECKED_FROM : place + size], 0) == checksum)

    def _walk(self, place: int) -> None:
        """Follows the chain from a proven header until it breaks or ends."""
        chained = True
        while chained and not self._ended:
            link, fields = HEADER.unpack_from(self._data, place)
            size, kind = HEADER_BYTES + (fields >> 32 & records.MAX_LENGTH), fields >> 56
            offset = place + self._shift
            self._point = _Point(offset + size, link)
            chained = self._chains(place + size, self._point)
            # A body that has lost bytes ends early, so the next header may lie anywhere in it.
            self._searched = place + HEADER_BYTES
            if self._intact(place, passing=chained):
                self.records.append(Record(place, offset, size, kind))
                self._searched, self._ended = place + size, kind == records.END
                if kind == records.TENSOR:
                    self._tensor_place = place
            place += size

    def _resume(self) -> int | None:
        """The place of the next proven header after a break, with the shift set for it."""
        while True:
            anchor = self._anchor()
            if nearby := self._nearby(anchor[0] + HEADER_BYTES if anchor else self._size):
                break
            if anchor is None:
                return None
            if not self._skip_foreign(*anchor):
                return self._jump(*anchor)
        place, shift = nearby
        if shift == self._anchored_shift or shift == self._end_shift():
            self._tentative, self._anchored_shift = None, shift
        elif self._tentative is None:
            self._tentative = len(self.records), self._point.offset
        self._shift = shift
        return place

    def _skip_foreign(self, place: int, shift: int) -> bool:
        """Passes a run that stands where the next record is due, but follows another link."""
        due = self._searched and place + shift == self._point.offset
        if not due or self._chains(place, self._point) or not self._intact(place):
            return False
        if self._end and place == self._end.place:
            self.end_link_lost = True
            return False
        while True:
            link, following = HEADER.unpack_from(self._data, place)[0], place + self._size_at(place)
            if not self._chains(following, _Point(following + shift, link)):
                self._searched = place + HEADER_BYTES
                return True
            place = following

    def _after_end(self) -> int | None:
        """Goes on only if what follows shows that the end record was a stored message's."""
        shift = self._end_shift()
        if self._tentative is None:
            if shift is None or shift <= self._shift or self._searched == self._size:
                return None
            # Just so many bytes are missing that the stored message took the outer one's place.
            self._tentative, self.preamble = (0, PREAMBLE_BYTES), None
        anchor = self._anchor()
        return self._jump(*anchor) if anchor else None

    def _jump(self, place: int, shift: int) -> int:
        """Moves to an anchor that the tentative runs, if there are any, did not lead to."""
        if self._tentative:
            kept, began = self._tentative
            # A stored message starts after `began`, so it would have pushed the anchor further.
            reached = self._point.offset
            if self._ended or not reached <= place + shift < began + reached:
                del self.records[kept:]
                self.preamble = self.preamble if began > PREAMBLE_BYTES else None
        if shift > self._anchored_shift == 0:
            self._drop_displaced(place, shift)
        elif shift == 0 and self._first_break is None:
            self._first_break = len(self.records), self._tensor_place
        self._tentative, self._ended = None, False
        self._shift = self._anchored_shift = shift
        return place

    def _drop_displaced(self, place: int, missing: int) -> None:
        """Losing as many bytes as lay before a stored message puts its records at shift 0."""
        kind = self._data[place + HEADER_BYTES - 1]
        if self._first_break and (kind == records.SEGMENT or self._ended):
            kept, least = self._first_break
            if missing > least:
                del self.records[kept:]
        latest = next((r for r in reversed(self.records) if r.kind == records.TENSOR), None)
        if (
            latest
            and kind in (records.TENSOR, records.SEGMENT, records.END)
            and self._intact(place)
        ):
            # With no break to show where it began, only numbers that go back betray it.
            due = self._number_at(latest.place) + (kind != records.SEGMENT)
            if self._number_at(place) < due:
                self.records.clear()
                self.preamble = None

    def _number_at(self, place: int) -> int:
        body = self._data[place + HEADER_BYTES : place + self._size_at(place)]
        return max(records.leading_number(body), 0)

    def _next_preamble(self, start: int) -> int:
        index = bisect_left(self._preambles, max(start, 1))
        return self._preambles[index] if index < len(self._preambles) else self._size

    def _end_shift(self) -> int | None:
        """The shift of the end record that ends the data, unless that is another message's."""
        if self._end is None:
            return None
        origin = self._end.place - self._end.offset
        # With no sign of an earlier message, what precedes a preamble is just inserted bytes.
        if origin > 0 and (self._searched or self._preambles[:1] == [0]):
            if origin >= self._tensor_place and self._next_preamble(origin) == origin:
                return None
            # A message stored across several segments is moved on by each of their headers.
            claimed = self._point.offset - self._shift
            if self._next_preamble(self._tensor_place) < min(origin, claimed):
                return None
        return -origin

    def _anchor(self) -> tuple[int, int] | None:
        """The next anchor's place and shift. Each shift's search passes over the data once."""
        offset = self._tentative[1] if self._tentative else self._point.offset
        end_shift = self._end_shift()
        for shift in self._anchored_shift, end_shift:
            if shift is None:
                continue
            start = max(self._searched, offset - shift)
            if self._pairs.get(shift, -1) < start:
                self._pairs[shift] = self._find_pair(start, self._size, shift)
            if self._pairs[shift] < self._size:
                return self._pairs[shift], shift
            if self._end and shift == end_shift and self._end.place >= start:
                return self._end.place, shift
        return None

    def _find_pair(self, start: int, stop: int, shift: int) -> int:
        """Among gigabytes some link matches by chance, so one checksum must match as well."""
        window = self._data[:stop]
        while (place := native.find_pair(window, min(start, stop), shift)) < stop:
            if self._intact(place) or self._intact(place + self._size_at(place)):
                break
            start = place + 1
        return place

    def _nearby(self, limit: int) -> tuple[int, int] | None:
        """The first header before `limit` that follows from the last run, and its shift.

        These searches differ at each break, so the window doubles: the cost follows the distance.
        """
        start, (offset, link) = self._searched, self._point
        links = (link,) if start else self._first_links
        foreign = self._next_preamble(start)
        stop, width = start, _FIRST_WINDOW
        while stop < limit:
            stop, width = min(start + width, limit), 2 * width
            window = self._data[: min(stop, foreign)]
            moved = min(native.find_link(window, start, offset, one) for one in links)
            moved = moved if moved < len(window) else stop
            if self._tentative:
                paired = self._find_pair(max(start, offset - self._shift), stop, self._shift)
                if paired < moved:
                    return paired, self._shift
            if moved < stop:
                if not start:
                    self._opens_chain(moved)
                return moved, offset - moved
        return None

"""`topk`: the entries of largest magnitude, from the whole tensor or from each chunk or tile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._kernels import native
from ...errors import CodecError
from ...format.transforms import as_matrix
from ...tensors.dtypes import BY_NUMPY, I64, Array, widen
from ...tensors.statistics import chunks, finite, require_finite
from ...threads import run_in_order
from ..batch import Batch
from ..context import Context
from ..entries import Entries, share
from ..stage import Selector

_BAND = 1 << 18
_THREAD_FROM = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TopK(Selector):
    """The k largest magnitudes, of the tensor or of each `chunk` or `tile`. Ties go to the lower
    index, and zeros are not sent."""

    name = "topk"
    ratio: float | None = None
    k: int | None = None
    chunk: int | None = None
    tile: int | None = None

    def __post_init__(self) -> None:
        self._one_of("ratio", "k")
        self._fraction("ratio")
        self._integer("k", 1)
        self._integer("chunk", 1, (1 << 31) - 1)
        self._integer("tile", 1, 1 << 15)
        if self.chunk and self.tile:
            raise CodecError("topk takes chunk= or tile=, not both")

    def kept(self, d: int) -> int:
        return d if self.chunk or self.tile else self.count(d)

    def count(self, size: int) -> int:
        """How many are kept of a tensor, chunk or tile with `size` values."""
        return min(self.k or share(self.ratio or 1, size), size)

    def choose(self, entries: Entries, context: Context) -> Entries:
        if not (self.chunk or self.tile):
            k = self.count(context.size)
            return entries.subset(*largest_of(entries.values, k, context.threads))
        if entries.positions is None:
            return entries.subset(*self._from_tiles(entries.values, context))
        return entries.subset(self._from_tiles_of_entries(entries, context))

    @property
    def takes_batches(self) -> bool:
        # A subclass may choose otherwise.
        return type(self) is TopK and not (self.chunk or self.tile)

    def choose_batch(self, batch: Batch) -> Batch:
        sizes = batch.counts().tolist()
        counts = {size: self.count(size) for size in set(sizes)}
        ks = [counts[size] for size in sizes]
        room = sum(ks) + native.largest_bound(max(sizes), max(ks))
        places, kept = np.empty(room, I64), np.empty(room, batch.values.dtype)
        ends = np.empty(len(ks), I64)
        count = native.largest_of_each(
            batch.values, batch.ends, np.array(ks, I64), places, kept, ends
        )
        finite(count)
        return Batch(kept[:count], ends, places[:count])

    def _tiling(self, context: Context) -> tuple[int, int, int]:
        """Columns, tile height and tile width. A run of flat values is a tile one row high."""
        if self.tile and len(context.shape) > 1:
            return as_matrix(context.shape)[1], self.tile, self.tile
        return context.size, 1, self.chunk or (self.tile or 1) ** 2

    def _from_tiles(self, values: Array, context: Context) -> tuple[Array, Array]:
        columns, height, width = self._tiling(context)
        k = self.count(height * width)
        flat = columns == values.size
        unit = width if flat else height * columns
        band = max(_longest(values) // unit, 1) * unit

        def select(start: int) -> tuple[Array, Array]:
            part = widen(values[start : start + band])
            tiling = part.size if flat else columns, height, width, k
            sizes = native.largest_of_tiles_sizes(part.size, *tiling)
            scratch = np.empty(sizes.value_scratch, part.dtype), np.empty(sizes.place_scratch, I64)
            places, kept = np.empty(sizes.outputs, I64), np.empty(sizes.outputs, part.dtype)
            count = native.largest_of_tiles(part, *tiling, start, *scratch, places, kept)
            finite(count)
            return places[:count], kept[:count]

        if values.size <= band:
            return select(0)
        tasks = [partial(select, start) for start in range(0, values.size, band)]
        places, kept = map(np.concatenate, zip(*run_in_order(tasks, context.threads), strict=True))
        return places, kept

    def _from_tiles_of_entries(self, entries: Entries, context: Context) -> Array:
        assert entries.positions is not None
        require_finite(entries.values)
        columns, height, width = self._tiling(context)
        row, column = np.divmod(entries.positions, columns)
        top, left = row - row % height, column - column % width
        area = np.minimum(height, context.size // columns - top) * np.minimum(width, columns - left)
        quota = -(-self.count(height * width) * area // (height * width))
        corner, magnitudes = top * columns + left, np.abs(widen(entries.values))
        order = np.lexsort((-magnitudes, corner))
        place = np.arange(order.size) - np.searchsorted(corner[order], corner[order])
        return np.sort(order[(place < quota[order]) & (magnitudes[order] > 0)])


def _longest(values: Array) -> int:
    """The most values for one call of a kernel: what is widened should stay in cache."""
    return _BAND if values.itemsize < 4 else _THREAD_FROM


def largest_of(values: Array, k: int, threads: int = 1) -> tuple[Array, Array]:
    """The ascending places of the k largest magnitudes that are not zero, and their working values.

    A sample gives a threshold that a few more than k should pass, one pass collects those, and the
    choice is made among them. If the sample misled, the pass is repeated with a lower threshold.
    Infinity and NaN sort above everything, so any that exist are among those chosen, and refused.
    """
    size = values.size
    if 0 < k <= size and (size <= _longest(values) or (threads == 1 and values.itemsize >= 4)):
        values, room = widen(values), native.largest_bound(size, k)
        places, kept = np.empty(room, I64), np.empty(room, values.dtype)
        count = native.largest(values, k, places, kept)
        finite(count)
        return places[:count], kept[:count]
    return _largest_in_pieces(values, k, threads)


def _largest_in_pieces(values: Array, k: int, threads: int) -> tuple[Array, Array]:
    parts = threads if values.size >= _THREAD_FROM else 1
    length = -(-values.size // parts)
    for least in _thresholds(values, k):
        starts = range(0, values.size, length)
        tasks = [partial(collect, values[at : at + length], least, at, k) for at in starts]
        found = list(run_in_order(tasks, threads))
        places, kept = (
            found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        )
        if places.size >= k:
            break
    if places.size > k:
        native.keep_largest(places, kept, k)
    require_finite(kept[:k])
    return places[:k], kept[:k]


def _thresholds(values: Array, k: int) -> Iterator[int]:
    if values.size >= 1 << 12:
        # The primes keep the stride from lining up with a row.
        size = values.size
        stride = 7 if size < 1 << 15 else 61 if size < 1 << 18 else 251 if size < 1 << 24 else 2039
        sample = widen(values[stride // 2 :: stride].copy())
        expected = k * sample.size / size
        rank = math.ceil(expected + 3.5 * math.sqrt(expected) + 2)
        while rank < sample.size:
            least = native.keep_largest(np.empty(sample.size, I64), sample.copy(), rank)
            if least <= 1:
                break
            yield least
            rank *= 4
    yield 1


def collect(values: Array, least: int, start: int = 0, k: int | None = None) -> tuple[Array, Array]:
    """The places and values whose magnitude has bits of at least `least`.

    Given `k`, it drops those that cannot be among the k largest whenever it holds too many, so its
    memory follows k even if every value is the same.
    """
    working = BY_NUMPY[values.dtype].working
    room = min(1 << 20 if k is None else 3 * k + (1 << 18), values.size)
    places, kept, filled = np.empty(room, I64), np.empty(room, working), 0
    for at, part in chunks(values):
        if filled + part.size > places.size:
            if k is None:
                room = min(4 * places.size, filled + values.size - at)
                places, kept = _moved(places[:filled], room), _moved(kept[:filled], room)
            else:
                cut = native.keep_largest(places[:filled], kept[:filled], k)
                least, filled = min(cut + 1, (1 << 8 * working.itemsize - 1) - 1), k
        filled += native.collect(part, least, start + at, places[filled:], kept[filled:])
    return places[:filled], kept[:filled]


def _moved(array: Array, room: int) -> Array:
    larger = np.empty(room, array.dtype)
    larger[: array.size] = array
    return larger

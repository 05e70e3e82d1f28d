"""The views of a part: its values as they are or less their mean, its live rows, or its entries."""

import math
from collections.abc import Sequence

import numpy as np

from ..._kernels import native
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, F64, Array, widen
from ..segments import ENCODINGS
from .parts import Part

# A mean is worth a look if it holds this share of the energy, and more than this many values'
# worth: its segment costs about what sending so many values would save.
_MEAN_SHARE, _MEAN_VALUES = 0.01, 100
# Dead rows are left out when they are the majority. Fewer cost little in their own entropy class.
_LIVE_ROW_SHARE = 0.5
# Entries are worth a look when this share of the live rows' values or less are not zero. Below the
# second share of the live rows and columns, zeros leave nothing for a matrix to gain.
_ENTRY_SHARE, _ONLY_ENTRY_SHARE = 0.7, 0.05
# Factors need a scale that the working type can hold, and that may lie 2^30 below the values.
_LEAST_FACTOR_UNIT = {4: 2.0**-96, 8: 2.0**-992}
# So few live values may be sent as entries too, which take fewer fixed bytes than rows do.
_FEW_ENTRIES = 1 << 14
_SPREAD_SAMPLE = 1 << 16
_NONE: Array = np.empty(0, F32)


class View:
    """A matrix that stands for a part, as float32 values in `unit`.

    It holds the part's values less `offset`; only its `live_rows`; or only the entries at `places`
    in it. `spread` is how many places each entry could take, as far as their positions' cost goes.
    """

    __slots__ = (
        "columns", "directions", "dtype", "is_entries", "is_range", "live_rows", "offset", "part",
        "places", "relative", "rows", "size", "spread", "strengths", "survey", "unit",
    )  # fmt: skip
    # Its row of what the kernel `survey` gave, once it is in a batch.
    survey: list[float]
    # What turns a sum of its squares into a share of the part's energy, once that is known.
    relative: float

    def __init__(
        self,
        part: Part,
        unit: float = 1.0,
        offset: float = 0.0,
        live_rows: Array | None = None,
        places: Array | None = None,
    ) -> None:
        self.part, self.unit, self.offset = part, unit, offset
        self.live_rows, self.places = live_rows, places
        self.rows = part.rows if live_rows is None else live_rows.size
        self.columns = part.columns
        if places is not None:
            self.rows, self.columns = 1, places.size
        self.size = self.rows * self.columns
        self.dtype, self.spread = part.dtype, 1.0
        # As the kernel `find_directions` gives them.
        self.directions = self.strengths = _NONE
        self.is_entries = places is not None or part.prepared.entries.positions is not None
        # Whether it stands for every position of the part's range.
        self.is_range = live_rows is None and not self.is_entries
        if self.is_entries:
            self.spread = _spread(self.positions(0, min(self.size, _SPREAD_SAMPLE)))

    @property
    def can_be_factored(self) -> bool:
        least = _LEAST_FACTOR_UNIT[self.dtype.working.itemsize]
        return self.part.is_matrix and self.places is None and self.unit >= least

    def basis(self) -> Array | None:
        """The directions on its shorter side, if a later search could start from them."""
        rows, columns, middle = self.rows, self.columns, self.strengths.size * self.rows
        if not middle or self.live_rows is not None or min(rows, columns) <= native.THIN:
            return None
        return (self.directions[:middle] if rows <= columns else self.directions[middle:]).copy()

    def values(self) -> Array:
        """The part's own array if they are that as it is."""
        values = self.part.values
        if self.places is not None:
            values = values[self.places]
        elif self.live_rows is not None:
            values = values.reshape(-1, self.columns)[self.live_rows].ravel()
        if values.dtype == F32 and self.unit == 1:
            return values - F32.type(self.offset) if self.offset else values
        values = widen(values)
        if values.dtype == F32 and self.unit == 1 and not self.offset:
            return values
        scaled = np.empty(self.size, F32)
        # In pieces, so that float64 takes little memory.
        for at in range(0, self.size, 1 << 16):
            piece = np.multiply(values[at : at + (1 << 16)], 1 / self.unit, dtype=F64)
            out = scaled[at : at + piece.size]
            np.subtract(piece, self.offset / self.unit, out, casting="unsafe")
        return scaled

    def put(self, values: Array) -> None:
        """Overwrites the part's values with these, which are this view's."""
        if self.places is not None:
            self.part.values[self.places] = values
        elif self.live_rows is not None:
            rows = self.part.values.reshape(-1, self.columns)
            rows[self.live_rows] = values.reshape(-1, self.columns)
        else:
            self.part.values[:] = values

    def positions(self, start: int, end: int, chosen: Array | None = None) -> Array:
        """In the tensor, of its values from `start` to `end`; or of those `chosen` among them."""
        places = np.arange(start, end) if chosen is None else chosen + start
        if self.places is not None:
            places = self.places[places]
        elif self.live_rows is not None:
            skipped = (self.live_rows - np.arange(self.rows)) * self.columns
            places += skipped[places // self.columns]
        positions = self.part.positions
        return places + self.part.start if positions is None else positions[places]


def stored(reals: Array, views: Sequence[View]) -> Array:
    """Each view's reals, from its unit to the working type that a message holds them in."""
    working, units = views[0].part.prepared.context.dtype.working, [view.unit for view in views]
    if working == F32 and units.count(1) == len(units):
        return reals
    most = np.finfo(working).max
    with np.errstate(over="ignore"):
        return np.asarray((reals.T * np.array(units)).T.clip(-most, most), working, order="C")


def _spread(positions: Array) -> float:
    """Random positions among this many places for each would cost about what these do. It is more
    than 1, since that tells the kernels that they are entries."""
    gaps = np.diff(positions) - 1
    counts = np.bincount(np.frexp(gaps)[1], minlength=1)
    shares = counts / max(gaps.size, 1)
    bits = float(shares @ (np.maximum(np.arange(counts.size) - 1, 0) - np.log2(shares + 1e-30)))
    # The entropy of a geometric gap, inverted closely enough.
    return 1.01 + (math.exp2(bits) - 1) ** 2 / (math.exp2(bits) * math.e)


def _has_mean(survey: list[float], size: int) -> bool:
    least = min(max(_MEAN_VALUES / size, _MEAN_SHARE), 0.5) * survey[native.ENERGY]
    return size > 1 and survey[native.MEAN] ** 2 * size > least


def may_have_others(plain: View) -> bool:
    survey = plain.survey
    return 0 < survey[native.NONZEROS] <= _ENTRY_SHARE * plain.size or _has_mean(survey, plain.size)


def other_views(plain: View, row_energies: Array) -> tuple[list[View], bool]:
    """Those worth measuring, and whether the plain view still is."""
    part, unit, views, keeps_plain = plain.part, plain.unit, [], True
    context, dense = part.prepared.context, part.prepared.entries.positions is None
    survey = plain.survey
    mean, nonzeros = survey[native.MEAN], survey[native.NONZEROS]
    if dense and _has_mean(survey, part.size):
        offset = min(abs(mean * unit), float(np.finfo(context.dtype.working).max))
        offset = float(context.dtype.working.type(math.copysign(offset, mean)))
        views += [View(part, unit, offset)] if offset else []
    if dense and part.size > ENCODINGS[context.index_encoding].max_span:
        return views, True
    live_rows, rows = np.flatnonzero(row_energies), survey[native.LIVE_ROWS]
    crossed = rows * survey[native.LIVE_COLUMNS]
    has_entries = nonzeros <= min(_ENTRY_SHARE * rows * part.columns, MAX_ENTRIES)
    few_rows = rows <= _LIVE_ROW_SHARE * part.rows
    if has_entries or (few_rows and nonzeros <= _FEW_ENTRIES):
        matrix = part.values.reshape(part.rows, part.columns)
        found = np.flatnonzero(widen(matrix[live_rows].ravel()))
        places = live_rows[found // part.columns] * part.columns + found % part.columns
        views.append(View(part, unit, places=places))
    if has_entries and (not dense or nonzeros < _ONLY_ENTRY_SHARE * crossed):
        keeps_plain = False
    elif few_rows:
        views.append(View(part, unit, live_rows=live_rows))
        keeps_plain = False
    return views, keeps_plain

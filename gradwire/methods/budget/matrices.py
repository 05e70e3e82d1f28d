"""`Matrices`: a batch of views in one array, and what the kernels find out about them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ..._kernels import NOTHING, native
from ...errors import GradwireError
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, I64, Array
from ...tensors.statistics import largest, unit_of
from . import constants
from .effort import Effort
from .views import View

# Within these magnitudes float32 holds the kernels' sums of squares.
_LEAST, _GREATEST = 2.0**-32, 2.0**32
# Factors that are more than this share of a matrix save nothing. Nor do any of a smaller matrix.
_FACTOR_SHARE, _FACTORS_FROM = 0.6, 64
# A small matrix gets this many directions, whatever share of its side that is.
_FEW_DIRECTIONS = 8


def most_directions(rows: int, columns: int) -> int:
    """What the format and a reader's default limits allow."""
    return min(rows, columns, MAX_ENTRIES // columns, 256)


@lru_cache(maxsize=1024)
def rank_to_seek(rows: int, columns: int, effort: Effort) -> int:
    if rows * columns < _FACTORS_FROM:
        return 0
    few = max(min(rows, columns) // effort.share, _FEW_DIRECTIONS)
    saving = int(_FACTOR_SHARE * rows * columns / (rows + columns))
    return min(effort.rank, few, saving, most_directions(rows, columns))


class Matrices:
    """It is surveyed at once, and keeps its values until `release`."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        self.shapes = np.array([(view.rows, view.columns) for view in views], I64)
        self.ends = list(accumulate([view.size for view in views]))
        self.size, self.longest = (
            self.ends[-1],
            max([max(view.rows, view.columns) for view in views]),
        )
        self.lines = sum([view.rows + view.columns for view in views])
        # What a kernel needs to turn a narrow matrix on its side, or for a weight for each line.
        narrow = [view.size + view.rows for view in views if view.columns < native.NARROW]
        self.scratch_size = max([self.longest, *narrow])
        self.ranks = np.zeros(len(views), I64)
        self.directions = self.strengths = NOTHING
        self._values: Array | None = None
        for view in views:
            if view.part.values.itemsize == 8 and not view.offset:
                self._rescale(view, view.part.values)
        self._survey()
        tops = [(view, view.survey[native.LARGEST]) for view in views]
        if odd := [view for view, top in tops if top and not _LEAST <= top <= _GREATEST]:
            for view in odd:
                self._rescale(view, view.values(), view.unit)
            self.release()
            self._survey()

    @staticmethod
    def _rescale(view: View, values: Array, unit: float = 1.0) -> None:
        try:
            view.unit = unit_of(largest(values) * unit or unit)
        except GradwireError as error:
            raise error.at(view.part.prepared.context.name) from None

    def _survey(self) -> None:
        self.energies = np.empty(self.lines, F32)
        self.survey = np.empty((len(self.views), native.SURVEY_FIELDS))
        scratch = np.empty(self.scratch_size, F32)
        native.survey(self.values(), self.shapes, self.energies, self.survey, scratch)
        for view, survey in zip(self.views, self.survey.tolist(), strict=True):
            view.survey = survey

    def values(self) -> Array:
        if self._values is None:
            arrays = [view.values() for view in self.views]
            self._values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return self._values

    def release(self) -> None:
        self._values = None

    def find_directions(self, ranks: list[int], passes: int, start: Array | None = None) -> None:
        """It starts from these bases, or else from the last message's where a part has them."""
        if not any(ranks):
            return
        bases, warm, size = [], bytearray([start is not None]) * len(ranks), 0
        for place, (view, rank) in enumerate(zip(self.views, ranks, strict=True)):
            size += rank * (view.rows + view.columns)
            part, basis = view.part, view.part.warm.basis
            if basis is not None and view.live_rows is None:
                length = rank * min(view.rows, view.columns)
                if basis.size == length * part.count:
                    bases.append(basis[part.place * length : (part.place + 1) * length])
                    warm[place] = True
        if start is None:
            start = np.concatenate(bases) if bases else NOTHING
        self.ranks = np.array(ranks, I64)
        self.directions, self.strengths = np.empty(size, F32), np.empty(sum(ranks), F32)
        native.find_directions(
            *(self.values(), self.shapes, self.survey, self.energies, self.ranks, passes),
            *(warm, start, self.directions, self.strengths),
            np.empty(native.find_directions_scratch(self.shapes, self.ranks), F32),
        )

    def bases(self) -> list[Array | None]:
        """For each view, the directions on its shorter side, if a search could start from them."""
        bases: list[Array | None] = []
        at = 0
        for view, rank in zip(self.views, self.ranks.tolist(), strict=True):
            middle = at + rank * view.rows
            start, at = at, middle + rank * view.columns
            if (
                not rank
                or view.live_rows is not None
                or min(view.rows, view.columns) <= native.THIN
            ):
                bases.append(None)
                continue
            short = slice(start, middle) if view.rows <= view.columns else slice(middle, at)
            bases.append(self.directions[short].copy())
        return bases

    def forecast(self, terms: Array) -> tuple[Array, Array, Array]:
        """What each curve is for, and its sizes and errors, as the kernel `forecast` has them."""
        room = len(self.views) * native.forecast_bound(max(self.ranks.tolist()))
        curves = np.empty((room, native.CURVE_FIELDS))
        sizes, odds = np.empty((2, room, native.POINTS), F32)
        count = native.forecast(
            *(self.values(), self.shapes, self.survey, self.energies, terms),
            *(self.ranks, self.directions, self.strengths, constants.for_kernels()),
            *(curves, sizes, odds, np.empty(native.forecast_scratch(), F32)),
        )
        self.energies = NOTHING
        return curves[:count], sizes[:count], odds[:count]

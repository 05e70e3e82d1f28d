"""Analysing a batch of parts: the views of them that are worth measuring, and their curves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...errors import GradwireError
from ...tensors.dtypes import F32, I64, Array
from ...tensors.statistics import largest, unit_of
from ..entries import Entries
from . import constants
from .blending import GREATEST, LEAST, SurveyedEntries
from .effort import Effort
from .matrices import Matrices, joined
from .parts import Part, in_batches
from .terms import terms_of
from .views import View, may_have_others, other_views


class Measured(NamedTuple):
    """The curves of some views, and the terms of each, as the kernel `forecast` has them."""

    fields: Array
    sizes: Array
    odds: Array
    terms: Array
    views: Sequence[View]


class Surveyed(Matrices):
    """It gives each view its `survey`, and a `unit` if it needs one. `energies` are the lines'."""

    def __init__(self, views: Sequence[View], known: Entries | None = None) -> None:
        """`known` may hold the survey of a lone, plain view."""
        super().__init__(views)
        for view in views:
            if view.dtype.size == 8 and not view.offset:
                _rescale(view, view.part.values, 1.0)
        self._survey(known)
        tops = [(view, view.survey[native.LARGEST]) for view in views]
        if odd := [view for view, top in tops if top and not LEAST <= top <= GREATEST]:
            for view in odd:
                _rescale(view, view.values(), view.unit)
            self._survey()
        self.ranks, self.directions, self.strengths = np.zeros(len(views), I64), NOTHING, NOTHING

    def _survey(self, known: Entries | None = None) -> None:
        self.values = self.load()
        if isinstance(known, SurveyedEntries) and known.values is self.values:
            self.survey, self.energies = known.survey, known.energies
        else:
            self.survey = np.empty((len(self.views), native.SURVEY_FIELDS))
            self.energies, scratch = np.empty(self.lines, F32), np.empty(self.scratch_size, F32)
            native.survey(self.values, self.shapes, self.energies, self.survey, scratch)
        for view, survey in zip(self.views, self.survey.tolist(), strict=True):
            view.survey = survey

    def _surveyed(self) -> tuple[Array, Array, Array, Array]:
        return self.values, self.shapes, self.survey, self.energies

    def find_directions(self, ranks: list[int], passes: int, start: Array | None = None) -> None:
        """Gives each view its own. The search starts from these bases, or else from the last
        message's where a part has them."""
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
            start = joined(bases) if bases else NOTHING
        self.ranks = np.array(ranks, I64)
        self.directions, self.strengths = np.empty(size, F32), np.empty(sum(ranks), F32)
        scratch = np.empty(native.find_directions_scratch(self.shapes, self.ranks), F32)
        search, found = (self.ranks, passes, warm, start), (self.directions, self.strengths)
        native.find_directions(*self._surveyed(), *search, *found, scratch)
        at = first = 0
        for view, rank in zip(self.views, ranks, strict=True):
            view.directions = self.directions[at : (at := at + rank * (view.rows + view.columns))]
            view.strengths = self.strengths[first : (first := first + rank)]

    def measure(self, dropped: set[View], effort: Effort) -> Measured:
        ranks, rows = [], []
        for view in self.views:
            used = view.survey[native.ENERGY] > 0 and view not in dropped
            factored = used and view.can_be_factored
            ranks.append(effort.rank_to_seek(view.rows, view.columns) if factored else 0)
            view.relative = 2.0 ** min(2 * math.log2(view.unit) - view.part.log_energy, 1000)
            rows.append(terms_of(view, used, effort.trellis))
        self.find_directions(ranks, effort.passes)
        room, terms = len(ranks) * native.forecast_bound(max(ranks)), np.array(rows, float)
        fields = np.empty((room, native.CURVE_FIELDS))
        sizes, odds = np.empty((2, room, native.POINTS), F32)
        found = self.ranks, self.directions, self.strengths
        fitted, scratch = constants.for_kernels(), np.empty(native.forecast_scratch(), F32)
        count = native.forecast(
            *self._surveyed(), terms, *found, fitted, fields, sizes, odds, scratch
        )
        return Measured(fields[:count], sizes[:count], odds[:count], terms, self.views)


def _rescale(view: View, values: Array, unit: float) -> None:
    try:
        view.unit = unit_of(largest(values) * unit or unit)
    except GradwireError as error:
        raise error.at(view.part.prepared.context.name) from None


def analyse(parts: Sequence[Part], effort: Effort) -> list[Measured]:
    """The first holds the plain view of each. It also gives each part its `survey` and energy."""
    plain = Surveyed([View(part) for part in parts], parts[0].prepared.entries)
    others: list[View] = []
    dropped, start = set(), 0
    for view in plain.views:
        view.part.survey = view.survey
        if energy := view.survey[native.ENERGY]:
            view.part.log_energy = math.log2(energy) + 2 * math.log2(view.unit)
        if may_have_others(view):
            views, keeps_plain = other_views(view, plain.energies[start : start + view.rows])
            others += views
            if not keeps_plain:
                dropped.add(view)
        start += view.rows + view.columns
    measured = [plain.measure(dropped, effort)]
    del plain
    return measured + [Surveyed(views).measure(dropped, effort) for views in in_batches(others)]

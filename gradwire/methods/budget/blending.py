"""Adding an `Encoder`'s residual to a large matrix and surveying the sum, in one pass."""

import numpy as np

from ..._kernels import native
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, Array
from ..entries import Entries
from .parts import BATCHED_UP_TO, layouts_of

# Within these magnitudes float32 holds the kernels' sums of squares.
LEAST, GREATEST = 2.0**-32, 2.0**32


class SurveyedEntries(Entries):
    """All of a matrix, with what the kernel `survey` gives for it."""

    __slots__ = ("energies", "survey")

    def __init__(self, values: Array, survey: Array, energies: Array) -> None:
        super().__init__(values)
        self.survey, self.energies = survey, energies


def surveyed_columns(values: Array, shape: tuple[int, ...]) -> int:
    """The columns of a dense tensor that `blend_and_survey` can serve, or else 0."""
    if values.size <= BATCHED_UP_TO or values.dtype != F32 or len(layouts_of(shape)) > 1:
        return 0
    ((_, rows, columns),) = layouts_of(shape)
    return columns if min(rows, columns) >= native.NARROW and columns <= MAX_ENTRIES else 0


def blend_and_survey(
    kept: Array, factor: float, given: Array, out: Array, columns: int
) -> tuple[SurveyedEntries, float] | None:
    """out = factor * kept + given, and its sum of squares. None if float32 cannot hold that."""
    survey = np.empty((1, native.SURVEY_FIELDS))
    energies = np.empty(out.size // columns + columns, F32)
    native.blend_and_survey(kept, factor, given, columns, out, energies, survey)
    found = survey[0].tolist()
    if found[native.LARGEST] and not LEAST <= found[native.LARGEST] <= GREATEST:
        return None
    return SurveyedEntries(out, survey, energies), found[native.ENERGY]

"""`Matrices`: some views laid one after the other, so that one kernel call can serve them all."""

from collections.abc import Sequence

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import I64, Array
from .views import View


def joined(arrays: list[Array]) -> Array:
    """A lone array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class Matrices:
    """`ends` says where each view's values end, and `lines` counts all rows and columns."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views, self.ends = views, list[int]()
        sides, end, narrow = list[int](), 0, 0
        for view in views:
            sides += view.rows, view.columns
            self.ends.append(end := end + view.size)
            if view.columns < native.NARROW:
                narrow = max(narrow, view.size + view.rows)
        self.shapes, self.lines, self.longest = np.array(sides, I64), sum(sides), max(sides)
        # What a kernel needs to turn a narrow matrix on its side, or for a weight for each line.
        self.scratch_size = max(self.longest, narrow)

    def load(self) -> Array:
        """A lone part's own array, if its values are that as it is."""
        return joined([view.values() for view in self.views])

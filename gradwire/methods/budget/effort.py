"""What each level of `effort` spends time on."""

from typing import NamedTuple


class Effort(NamedTuple):
    # The most directions to look for, and the passes over the matrix that refine them.
    rank: int
    passes: int
    trellis: bool
    # Nor are more directions sought than one in this many.
    share: int


EFFORTS = (
    Effort(16, 2, False, 3),
    Effort(32, 2, True, 3),
    Effort(128, 4, True, 3),
    Effort(256, 6, True, 2),
)

"""What each level of `effort` spends time on."""

from typing import NamedTuple


class Effort(NamedTuple):
    # The most directions to look for, and the passes over the matrix that refine them.
    rank: int
    passes: int
    trellis: bool


EFFORTS = (Effort(16, 2, False), Effort(40, 2, True), Effort(128, 4, True), Effort(256, 6, True))

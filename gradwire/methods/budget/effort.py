"""What each level of `effort` spends time on."""

from functools import lru_cache
from typing import NamedTuple

from ...format.wire.limits import MAX_ENTRIES

# Factors that are more than this share of a matrix save nothing. Nor do any of a smaller matrix.
_FACTOR_SHARE, _FACTORS_FROM = 0.6, 64
# A small matrix gets this many directions, whatever share of its side that is.
_FEW_DIRECTIONS = 8


def most_directions(rows: int, columns: int) -> int:
    """What the format and a reader's default limits allow."""
    return min(rows, columns, MAX_ENTRIES // columns, 256)


class Effort(NamedTuple):
    # The most directions to look for, and the passes over the matrix that refine them.
    rank: int
    passes: int
    trellis: bool
    # Nor are more directions sought than one in this many.
    share: int

    def at_rate(self, bits: float) -> "Effort":
        """From a bit a value on there are bytes for more directions, and a link that takes so many
        leaves time to find them."""
        return self._replace(rank=self.rank * 3 // 2) if bits >= 1 else self

    @lru_cache(maxsize=1024)  # noqa: B019 (there are few efforts, and they last)
    def rank_to_seek(self, rows: int, columns: int) -> int:
        if rows * columns < _FACTORS_FROM:
            return 0
        few = max(min(rows, columns) // self.share, _FEW_DIRECTIONS)
        saving = int(_FACTOR_SHARE * rows * columns / (rows + columns))
        return min(self.rank, few, saving, most_directions(rows, columns))


EFFORTS = (
    Effort(16, 2, False, 3),
    Effort(32, 2, True, 3),
    Effort(128, 4, True, 3),
    Effort(256, 6, True, 2),
)

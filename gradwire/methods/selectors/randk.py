"""`randk`: uniformly random entries, whose positions travel as seeds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..._kernels import native
from ...errors import InputError
from ...format.indices.seeded import Seeded
from ...tensors.dtypes import I64
from ...tensors.statistics import require_finite
from ..context import Context
from ..entries import Entries, share
from ..stage import Selector

# log2 of a draw's span. Even a full one is a segment of at most 8 MiB.
_ORDER = 20
# Splitting k among the spans takes time and memory in proportion to their number and to k.
_MAX_SIZE = 1 << 40


@dataclass(frozen=True, kw_only=True)
class RandK(Selector):
    """k distinct uniform positions, times d/k so that the result is unbiased."""

    name = "randk"
    is_seeded = True
    ratio: float | None = None
    k: int | None = None

    def __post_init__(self) -> None:
        self._one_of("ratio", "k")
        self._fraction("ratio")
        self._integer("k", 1)

    def kept(self, d: int) -> int:
        return min(self.k or share(self.ratio or 1, d), d)

    def omega(self, d: int) -> float:
        return d / self.kept(d) - 1

    def choose(self, entries: Entries, context: Context) -> Entries:
        require_finite(entries.values)
        d, k = context.size, self.kept(context.size)
        if entries.positions is None:
            draws = list(_draws(d, k, context))
            positions = np.concatenate([draw.array() for draw in draws])
            chosen = Entries(entries.values[positions], positions, draws)
        else:
            # Most draws would land on zeros, so the entries that are hit are listed instead.
            given, hit = entries.positions, np.zeros(entries.positions.size, bool)
            for draw in _draws(d, k, context, np.unique(given >> _ORDER).tolist()):
                own = slice(*given.searchsorted([draw.start, draw.start + draw.span]))
                drawn = draw.array()
                hit[own] = drawn.take(drawn.searchsorted(given[own]), mode="clip") == given[own]
            chosen = entries.subset(np.flatnonzero(hit))
        # With feedback the gain is scaled by 1 / (1 + omega), which cancels it.
        return chosen if context.feedback else chosen.times(d / k)


def _draws(
    d: int, k: int, context: Context, wanted: Iterable[int] | None = None
) -> Iterator[Seeded]:
    """Counts are hypergeometric, so that together the draws are a uniform choice of k from d."""
    if d > _MAX_SIZE:
        raise InputError(f"randk draws from at most 2^40 positions, not {d}")
    spans = np.minimum(d - np.arange(0, d, 1 << _ORDER), 1 << _ORDER)
    counts = np.array([k])
    if spans.size > 1:
        counts = np.zeros(spans.size, I64)
        native.seeded_split(context.key("split"), d, min(k, d - k), _ORDER, counts)
        counts = counts if k <= d - k else spans - counts
    for n in range(spans.size) if wanted is None else wanted:
        if counts[n]:
            seed = context.key("draw", n)
            yield Seeded(n << _ORDER, int(spans[n]), int(counts[n]), seed, draw=True)

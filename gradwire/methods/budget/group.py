"""`Group`: some parts, all the views of them that are worth measuring, and their curves.

A group is what one thread works on at a time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import Array, widen
from .batch import Attempt, Batch, Orders
from .coded import UNSENT, Coded, decoded
from .effort import Effort
from .matrices import Matrices, rank_to_seek
from .parts import Part, in_batches
from .terms import log_energy, terms_of
from .views import View, may_have_others, other_views

# A smaller matrix has too few rows for a probe to save much.
_PROBED_FROM = 1 << 17


class Measured(NamedTuple):
    """The curves of one batch, as `Matrices.forecast` gives them. `terms` are for each of its
    views, and so are the places of their parts in the group."""

    fields: Array
    sizes: Array
    odds: Array
    terms: Array
    owners: list[int]


class Group:
    def __init__(self, parts: Sequence[Part], effort: Effort, overwrite: bool, keep: bool) -> None:
        """With `keep` it holds on to copies of values between uses."""
        self.parts, self._keep = parts, keep
        plain = Matrices([View(part) for part in parts])
        self.size, self.survey = plain.size, plain.survey
        self.can_be_probed = len(parts) == 1 and self.size >= _PROBED_FROM
        self.log_energies = [log_energy(view) for view in plain.views]
        others, dropped = _other_views(plain)
        self._owners = [list(range(len(parts)))]
        self.batches = [Batch(plain, overwrite)]
        for views in in_batches(list(others)) if others else ():
            self.batches.append(Batch(Matrices(views), overwrite))
            self._owners.append([others[view] for view in views])
        self.bases: list[Array | None] = [None] * len(parts)
        self.measured = [
            self._measure(batch.matrices, owners, dropped, effort)
            for batch, owners in zip(self.batches, self._owners, strict=True)
        ]

    def _measure(
        self, matrices: Matrices, owners: list[int], dropped: set[View], effort: Effort
    ) -> Measured:
        ranks, terms = [], []
        for view, owner in zip(matrices.views, owners, strict=True):
            used = view.survey[native.ENERGY] > 0 and view not in dropped
            factored = used and view.can_be_factored
            ranks.append(rank_to_seek(view.rows, view.columns, effort) if factored else 0)
            view.relative = 2.0 ** min(2 * math.log2(view.unit) - self.log_energies[owner], 1000)
            terms.append(terms_of(view, used, effort.trellis))
        matrices.find_directions(ranks, effort.passes)
        if self.parts[0].prepared.context.needs_reconstruction and any(ranks):
            for owner, basis in zip(owners, matrices.bases(), strict=True):
                self.bases[owner] = self.bases[owner] if basis is None else basis
        table = np.array(terms, float)
        measured = Measured(*matrices.forecast(table), table, owners)
        if not self._keep:
            matrices.release()
        return measured

    def _each(self, orders: Orders) -> list[tuple[Batch, list[int], Orders]]:
        if len(self.batches) == 1:
            return (
                [(self.batches[0], self._owners[0], orders)] if any(orders.chosen.tolist()) else []
            )
        each, first = [], 0
        for batch, owners in zip(self.batches, self._owners, strict=True):
            own = orders.only(slice(first, first := first + len(owners)))
            each += [(batch, owners, own)] if own.chosen.any() else []
        return each

    def close(self) -> None:
        """Leaves the parts' values as they came."""
        for batch in self.batches:
            batch.close()

    def open(self, orders: Orders) -> None:
        self.close()
        for batch, _, own in self._each(orders):
            batch.open(own)

    def probe(self, orders: Orders) -> Coded | None:
        """For an open group of one part."""
        for batch, _, own in self._each(orders):
            return (batch.probe(own) or (0, None))[1]
        return None

    @property
    def is_open(self) -> bool:
        return any(batch.is_open for batch in self.batches)

    def code(self, orders: Orders) -> dict[Batch, Attempt]:
        attempts = {batch: batch.code(own) for batch, _, own in self._each(orders)}
        for batch in attempts:
            batch.rest(self._keep)
        return attempts

    def results(self, attempts: dict[Batch, Attempt]) -> list[tuple[int, Coded]]:
        """Each with the place of its part."""
        return [
            (owners[place], coded)
            for batch, owners in zip(self.batches, self._owners, strict=True)
            for place, coded in (attempts[batch].coded if batch in attempts else ())
        ]

    def subtract(self, attempts: dict[Batch, Attempt], results: Sequence[Coded]) -> list[float]:
        """The sum of squares that the results leave of each part. With feedback its values become
        what they leave."""
        feedback, found = self.parts[0].prepared.context.feedback, dict[int, float]()
        if any(results[place] is not coded for place, coded in self.results(attempts)):
            attempts = {}
        for batch in self.batches:
            if batch not in attempts:
                batch.close()
        for batch, owners in zip(self.batches, self._owners, strict=True):
            if attempt := attempts.get(batch):
                energies = zip(attempt.coded, batch.subtract(attempt, feedback), strict=True)
                found |= {owners[place]: one for (place, _), one in energies if one is not None}
        for place, (part, coded) in enumerate(zip(self.parts, results, strict=True)):
            if coded is UNSENT and place not in found:
                found[place] = 2.0**log if (log := self.log_energies[place]) < 1024 else math.inf
            elif place not in found:
                sent = decoded(part, coded)
                left = part.values if feedback else np.empty_like(sent)
                found[place] = native.blend(sent, -1.0, widen(part.values), left)
                if not math.isfinite(found[place]):
                    native.clamp(left)
        return [found[place] for place in range(len(self.parts))]


def _other_views(plain: Matrices) -> tuple[dict[View, int], set[View]]:
    """Each with the place of its part; and the plain views that they replace."""
    others: dict[View, int] = {}
    dropped, start = set(), 0
    for place, view in enumerate(plain.views):
        if may_have_others(view):
            views, keeps_plain = other_views(view, plain.energies[start : start + view.rows])
            others |= dict.fromkeys(views, place)
            if not keeps_plain:
                dropped.add(view)
        start += view.rows + view.columns
    return others, dropped

"""`Group`: some parts, all the views of them that are worth measuring, and their curves.

A group is what one thread works on at a time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...format.wire.fields import varint
from ...tensors.dtypes import Array, widen
from .batch import Attempt, Batch, Orders, offset_segments
from .coded import UNSENT, Coded, decoded, first_record_bytes, record_bytes
from .curves import log_odds, log_sizes
from .effort import Effort
from .matrices import Forecast, Matrices, rank_to_seek
from .parts import Part, in_batches
from .views import View, other_views, worth_other_views

_DENSE_SHARE = 0.7
_PROBED_FROM = 1 << 17
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}


class Measured(NamedTuple):
    """The curves of a group. `fields` are the kernel `forecast`'s, with views counted through the
    group. For each view: its part, the unit of its steps, and that unit's true log square."""

    fields: Array
    sizes: Array
    odds: Array
    parts: Array
    step_units: Array
    log_units: Array
    spreads: Array
    trellis_steps: Array


class Group:
    def __init__(self, parts: Sequence[Part], effort: Effort, overwrite: bool, keep: bool) -> None:
        """With `keep` it holds on to copies of values between uses."""
        self.parts, self._effort, self._keep = parts, effort, keep
        self.size = sum([part.size for part in parts])
        self.can_be_probed = len(parts) == 1 and self.size >= _PROBED_FROM
        plain = Matrices([View(part) for part in parts])
        self.survey = plain.survey
        units = np.log2([view.unit for view in plain.views]) * 2
        with np.errstate(divide="ignore"):
            self.log_energies = np.log2(self.survey[:, native.ENERGY]) + units
        others, dropped = self._other_views(plain)
        # The place of each view's part.
        owners = [list(range(len(parts)))]
        self.batches = [Batch(plain, overwrite)]
        for views in in_batches(others):
            self.batches.append(Batch(Matrices(views), overwrite))
            owners.append([others[view] for view in views])
        self.bases: list[Array | None] = [None] * len(parts)
        self.views = sum(map(len, owners))
        measured, first = [], 0
        for batch, own in zip(self.batches, owners, strict=True):
            measured.append(self._measure(batch.matrices, own, dropped, first))
            first += len(own)
            if not keep:
                batch.matrices.release()
        self._owners = owners
        self.measured = (
            Measured(*map(np.concatenate, zip(*measured, strict=True))) if others else measured[0]
        )

    @staticmethod
    def _other_views(plain: Matrices) -> tuple[dict[View, int], set[View]]:
        """Each with the place of its part; and the plain views that they replace."""
        others: dict[View, int] = {}
        dropped = set()
        if (places := worth_other_views(plain.survey, plain.shapes)).size:
            ends = plain.shapes.sum(1).cumsum()
            for place in places.tolist():
                view = plain.views[place]
                start = ends[place] - view.rows - view.columns
                energies = plain.energies[start : start + view.rows]
                views, keeps_plain = other_views(view, plain.survey[place].tolist(), energies)
                others |= dict.fromkeys(views, place)
                if not keeps_plain:
                    dropped.add(view)
        return others, dropped

    def _measure(
        self, matrices: Matrices, owners: list[int], dropped: set[View], first: int
    ) -> Measured:
        views, survey, effort = matrices.views, matrices.survey, self._effort
        log_energies, energies = self.log_energies.tolist(), survey[:, native.ENERGY].tolist()
        ranks, framing, extras, shares, means = [], [], [], [], []
        for place, (view, owner, energy) in enumerate(zip(views, owners, energies, strict=True)):
            part, used = view.part, energy > 0 and view not in dropped
            factored = used and view.can_be_factored
            ranks.append(rank_to_seek(view.rows, view.columns, effort) if factored else 0)
            framing.append(_framing(view) if used else -1)
            view.relative = 2.0 ** min(2 * math.log2(view.unit) - log_energies[owner], 1000)
            shares.append(min(energy * view.relative, 1))
            if view.offset:
                means.append(place)
                extras.append(Coded.of(part, (offset_segments(view), (), ()), 1).size)
            else:
                extras.append(-first_record_bytes(part))
        matrices.find_directions(ranks, effort.passes)
        if matrices.views[0].part.prepared.context.needs_reconstruction and any(ranks):
            for owner, basis in zip(owners, matrices.bases(), strict=True):
                self.bases[owner] = self.bases[owner] if basis is None else basis
        trellis_steps = self._trellis_steps(matrices)
        fields, sizes, errors = _with_means(
            matrices.forecast(framing, trellis_steps < np.inf), means
        )
        own = fields[:, native.MATRIX].astype(np.intp)
        sizes += np.array(extras, sizes.dtype)[own, None]
        if means:
            errors *= np.array(shares, errors.dtype)[own, None]
        fields[:, native.MATRIX] += first
        step_units = np.ldexp(1.0, np.frexp(survey[:, native.LARGEST])[1])
        log_units = 2 * (np.log2(step_units) + np.log2([view.unit for view in views]))
        spreads = np.array([view.spread for view in views], float)
        curves = log_sizes(sizes), log_odds(errors)
        return Measured(
            fields, *curves, np.array(owners), step_units, log_units, spreads, trellis_steps
        )

    def _trellis_steps(self, matrices: Matrices) -> Array:
        """The step above which each view may use the trellis. It gains nothing among scattered
        zeros. And where a narrow dtype's own rounding is as coarse as the grid, that undoes small
        errors, while the trellis makes a few large ones."""
        dtype, survey = self.parts[0].dtype, matrices.survey.T
        nonzeros, crossed = (
            survey[native.NONZEROS],
            survey[native.LIVE_ROWS] * survey[native.LIVE_COLUMNS],
        )
        steps = np.where((nonzeros > _DENSE_SHARE * crossed) & self._effort.trellis, 0, np.inf)
        if dtype.is_narrow:
            typical = np.sqrt(survey[native.ENERGY] / np.maximum(nonzeros, 1))
            typical += [abs(view.offset) / view.unit for view in matrices.views]
            steps += typical * 2.0 ** (1 - _FRACTION_BITS[dtype.name])
        return steps

    def _each(self, orders: Orders) -> list[tuple[Batch, list[int], Orders]]:
        if len(self.batches) == 1:
            return [(self.batches[0], self._owners[0], orders)] if orders.chosen.any() else []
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
                found[place] = (
                    2.0**log if (log := float(self.log_energies[place])) < 1024 else math.inf
                )
            elif place not in found:
                sent = decoded(part, coded)
                left = part.values if feedback else np.empty_like(sent)
                found[place] = native.blend(sent, -1.0, widen(part.values), left)
                if not math.isfinite(found[place]):
                    native.clamp(left)
        return [found[place] for place in range(len(self.parts))]


def _framing(view: View) -> float:
    """What each of the view's segments costs beyond what the kernels count."""
    part = view.part
    size = record_bytes(part.prepared) + 1.0
    if part.count > 1:
        size += len(varint(part.start)) + len(varint(part.size))
    if view.live_rows is not None:
        size += 4 + view.rows * math.log2(part.rows / view.rows) / 8
    return size


def _with_means(forecast: Forecast, views: list[int]) -> Forecast:
    """Adds the curves of sending these views' offsets and nothing else."""
    if not views:
        return forecast
    fields = np.zeros((len(views), native.CURVE_FIELDS))
    fields[:, native.MATRIX] = views
    sizes = np.zeros((len(views), native.POINTS), forecast.sizes.dtype)
    return Forecast(*map(np.concatenate, zip(forecast, (fields, sizes, sizes + 1), strict=True)))

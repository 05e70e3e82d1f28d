"""Taking what was sent off the values, for an `Encoder`."""

import math
from functools import partial

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import widen
from ...threads import run_all
from .coded import UNSENT, Coded, Subtracter, decoded
from .parts import Part


def subtract_results(parts: list[Part], results: list[Coded], threads: int) -> list[float]:
    """The sum of squares that its result leaves of each part. With feedback, the part's values
    become what is left."""
    batches: dict[Subtracter, list[int]] = {}
    energies = [0.0] * len(parts)
    for part, coded in zip(parts, results, strict=True):
        if coded.source:
            batches.setdefault(coded.source[0], []).append(coded.source[1])
        else:
            energies[part.number] = _subtract_decoded(part, coded)
    order = sorted(batches, key=lambda batch: -batch.views[0].size)
    tasks = [partial(batch.subtract, batches[batch]) for batch in order]
    for batch, own in zip(order, run_all(tasks, threads), strict=True):
        for place, energy in zip(batches[batch], own, strict=True):
            energies[batch.views[place].part.number] = energy
    return energies


def _subtract_decoded(part: Part, coded: Coded) -> float:
    part.restore()
    if coded is UNSENT:
        return math.exp2(part.log_energy) if part.log_energy < 1024 else math.inf
    sent = decoded(part, coded)
    left = part.values if part.prepared.context.feedback else np.empty_like(sent)
    if not math.isfinite(energy := native.blend(sent, -1.0, widen(part.values), left)):
        native.clamp(left)
    return energy

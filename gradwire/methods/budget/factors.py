"""Directions as a `lowrank` block: integer factors, with each direction's gain in its weight.

Each factor is a unit vector times the direction's strength, in steps, so that a rounding error
costs the same whichever direction it is in.
"""

import numpy as np

from ..._kernels import native
from ...format.coders.rans import Contexts
from ...format.segment import EncodedSegment, Segment, write_segment
from ...format.values import LowRankBlock
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import U16, Array
from ..context import Context
from .scales import Scales
from .subspace import Subspace

# Below a half, this widens the bin of zero, which saves more bits than it costs in error.
_ROUNDING = 0.42
# Codes stay within this, so that weights are large enough to be precise and their products fit.
_WIDEST_CODE = 1500
_WIDEST_PRODUCT = 24000
# Too few codes to pay for contexts.
_CONTEXTS_FROM = 12000

# A low-rank layer: the block of each of its segments, and that segment.
Factors = list[tuple[LowRankBlock, EncodedSegment]]


def most_directions(rows: int, columns: int) -> int:
    """What the format and a reader's default limits allow."""
    return min(rows, columns, MAX_ENTRIES // columns, 256)


def _rounded(factor: Array, multipliers: Array) -> tuple[Array, Array]:
    """The codes, and for each direction the gain that brings them nearest to the factor."""
    codes, sums = np.empty(factor.shape, U16), np.empty((2, len(factor)))
    native.factor_quantize(factor, multipliers, _ROUNDING, codes, sums)
    return codes, sums[0] / np.maximum(sums[1], 1)


def _contexts(factor: Array, multipliers: Array) -> Contexts | None:
    if factor.size < _CONTEXTS_FROM:
        return None
    return Scales(factor, 1.0, multipliers).contexts(0)


def factor_segments(
    subspace: Subspace, rank: int, step: float, unit: float, context: Context
) -> Factors:
    """The first `rank` directions as layer 0. `step` and the strengths are measured in `unit`."""
    left, strengths, right = (part[:rank] for part in subspace)
    rows, columns = left.shape[1], right.shape[1]
    left_top, right_top = (np.maximum(side.max(1), -side.min(1)) for side in (left, right))
    to_left = np.minimum(strengths / step, _WIDEST_CODE / left_top)
    left_codes, gains = _rounded(left, to_left)
    to_right = np.minimum(strengths / step, _WIDEST_CODE / right_top)
    # What one unit of (left code * right code) is worth, which the weight rounds.
    worth = strengths * gains / (to_left * to_right)
    widest = np.floor(left_top * to_left + _ROUNDING + 1e-3)
    sum_bound = 2 * float(strengths @ (left_top * right_top))
    scale = max(float((worth * widest).max()) / _WIDEST_PRODUCT, sum_bound / 2**31)
    weights = np.maximum(np.rint(worth / scale), 1)
    to_right *= worth / (weights * scale)
    right_codes, gains = _rounded(right, to_right)
    weights = np.minimum(np.rint(weights * gains), 32767 // np.maximum(widest, 1))
    kept = np.flatnonzero(weights)
    with np.errstate(over="ignore"):
        scales = np.array([scale * unit], context.dtype.working)
    if not kept.size or not np.finfo(scales.dtype).tiny <= scales[0] < np.inf:
        return []
    if kept.size < rank:
        chosen = (
            x[kept] for x in (left, right, left_codes, right_codes, to_left, to_right, weights)
        )
        left, right, left_codes, right_codes, to_left, to_right, weights = chosen
    right_contexts = _contexts(right, to_right)
    groups = -(-rows * kept.size // (MAX_ENTRIES // 2))
    segments = []
    for group in range(groups):
        top, bottom = rows * group // groups, rows * (group + 1) // groups
        own = np.ascontiguousarray(left[:, top:bottom])
        factors = weights.astype(U16), left_codes[:, top:bottom].ravel(), right_codes.ravel()
        contexts = _contexts(own, to_left), right_contexts
        block = LowRankBlock(bottom - top, columns, kept.size, scales, factors, contexts)
        segment = Segment(0, top * columns, block.count, None, block)
        segments.append((block, write_segment(segment, context.size, context.coder)))
    return segments


def subtract_factors(factors: Factors, values: Array, out: Array, threads: int) -> None:
    """What a low-rank layer leaves of `values`, which may be `out`."""
    for block, encoded in factors:
        part = slice(encoded.segment.start, encoded.segment.start + block.count)
        block.subtract_from(values[part], out[part], threads)

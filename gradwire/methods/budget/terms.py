"""What a forecast must know of a view that its values do not show: framing, offset and dtype."""

import math

import numpy as np

from ..._kernels import native
from ...format.indices import DENSE
from ...format.segment import segment_fields
from ...format.values import TableBlock
from ...format.values.table import write_constant_block
from ...format.wire.fields import varint
from .coded import Coded
from .parts import bands_of
from .views import View

# The trellis gains nothing where more of the live rows and columns than the rest of this are zeros.
_DENSE_SHARE = 0.7
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}


def offset_segments(view: View) -> list[bytes]:
    part, start, segments = view.part, view.part.start, []
    block = write_constant_block(np.array(view.offset, part.dtype.working))
    for height in bands_of(part.rows, part.columns):
        span, size = height * part.columns, part.prepared.context.size
        segments.append(segment_fields(start, span, size, DENSE, TableBlock.id, 0) + block)
        start += span
    return segments


def terms_of(view: View, used: bool, trellis: bool) -> tuple[float, ...]:
    """Its row of the kernel `forecast`'s terms."""
    part, survey = view.part, view.survey
    framing, extra = part.record_bytes + 1.0, -part.saved_bytes
    if part.count > 1:
        framing += len(varint(part.start)) + len(varint(part.size))
    if view.live_rows is not None:
        framing += 4 + view.rows * math.log2(part.rows / view.rows) / 8
    if view.offset:
        extra = Coded.of(part, (offset_segments(view), (), ()), 1).size
    share = survey[native.ENERGY] * view.relative
    step = _trellis_step(view) if trellis else math.inf
    log_unit = 2 * math.log2(view.unit)
    return used, view.offset != 0, framing, extra, share, view.spread, step, log_unit


def _trellis_step(view: View) -> float:
    """Where a narrow dtype's own rounding is as coarse as the grid, that undoes small errors, while
    the trellis makes a few large ones."""
    survey, dtype = view.survey, view.dtype
    nonzeros = survey[native.NONZEROS]
    if nonzeros <= _DENSE_SHARE * survey[native.LIVE_ROWS] * survey[native.LIVE_COLUMNS]:
        return math.inf
    if not dtype.is_narrow:
        return 0.0
    typical = math.sqrt(survey[native.ENERGY] / nonzeros) + abs(view.offset) / view.unit
    return math.ldexp(typical, 1 - _FRACTION_BITS[dtype.name])

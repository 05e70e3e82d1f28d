"""One tensor through a codec's transform, selector and quantizer."""

from typing import NamedTuple

import numpy as np

from ..format.transforms import StoredTransform
from ..format.values import Block
from ..tensors.dtypes import Array, narrow, widen
from ..tensors.statistics import products, safe_unit
from .context import Context
from .entries import Entries
from .plan import Layer, Plan, Rounding
from .prepared import Prepared
from .quantizers.lossless import Raw
from .segments import cut
from .stage import Codec, Quantizer, Transform

# A transform's sums reach at most this many times the largest value, there and back.
_HEADROOM = 2.0**32
_RAW = Raw()


def plan_stages(codec: Codec, prepared: Prepared) -> Plan:
    context, entries, transform = prepared.context, prepared.entries, None
    # A transform would make a sparse tensor dense, so that goes untransformed.
    if codec.transform and entries.values.size and entries.positions is None:
        entries, transform = _transformed(codec.transform, prepared)
    if codec.selector and entries.values.size:
        entries = codec.selector.choose(entries, context)
    elif not transform:
        entries = prepared.without_patched()
    quantizer = codec.quantizer or _RAW
    assert isinstance(quantizer, Quantizer)
    as_elements = quantizer.is_exact and codec.selector and not transform and prepared.base is None
    if as_elements and entries.values.dtype != context.dtype.numpy:
        # The decoder would narrow them anyway, so the extra bits need not travel.
        values = narrow(widen(entries.values), context.dtype)
        entries = Entries(values, entries.positions, entries.draws)
    layers: list[Layer] = []
    sparse = entries.positions is not None
    for own, rounding in quantizer.layers(entries, context) if entries.values.size else ():
        if context.feedback and quantizer.overshoots:
            rounding = LeastSquares(rounding)
        if own.values.size:
            layers.append(cut(len(layers), own, rounding, context, quantizer.segment_values))
            sparse = own.positions is not None
    return prepared.plan(layers, sparse, transform)


def _transformed(stage: Transform, prepared: Prepared) -> tuple[Entries, StoredTransform | None]:
    context, values = prepared.context, prepared.entries.values
    # Values this near overflow go untransformed, since a saturated sum would come back wrong.
    limit = float(np.finfo(context.dtype.working).max) / _HEADROOM
    coefficients = stage.forward(values, context, limit)
    if coefficients is None:
        return prepared.entries, None
    return Entries(coefficients), stage.stored(context)


class LeastSquares(NamedTuple):
    """A rounding whose blocks are scaled to lie nearest their input, so no error exceeds that."""

    rounding: Rounding

    def round(self, values: Array, offset: int, context: Context) -> Block:
        block, wide = self.rounding.round(values, offset, context), widen(values)
        rounded = block.values(wide.dtype)
        crossed, squares, _ = products(wide, rounded, safe_unit(rounded))
        if squares:
            block.scale_by(crossed / squares)
        return block

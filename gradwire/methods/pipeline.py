"""One tensor through a codec's transform, selector and quantizer."""

from functools import partial

import numpy as np

from ..format.transforms import StoredTransform
from ..format.values import Block
from ..tensors.dtypes import Array, widen
from ..tensors.statistics import products, safe_unit
from .codec import Codec
from .context import Entries, Plan
from .exact import Lossless, Raw
from .layout import cut
from .prepared import Layer, Prepared
from .stage import Quantizer, Rounder, Transform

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
    if (
        isinstance(quantizer, Lossless)
        and codec.selector
        and not transform
        and context.base is None
    ):
        entries = quantizer.narrowed(entries, context)
    layers: list[Layer] = []
    sparse = entries.positions is not None
    for own, rounder in quantizer.layers(entries, context) if entries.values.size else ():
        if context.feedback and quantizer.overshoots:
            rounder = partial(_least_squares, rounder)
        if own.values.size:
            layers.append(cut(len(layers), own, rounder, context, quantizer.segment_values))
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


def _least_squares(rounder: Rounder, values: Array, start: int) -> Block:
    """Scales a block to lie nearest its input, so that its error is at most that input."""
    block, wide = rounder(values, start), widen(values)
    rounded = block.values(wide.dtype)
    crossed, squares, _ = products(wide, rounded, safe_unit(rounded))
    if squares:
        block.scale_by(crossed / squares)
    return block

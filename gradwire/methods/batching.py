"""Many small dense tensors of one dtype through a codec together. Each gets the bytes that
`exact.plan_exact` or `pipeline.plan_stages` would give it alone."""

from functools import lru_cache

from ..format.header import ADD, REPLACE, Header
from ..format.indices import DENSE
from ..format.indices.listed import Delta, write_deltas
from ..format.segment import whole_segment_fields
from ..format.values.raw import RawBlock, write_raw_blocks
from ..tensors.dtypes import DType, narrow, widen
from .batch import Batch, Blocks
from .context import Context
from .exact import have_zeros
from .plan import Plan
from .quantizers.lossless import Raw
from .segments import BITMAP_DENSITY, smallest_positions
from .stage import Codec, Quantizer

_RAW = Raw()


def plan_exact_batch(batch: Batch, contexts: list[Context], shrink: bool) -> list[Plan | None]:
    """None for a tensor that does better without its zeros."""
    dtype, fields = contexts[0].dtype, whole_segment_fields(DENSE, RawBlock.id, 0)
    alone = have_zeros(batch.values, batch.ends) if shrink else bytes(len(contexts))
    blocks = write_raw_blocks(batch.values, batch.ends, shrink)
    return [
        None if zeros else Plan(_header(dtype, context.shape, (REPLACE,), False), [fields + block])
        for context, block, zeros in zip(contexts, blocks, alone, strict=True)
    ]


def plan_lossy_batch(
    codec: Codec, batch: Batch, contexts: list[Context]
) -> tuple[list[Plan], Batch | None]:
    """For values in the working type. If the contexts need reconstruction, it also gives the
    entries that a decoder will get."""
    dtype, decode = contexts[0].dtype, contexts[0].needs_reconstruction
    quantizer = codec.quantizer or _RAW
    assert isinstance(quantizer, Quantizer)
    if codec.selector:
        batch = codec.selector.choose_batch(batch)
    counts = batch.counts()
    # The decoder would narrow exact values anyway, so the extra bits need not travel.
    values = narrow(batch.values, dtype) if quantizer.is_exact else batch.values
    # A tensor with no entries has no segment.
    filled = Batch(values, batch.ends[counts > 0], batch.positions)
    blocks = quantizer.write_batch(filled, decode) if values.size else Blocks(0, [], values)
    if batch.positions is None:
        fields = whole_segment_fields(DENSE, blocks.id, 0)
        plans = [
            Plan(_header(dtype, context.shape, (ADD,), False), [fields + block])
            for context, block in zip(contexts, blocks.data, strict=True)
        ]
    else:
        plans = _sparse_plans(filled, blocks, counts.tolist(), contexts)
    if not decode:
        return plans, None
    assert blocks.values is not None
    return plans, Batch(widen(narrow(widen(blocks.values), dtype)), batch.ends, batch.positions)


def _sparse_plans(
    filled: Batch, blocks: Blocks, counts: list[int], contexts: list[Context]
) -> list[Plan]:
    positions, dtype, plans, end = filled.positions, contexts[0].dtype, [], 0
    assert positions is not None
    written = zip(write_deltas(positions, filled.ends), blocks.data, strict=True)
    for context, count in zip(contexts, counts, strict=True):
        if not count:
            plans.append(Plan(_header(dtype, context.shape, (), True), []))
            continue
        (index, block), encoding, end = next(written), Delta.id, end + count
        if count >= BITMAP_DENSITY * context.size:
            where, parts = smallest_positions(
                0, context.size, positions[end - count : end], context
            )
            encoding, index = where.id, b"".join(parts or where.write(context.coder))
        segment = whole_segment_fields(encoding, blocks.id, count) + index + block
        plans.append(Plan(_header(dtype, context.shape, (ADD,), True), [segment]))
    return plans


@lru_cache(maxsize=1024)
def _header(dtype: DType, shape: tuple[int, ...], kinds: tuple[int, ...], sparse: bool) -> Header:
    return Header(dtype, shape, kinds, sparse)

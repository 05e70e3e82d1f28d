"""`lossless` and `raw`: every bit kept. Alone in a codec, they go through `exact.plan_exact`."""

from dataclasses import dataclass

from ...format.values import Block, RawBlock
from ...format.values.raw import write_raw_blocks
from ...tensors.dtypes import Array
from ...tensors.statistics import require_finite
from ..batch import Batch, Blocks
from ..context import Context
from ..plan import Rounding
from ..stage import Quantizer


@dataclass(frozen=True)
class Lossless(Quantizer):
    """Every bit kept, in as few bytes as byte planes and sparsity allow."""

    name = "lossless"
    overshoots = False
    is_exact = True

    def omega(self, d: int) -> float:
        return 0.0

    def prepare(self, values: Array, context: Context) -> Rounding:
        return self

    def round(self, values: Array, offset: int, context: Context) -> Block:
        require_finite(values)
        return RawBlock(values, self.shrinks)

    @property
    def takes_batches(self) -> bool:
        # A subclass may round otherwise.
        return type(self) in (Lossless, Raw)

    def write_batch(self, batch: Batch, decode: bool) -> Blocks:
        require_finite(batch.values)
        blocks = write_raw_blocks(batch.values, batch.ends, self.shrinks)
        return Blocks(RawBlock.id, blocks, batch.values)


@dataclass(frozen=True)
class Raw(Lossless):
    """Every bit kept, with no attempt to shrink the values."""

    name = "raw"
    shrinks = False

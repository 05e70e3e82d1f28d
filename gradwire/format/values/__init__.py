"""The value blocks: how a segment gives a value to each of its positions."""

from .affine import AffineBlock
from .block import Block
from .grid import GridBlock
from .lowrank import LowRankBlock
from .raw import RawBlock
from .steps import StepsBlock
from .table import TableBlock

__all__ = ["BLOCKS", "AffineBlock", "Block", "GridBlock", "LowRankBlock", "RawBlock", "TableBlock"]

# By id.
BLOCKS: tuple[type[Block], ...] = (
    RawBlock,
    AffineBlock,
    TableBlock,
    GridBlock,
    LowRankBlock,
    StepsBlock,
)

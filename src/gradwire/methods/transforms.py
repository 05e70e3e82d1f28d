"""`dct` and `rotate`: orthonormal changes of basis before selection and rounding."""

from dataclasses import dataclass

from ..layers.transforms import MAX_ORDER, MAX_TILE, Rotation, TiledDct
from .job import Context
from .stage import Transform


@dataclass(frozen=True, kw_only=True)
class Dct(Transform):
    """The DCT-II of each `tile` by `tile` square; below rank 2, of each run of `tile` values."""

    name = "dct"
    tile: int = 64

    def __post_init__(self) -> None:
        self._integer("tile", 1, MAX_TILE)

    def stored(self, context: Context) -> TiledDct:
        return TiledDct(self.tile)


@dataclass(frozen=True, kw_only=True)
class Rotate(Transform):
    """Seeded random signs, then a Hadamard transform of each `block`, to even out magnitudes."""

    name = "rotate"
    block: int = 1 << 16

    def __post_init__(self) -> None:
        self._integer("block", 1, 1 << MAX_ORDER)
        if self.block & (self.block - 1):
            raise self._wrong("block", "a power of two")

    def stored(self, context: Context) -> Rotation:
        return Rotation(self.block.bit_length() - 1, context.key("rotate"))

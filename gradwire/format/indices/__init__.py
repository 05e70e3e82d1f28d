"""The index encodings: how a segment says which positions its values belong to."""

from .bitmap import Bitmap
from .exponent import Exponent
from .listed import Delta, Int32, Int64
from .positions import Positions
from .seeded import Seeded

DENSE = 0

# By id. The dense encoding has no fields, and so no class.
ENCODINGS: tuple[type[Positions] | None, ...] = (
    None,
    Int32,
    Int64,
    Delta,
    Bitmap,
    Seeded,
    Exponent,
)

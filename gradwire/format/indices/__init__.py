"""The index encodings: how a segment says which positions its values belong to."""

from collections.abc import Callable

from ..wire.fields import Cursor
from .bitmap import Bitmap
from .listed import Delta, Int32, Int64
from .positions import Positions
from .seeded import Seeded

DENSE = 0

# By id. The dense encoding has no fields, and so no class.
ENCODINGS: tuple[Callable[[Cursor, int, int, int], Positions] | None, ...] = (
    None,
    Int32.read,
    Int64.read,
    Delta.read,
    Bitmap.read,
    Seeded.read,
)

"""Section 5.5: tied tensors."""

from dataclasses import replace

from .refusals import require
from .tensors import Description


def in_place_of(tied: Description, earlier: Description) -> Description:
    """Give the description that a tied tensor is decoded with."""
    require(earlier.extension.shared, "tie")
    require(earlier.dtype == tied.dtype and earlier.shape == tied.shape, "tie")
    # The tied tensor is not itself marked *shared*, so no later one may be tied to it.
    return replace(earlier, name=tied.name, extension=replace(earlier.extension, shared=False))

"""`budget`: ask for a size or an error.

A tensor is seen as a matrix with a few strong directions, whose rows and columns differ in scale.
The directions go in a low-rank layer (`subspace`, `factors`). What the decoded factors leave goes
on a trellis-coded grid (`residual`), under entropy tables picked by row and column (`scales`).
One step serves the whole message, which is what moves bits to the tensors that need them; it is
found from each tensor's `forecast`, and corrected as tensors are coded (`control`).
"""

from .stage import Budget

__all__ = ["Budget"]

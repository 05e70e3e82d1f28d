"""`budget`: ask for a size or an error. docs/budget.md explains the algorithm.

Tensors are cut into `parts`, and each part is seen in one or more `views`. Their `analysis` takes
many at a time, and measures a curve of error against bytes for each way to code each: some rank of
`factors`, and a `grid` for what they leave. Coding a part `exactly` is a curve of one point.
`allocate` picks a point on one curve for each part, and `control` corrects the curves as each
`batch` is really coded, until the cap is met.
"""

from .stage import Budget

__all__ = ["Budget"]

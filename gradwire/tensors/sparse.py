"""`Sparse`: a tensor given as entries."""

import math
import operator
from typing import Any

import numpy as np

from ..errors import InputError
from .arrays import read_entries
from .frameworks import converter_like

_MAX_RANK = 255


def _listed_as_array(part: Any) -> Any:
    return np.asarray(part) if isinstance(part, list | tuple | int | float | complex) else part


class Sparse:
    """A tensor of `shape` that is zero except for `values` at the flat `indices`.

    Both are one-dimensional arrays of any kind that `encode` takes. The indices are integers in any
    order, without repeats; that is checked when the tensor is used. `decode` gives them ascending,
    as int64.
    """

    __slots__ = ("indices", "shape", "values")

    def __init__(self, indices: Any, values: Any, shape: Any) -> None:
        try:
            dimensions = shape if hasattr(shape, "__len__") else (shape,)
            self.shape: tuple[int, ...] = tuple(map(operator.index, dimensions))
        except TypeError:
            raise InputError(f"a shape is a sequence of integers, not {shape!r}") from None
        if len(self.shape) > _MAX_RANK:
            raise InputError(f"a tensor has at most {_MAX_RANK} dimensions, not {len(self.shape)}")
        if any(n < 0 for n in self.shape) or math.prod(filter(None, self.shape)) >> 63:
            raise InputError(f"no tensor has the shape {self.shape}")
        try:
            self.indices, self.values = _listed_as_array(indices), _listed_as_array(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"a Sparse's lists must make arrays: {error}") from None

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def to_dense(self) -> Any:
        """An array of the same kind as `values`, on the same device."""
        source = read_entries(self.indices, self.values, self.shape)
        return converter_like(self.values)(source.dense().reshape(self.shape))

    def __getstate__(self) -> object:
        # Pickle's oldest protocols take a class with slots only if it defines this.
        return super().__getstate__()

    def __repr__(self) -> str:
        return f"Sparse({len(self.values)} entries, shape={self.shape})"

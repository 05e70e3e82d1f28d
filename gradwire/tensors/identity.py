"""Where an array or a tensor lies, by which tied weights are found."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from .._kernels import native
from .dtypes import Array
from .frameworks import is_torch


def address_of(array: Array) -> int:
    return native.address(array) if array.flags.c_contiguous else array.ctypes.data


def identity_of(array: Any) -> Hashable:
    """Equal for two live arrays of one dtype only if they are the same view of the same memory."""
    if isinstance(array, np.ndarray):
        return "cpu", address_of(array), array.shape, array.strides, array.dtype.isnative
    if is_torch(array) and not array.is_neg() and not array.is_conj():
        # Other layouts, and subclasses that wrap other tensors, have no memory of their own.
        with suppress(RuntimeError):
            if array.untyped_storage().data_ptr():
                strides = tuple(step * array.element_size() for step in array.stride())
                return str(array.device), array.data_ptr(), tuple(array.shape), strides, True
    return id(array)

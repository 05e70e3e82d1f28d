"""The dtypes in which tensors are worked on, and a quick test for NaN and infinity."""

import cmath
from collections.abc import Iterable
from functools import reduce
from operator import add

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def all_finite(tensors: Iterable[Tensor]) -> bool:
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            by_device.setdefault(tensor.device, []).append(values)
    return all(map(_finite_on_one_device, by_device.values()))


def _finite_on_one_device(floats: list[Tensor]) -> bool:
    # A sum is one pass with no mask to allocate. It can overflow, so only a finite one is proof.
    quick = reduce(add, (tensor.to(working_dtype(tensor.dtype)).sum() for tensor in floats))
    if cmath.isfinite(quick.item()):
        return True
    return all(tensor.to(working_dtype(tensor.dtype)).isfinite().all() for tensor in floats)

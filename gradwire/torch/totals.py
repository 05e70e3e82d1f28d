"""Weighted sums of decoded tensors, on the device where they are wanted.

Each value takes one rounded product and one rounded sum, in rank order. Nothing can be fused or
reordered, so ranks on different hardware reach the same bits. Sparse messages stay sparse until
they are on the device.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

import gradwire as gw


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
    quick = sum(tensor.to(working_dtype(tensor.dtype)).sum() for tensor in floats)
    if torch.as_tensor(quick).isfinite():
        return True
    return all(tensor.to(working_dtype(tensor.dtype)).isfinite().all() for tensor in floats)


class Total:
    """The sum for one tensor, in float32 or wider. Integers and flags take their maximum."""

    def __init__(self, like: Tensor, weight: float) -> None:
        self._like, self._weight, self._dtype = like, weight, working_dtype(like.dtype)
        self._sums = like.is_floating_point() or like.is_complex()
        self._dense: Tensor | None = None
        self._entries: list[tuple[Tensor, Tensor]] = []

    def add(self, part: Tensor | gw.Sparse) -> None:
        """Takes `part` over, and may change it."""
        if self._like.is_sparse:
            indices, values = _entries(part)
            self._entries.append((indices, self._weighted(values)))
        elif isinstance(part, gw.Sparse) and self._sums:
            if self._dense is None:
                self._dense = self._like.new_zeros(self._like.numel(), dtype=self._dtype)
            self._dense.index_add_(0, part.indices, self._weighted(part.values))
        else:
            dense = part.to_dense() if isinstance(part, gw.Sparse) else part
            flat = self._weighted(dense).reshape(-1)
            if self._dense is None:
                self._dense = flat
            else:
                self._dense = self._dense.add_(flat) if self._sums else self._dense.maximum(flat)

    def result(self) -> Tensor:
        like = self._like
        if self._dense is not None:
            return self._dense.view(like.shape)
        outer, inner = like.shape[: like.sparse_dim()], like.shape[like.sparse_dim() :]
        run = max(math.prod(inner), 1)
        rows = torch.unique(torch.cat([indices // run for indices, _ in self._entries]))
        block = torch.zeros(len(rows) * run, dtype=self._dtype, device=like.device)
        for indices, values in self._entries:
            places = torch.searchsorted(rows, indices // run) * run + indices % run
            block.index_add_(0, places, values)
        return torch.sparse_coo_tensor(
            torch.stack(torch.unravel_index(rows, outer)),
            block.view(len(rows), *inner),
            like.shape,
            is_coalesced=True,
            check_invariants=False,
        )

    def _weighted(self, values: Tensor) -> Tensor:
        values = values.to(self._dtype)
        # Weighting before adding keeps a mean of finite values finite.
        return values.mul_(self._weight) if self._sums and self._weight != 1 else values


def _entries(part: Tensor | gw.Sparse) -> tuple[Tensor, Tensor]:
    """Flat indices, and their values."""
    if isinstance(part, gw.Sparse):
        return part.indices, part.values
    part = part.coalesce() if part.is_sparse else part.to_sparse()
    starts = torch.zeros(part.indices().shape[1], dtype=torch.int64, device=part.device)
    for axis, along in enumerate(part.indices()):
        starts += along * math.prod(part.shape[axis + 1 :])
    run = torch.arange(math.prod(part.shape[part.sparse_dim() :]), device=part.device)
    return (starts[:, None] + run).reshape(-1), part.values().reshape(-1)

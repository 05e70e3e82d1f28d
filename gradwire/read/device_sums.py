"""An `Accumulator`'s sums as torch tensors, on the device where they are wanted.

Each value takes one rounded product and one rounded sum, as on the host. Nothing can be fused or
reordered, so all hardware reaches the same bits. Sparse tensors cross to the device as entries.
"""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..tensors.dtypes import DType
from ..tensors.frameworks import Converter, is_wrapper, to_torch
from ..tensors.structure import Key
from .sums import Sum, host_reals


class DeviceSum(Sum):
    """A dense float or complex tensor, which takes no memory until values come.

    Complex values are kept as pairs, since complex arithmetic would spread an infinity as NaN.
    """

    def __init__(self, dtype: DType, like: Tensor, to_result: Converter) -> None:
        # A meta tensor describes a shape and has no place, so the sums stay on the host.
        self._device = torch.device("cpu") if like.is_meta else like.device
        self._layout = like.layout
        self._first_type = torch.float32 if dtype.is_narrow else like.dtype.to_real()
        super().__init__(dtype, tuple(like.shape), to_result)

    def clear(self) -> None:
        self._type = self._first_type
        self._sums: Tensor | None = None

    def read(self, key: Key, tensor: Any) -> tuple[Any, Any]:
        dense = isinstance(tensor, Tensor) and tensor.layout == self._layout == torch.strided
        # A wrapper's clone would become the sum, and its class would then do the arithmetic.
        if dense and not (is_wrapper(tensor) or tensor.is_meta):
            return None, tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
        return super().read(key, tensor)

    def stage(self, positions: Any, values: Any, wide: bool) -> tuple[Self, Any, Tensor]:
        target = self
        if wide:
            target = copy.copy(self)
            target._type = torch.float64
            target._sums = None if self._sums is None else self._sums.to(torch.float64)
        elif self._sums is not None and self._sums.is_inference():
            # Outside inference mode, torch refuses to add to what was made in it.
            self._sums = self._sums if torch.is_inference_mode_enabled() else self._sums.clone()
        values = values.to(self._device) if isinstance(values, Tensor) else self.to_result(values)
        values = torch.view_as_real(values) if self.parts == 2 else values
        return target, None if positions is None else self.to_result(positions), values

    def add(self, positions: Tensor | None, values: Tensor, factor: float, weight: float) -> None:
        values = self._scaled(values, factor)
        if positions is not None:
            self._sums = self._flat().index_add_(0, positions, values)
        else:
            self._sums = values if self._sums is None else self._sums.add_(values)

    def total(self, shared: bool) -> Tensor:
        return self._unpaired(self._flat() if shared else self._flat().clone()).view(self.shape)

    def mean(self, weight: float | None, finite: bool) -> Tensor:
        return self._mean_of(self._flat(), weight, finite).view(self.shape)

    def _scaled(self, values: Tensor, factor: float) -> Tensor:
        values = values if values.dtype == self._type else values.to(self._type)
        return values.mul_(factor) if self.summed and factor != 1 else values

    def _flat(self) -> Tensor:
        return self._zeros(math.prod(self.shape)) if self._sums is None else self._sums

    def _zeros(self, size: int) -> Tensor:
        shape = (size, 2) if self.parts == 2 else (size,)
        return torch.zeros(shape, dtype=self._type, device=self._device)

    def _unpaired(self, sums: Tensor) -> Tensor:
        return torch.view_as_complex(sums) if self.parts == 2 else sums

    def _mean_of(self, sums: Tensor, weight: float | None, finite: bool) -> Tensor:
        """On the host, since a GPU would multiply by the rounded reciprocal."""
        assert weight
        mean = self._divided(host_reals(sums).ravel(), weight, finite)
        return to_torch(mean).to(self._device)  # type: ignore[no-any-return]


class SparseDeviceSum(DeviceSum):
    """A sparse COO tensor of any dtype. It keeps the entries, and adds them up when asked."""

    def __init__(self, dtype: DType, like: Tensor, to_result: Converter) -> None:
        self._sparse_dim = like.sparse_dim()
        super().__init__(dtype, like, to_result)

    def clear(self) -> None:
        super().clear()
        self._entries: list[tuple[Tensor, Tensor]] = []

    def stage(self, positions: Any, values: Any, wide: bool) -> tuple[Self, Any, Tensor]:
        if positions is None:
            positions = np.flatnonzero(values)
            values = values[positions]
        return super().stage(positions, values, wide)

    def add(self, positions: Any, values: Tensor, factor: float, weight: float) -> None:
        self._entries = [*self._entries, (positions, self._scaled(values, factor))]

    def total(self, shared: bool) -> Tensor:
        rows, block = self._merged()
        return self._as_coo(rows, self._unpaired(block))

    def mean(self, weight: float | None, finite: bool) -> Tensor:
        rows, block = self._merged()
        return self._as_coo(rows, self._mean_of(block, weight, finite) if self.summed else block)

    def _merged(self) -> tuple[Tensor, Tensor]:
        """The rows that have an entry, and all their values."""
        run = max(math.prod(self.shape[self._sparse_dim :]), 1)
        none = torch.empty(0, dtype=torch.int64, device=self._device)
        rows = torch.unique(torch.cat([none, *(at // run for at, _ in self._entries)]))
        block = self._zeros(len(rows) * run)
        for number, (at, values) in enumerate(self._entries):
            places = torch.searchsorted(rows, at // run) * run + at % run
            if self.summed or not number:
                # What came before the sum was widened is added in float32, as on the host.
                block = block.to(values.dtype).index_add_(0, places, values)
            else:
                block = block.maximum(torch.zeros_like(block).index_add_(0, places, values))
        return rows, block

    def _as_coo(self, rows: Tensor, block: Tensor) -> Tensor:
        indices = torch.stack(torch.unravel_index(rows, self.shape[: self._sparse_dim]))
        values = block.view(len(rows), *self.shape[self._sparse_dim :])
        return torch.sparse_coo_tensor(
            indices, values, self.shape, is_coalesced=True, check_invariants=False
        )

"""Where an `Accumulator` keeps one tensor's sum: the interface, and the storage on the host."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from .._kernels import NOTHING, native
from ..format.values.block import saturated
from ..tensors.arrays import as_array
from ..tensors.dtypes import F32, F64, Array, DType, narrow, widen
from ..tensors.frameworks import Converter
from ..tensors.inputs import read_tensor
from ..tensors.structure import Key


def host_reals(values: Any) -> Array:
    """Flat values of any kind as a NumPy array, with complex ones as pairs."""
    array = as_array(values)
    return array.view(array.real.dtype)


class Sum(ABC):
    """One tensor's running result. It takes flat `values`, at `positions` unless those are None.

    `convert` and `stage` change nothing, so that `add` can wait until a whole message has passed.
    """

    # Whether a sparse tensor must be made dense for it.
    needs_dense = False

    def __init__(self, dtype: DType, shape: tuple[int, ...], to_result: Converter) -> None:
        self.dtype, self.shape, self.to_result = dtype, shape, to_result
        self.parts = 2 if dtype.numpy.kind == "c" else 1
        self.summed = dtype.is_float or self.parts == 2
        self.working = F64 if dtype.size == 8 * self.parts else F32

    @abstractmethod
    def clear(self) -> None:
        """Makes the empty sum, and so must come before any other call."""

    def read(self, key: Key, tensor: Any) -> tuple[Any, Any]:
        """A converted copy of a caller's tensor."""
        source = read_tensor(key, tensor)
        if self.needs_dense or source.positions is None:
            return self.convert(None, source.dense().copy())
        return self.convert(source.positions.copy(), source.values.copy())

    def convert(self, positions: Any, values: Any) -> tuple[Any, Any]:
        """The work that does not depend on the sum, which threads do side by side."""
        return positions, values

    def stage(self, positions: Any, values: Any, wide: bool) -> tuple[Self, Any, Any]:
        """The sum to add to, a copy in float64 if `wide` asks for one, and what to add."""
        return self, positions, values

    @abstractmethod
    def add(self, positions: Any, values: Any, factor: float, weight: float) -> None:
        """Adds `factor` times the values, which it may keep or overwrite."""

    @abstractmethod
    def total(self, shared: bool) -> Any:
        """The result, which may be the sum's own memory if `shared`."""

    def mean(self, weight: float | None, finite: bool) -> Any:
        """Over `weight`, or over each entry's senders. `finite` says that all the sums are."""
        return self.total(False)

    def _divided(
        self, sums: Array, weight: float | Array, finite: bool, dtype: DType | None = None
    ) -> Array:
        """Flat real sums over their weight, in this dtype or else the tensor's."""
        dtype = dtype or self.dtype
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(weight, float):
                # Messages that left this tensor out can take the weight beyond float32.
                mean = (sums.astype(F64) if weight > 2.0**127 else sums) / weight
            else:
                mean = np.divide(sums, weight, out=np.zeros_like(sums), where=weight > 0)
            # Rounding can lift a mean of the very largest values past them.
            native.clamp(mean)
            mean = mean if mean.dtype == self.working else saturated(mean, self.working)
            mean = narrow(mean, dtype)
            if not finite:
                np.copyto(mean, sums, "unsafe", where=~np.isfinite(sums))
        return mean.view(dtype.numpy)


class HostSum(Sum):
    """A float or complex tensor. Each real value is paired with the weight of those who sent it."""

    def clear(self) -> None:
        self._pairs = np.zeros((math.prod(self.shape) * self.parts, 2), self.working)

    def convert(self, positions: Array | None, values: Array) -> tuple[Array, Array]:
        if self.parts == 1:
            return NOTHING if positions is None else positions, widen(values)
        both = NOTHING if positions is None else (2 * positions[:, None] + np.arange(2)).ravel()
        return both, values.view(self.working)

    def stage(self, positions: Array, values: Array, wide: bool) -> tuple[Self, Array, Array]:
        target = self
        if wide and self._pairs.dtype == F32:
            target = copy.copy(self)
            target._pairs = self._pairs.astype(F64)
        return target, positions, values.astype(target._pairs.dtype, copy=False)

    def add(self, positions: Array, values: Array, factor: float, weight: float) -> None:
        if values.size and self.parts == 1:
            native.accumulate(values, positions, factor, weight, self._pairs)
        elif values.size:
            native.accumulate(values, positions, factor, 0.0, self._pairs)
            # The values have been used, so their memory can say if either part was sent.
            real, imaginary = values[::2], values[1::2]
            real[:] = np.logical_or(real, imaginary)
            imaginary[:] = 0
            native.accumulate(values, positions, 0.0, weight, self._pairs)

    def total(self, shared: bool) -> Any:
        return self._result(self._pairs[:, 0].copy())

    def mean(self, weight: float | None, finite: bool) -> Any:
        mean = self._divided(self._pairs[:, 0], self._divisor(weight), finite)
        return self.to_result(mean.reshape(self.shape))

    def _divisor(self, weight: float | None) -> float | Array:
        return weight or np.repeat(self._pairs[:: self.parts, 1], self.parts)

    def _result(self, reals: Array) -> Any:
        values = reals.view(f"c{2 * reals.itemsize}") if self.parts == 2 else reals
        return self.to_result(values.reshape(self.shape))


class SmallSum(Sum):
    """A small float tensor under `on_device`, whose device is the CPU. It has the bits of a
    `DeviceSum`, whose calls to torch would take longer than the arithmetic."""

    def clear(self) -> None:
        self._type = self.working
        self._sums: Array | None = None

    def convert(self, positions: Array | None, values: Array) -> tuple[Array | None, Array]:
        return positions, widen(values)

    def stage(self, positions: Any, values: Array, wide: bool) -> tuple[Self, Any, Array]:
        target = self
        if wide:
            target = copy.copy(self)
            target._type, target._sums = F64, None if self._sums is None else self._sums.astype(F64)
        return target, positions, values.astype(target._type, copy=False)

    def add(self, positions: Array | None, values: Array, factor: float, weight: float) -> None:
        if factor != 1:
            values *= self._type.type(factor)
        if positions is not None:
            self._sums = self._flat()
            self._sums[positions] += values
        elif self._sums is None:
            self._sums = values
        else:
            self._sums += values

    def total(self, shared: bool) -> Any:
        return self.to_result((self._flat() if shared else self._flat().copy()).reshape(self.shape))

    def mean(self, weight: float | None, finite: bool) -> Any:
        assert weight
        return self.to_result(self._divided(self._flat(), weight, finite).reshape(self.shape))

    def _flat(self) -> Array:
        return np.zeros(math.prod(self.shape), self._type) if self._sums is None else self._sums


class Maximum(Sum):
    """An integer or bool tensor."""

    needs_dense = True

    def clear(self) -> None:
        self._values: Array | None = None

    def add(self, positions: None, values: Array, factor: float, weight: float) -> None:
        kept = self._values
        self._values = values if kept is None else np.maximum(kept, values, out=kept)

    def total(self, shared: bool) -> Any:
        if self._values is None:
            return self.to_result(np.zeros(self.shape, self.dtype.numpy))
        return self.to_result(self._values.reshape(self.shape).copy())

"""Tensors on an accelerator, read and written where they are, so that little crosses over."""

import sys
from functools import cached_property
from typing import Any

import numpy as np

from .dtypes import I64, Array
from .frameworks import dtype_of, is_torch, is_wrapper


def is_accelerator(device: Any) -> bool:
    return device.type not in ("cpu", "meta")


def is_on_device(tensor: Any) -> bool:
    """Whether it is a plain torch tensor off the host, whose elements an integer can hold."""
    return (
        is_torch(tensor)
        and is_accelerator(tensor.device)
        and str(tensor.layout) == "torch.strided"
        and not (is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
        and tensor.itemsize <= 8
    )


class DeviceElements:
    """Stands for the flat array of such a tensor. Indexed by a slice or by int64 positions, it
    gives and takes NumPy arrays."""

    def __init__(self, tensor: Any) -> None:
        self.torch, self.dtype = sys.modules["torch"], dtype_of(tensor).numpy
        self.size, self.itemsize, self.device = tensor.numel(), tensor.itemsize, tensor.device
        integer = getattr(self.torch, f"int{8 * self.itemsize}")
        self._bits = self.torch.atleast_1d(tensor.detach()).view(integer)

    @cached_property
    def bits(self) -> Any:
        """The elements as flat integers on the device, for reading: it may be a copy."""
        return self._bits.reshape(-1).contiguous()

    def to_host(self, bits: Any) -> Array:
        return np.asarray(bits.to("cpu", copy=True).numpy()).view(self.dtype)

    def __getitem__(self, where: slice | Array) -> Array:
        bits, index = self._located(where)
        return self.to_host(bits[index]).ravel()

    def __setitem__(self, where: slice | Array, values: Array) -> None:
        bits, index = self._located(where)
        # torch warns of an array that cannot be written, such as a view of a message.
        given = self.torch.from_numpy(
            np.require(values.view(f"i{self.itemsize}"), None, ["W", "A", "C"])
        )
        with self.torch.inference_mode(bits.is_inference()):
            bits[index] = given.to(self.device).view(bits.shape if index is ... else -1)

    def _located(self, where: slice | Array) -> tuple[Any, Any]:
        bits = self._bits.view(-1) if self._bits.is_contiguous() else self._bits
        if isinstance(where, slice):
            if bits.ndim == 1:
                return bits, where
            if len(places := range(self.size)[where]) == self.size:
                return bits, ...
            where = np.arange(places.start, places.stop, dtype=I64)
        axes = (where,) if bits.ndim == 1 else np.unravel_index(where, bits.shape)
        return bits, tuple(self.torch.tensor(axis, device=self.device) for axis in axes)


# A tensor's flat elements, wherever they are.
Elements = Array | DeviceElements

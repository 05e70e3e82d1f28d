"""Between NumPy arrays and torch tensors. torch is used only if the caller has brought it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import InputError
from .dtypes import BY_NAME, BY_NUMPY, NOT_IN_NUMPY, Array, DType

# Turns a decoded array into the kind of tensor that the caller asked for.
Converter = Callable[[Array], Any]

# NumPy and torch share no name for these, so they cross as integers of the same size.
_CARRIERS = {name: f"int{8 * BY_NAME[name].size}" for name in NOT_IN_NUMPY}
_known: dict[Any, DType] = {}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_wrapper(tensor: Any) -> bool:
    """Whether a torch tensor's class implements the operators, so that its memory means nothing."""
    kind, plain = type(tensor), sys.modules["torch"].Tensor
    return kind is not plain and kind.__torch_dispatch__ is not plain.__torch_dispatch__


def local_tensor(tensor: Any) -> Any:
    """This rank's copy of a replicated DTensor. Any other torch tensor is given back."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return tensor
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise InputError(
            f"a DTensor placed as {tensor.placements} could mean this rank's part or the whole: "
            "pass .to_local() for the part, or .full_tensor() for a copy of the whole"
        )
    local = tensor.detach().to_local()
    if local.shape != tensor.shape:
        raise InputError("this rank is outside the DTensor's mesh, and holds none of its values")
    return local


def dtype_of(value: Any) -> DType:
    """Of an array, a tensor or a `Sparse`."""
    kind = value.dtype
    found = _known.get(kind)
    if found is None and isinstance(kind, np.dtype):
        with suppress(KeyError):
            found = _known[kind] = BY_NUMPY[kind.newbyteorder("=") if kind.kind in "fciu" else kind]
    elif found is None and (found := BY_NAME.get(str(kind).removeprefix("torch."))):
        _known[kind] = found
    if found is None:
        raise InputError(f"the dtype {kind} is not one of {', '.join(BY_NAME)}")
    return found


def from_torch(tensor: Any) -> Array:
    """A strided tensor's values, without a copy if it is a plain one on the CPU."""
    dtype = dtype_of(tensor)
    try:
        if is_wrapper(tensor):
            tensor = _unwrapped(local_tensor(tensor))
        if dtype.name not in _CARRIERS:
            return tensor.numpy(force=True)  # type: ignore[no-any-return]
        carrier = getattr(sys.modules["torch"], _CARRIERS[dtype.name])
        carried = tensor.detach().resolve_conj().resolve_neg().view(carrier).numpy(force=True)
        return np.asarray(carried).view(dtype.numpy)
    except (RuntimeError, TypeError, NotImplementedError) as error:
        raise InputError(f"the tensor's values cannot be read: {error}") from None


def _unwrapped(tensor: Any) -> Any:
    """A plain tensor with a wrapper's values, which only the wrapper's operators can give."""
    torch = sys.modules["torch"]
    try:
        detached = tensor.detach()
        if not is_wrapper(detached) and detached.dtype == tensor.dtype:
            return detached
        # A class that dropped the copy would pass for zeros, so those must overwrite ones too.
        for blank in torch.zeros, torch.ones:
            plain = blank(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            with torch.no_grad():
                plain.copy_(detached)
            written = bool(plain.reshape(-1).view(torch.uint8).any()) == (blank is torch.zeros)
            if written or not plain.numel():
                return plain
    except Exception as error:
        raise RuntimeError(f"a {type(tensor).__name__} refuses copy_(): {error}") from error
    raise RuntimeError(f"a {type(tensor).__name__} gives nothing to copy_()")


def to_torch(array: Array) -> Any:
    # An unpickled converter may be the first in its process to need torch.
    torch = sys.modules.get("torch") or import_module("torch")
    name = BY_NUMPY[array.dtype].name
    if name not in _CARRIERS:
        return torch.from_numpy(array)
    if not hasattr(torch, name):
        raise InputError(f"torch {torch.__version__} has no dtype {name}: ask for NumPy arrays")
    return torch.from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))


def _to_device(device: Any, array: Array) -> Any:
    return to_torch(array).to(device)


def _in_namespace_of(model: Any, array: Array) -> Any:
    device = model.device
    if array.shape != model.shape and len(getattr(device, "device_set", ())) > 1:
        # JAX's way of splitting a tensor over devices does not fit the entries of a Sparse.
        device = None
    result = model.__array_namespace__().asarray(array, device=device)
    if isinstance(result.dtype, np.dtype) and result.dtype != array.dtype and array.size:
        # JAX narrows 64-bit indices and sums unasked.
        limits = np.iinfo(result.dtype) if array.dtype.kind == "i" else np.finfo(result.dtype)
        if np.abs(array).max() > limits.max:
            raise InputError(
                f"the result needs {array.dtype}, but like's kind gives {result.dtype}"
            )
    return result


def converter_for(framework: str) -> Converter:
    if framework == "numpy":
        return np.asarray
    if framework != "torch":
        raise InputError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    try:
        import torch  # noqa: F401
    except ImportError:
        why = "framework='torch' needs torch: install gradwire's extra `torch`"
        raise InputError(why) from None
    return to_torch


def converter_like(model: Any) -> Converter:
    """Makes arrays of the same kind as `model`, on its device. It can be pickled."""
    if is_torch(model):
        # A meta tensor describes a shape and has no place, so the values stay on the host.
        device = model.device
        return to_torch if device.type in ("cpu", "meta") else partial(_to_device, device)
    if isinstance(model, np.ndarray | np.generic) or not hasattr(model, "__array_namespace__"):
        return np.asarray
    return partial(_in_namespace_of, model)

"""Between NumPy arrays and torch tensors. torch is used only if the caller has brought it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .dtypes import BY_NAME, BY_NUMPY, Array, DType
from .errors import InputError
from .sparse import Sparse

Deliverer = Callable[[Array], Any]

# NumPy and torch share no name for these, so they cross as integers of the same size.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
_known: dict[Any, DType] = {}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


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
        if dtype.name not in _CARRIERS:
            return tensor.numpy(force=True)  # type: ignore[no-any-return]
        carrier = getattr(sys.modules["torch"], _CARRIERS[dtype.name])
        return np.asarray(tensor.detach().resolve_neg().view(carrier).numpy(force=True)).view(
            dtype.numpy
        )
    except (RuntimeError, TypeError, NotImplementedError) as error:
        raise InputError(f"the tensor's values cannot be read: {error}") from None


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    name = BY_NUMPY[array.dtype].name
    if name not in _CARRIERS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))


def _as_it_is(array: Array) -> Array:
    return array


def deliverer_for(framework: str) -> Deliverer:
    if framework == "numpy":
        return _as_it_is
    if framework != "torch":
        raise InputError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    try:
        import torch  # noqa: F401
    except ImportError:
        raise InputError(
            "framework='torch' needs torch: install gradwire's extra `torch`"
        ) from None
    return to_torch


def deliverer_like(model: Any) -> Deliverer:
    """Makes arrays of the same kind as `model`, on its device."""
    model = model.values if isinstance(model, Sparse) else model
    if is_torch(model):
        # A meta tensor describes a shape and has no place, so the values stay on the host.
        device = model.device
        return to_torch if device.type in ("cpu", "meta") else lambda a: to_torch(a).to(device)
    if isinstance(model, np.ndarray | np.generic) or not hasattr(model, "__array_namespace__"):
        return _as_it_is
    return lambda array: model.__array_namespace__().asarray(array, device=model.device)

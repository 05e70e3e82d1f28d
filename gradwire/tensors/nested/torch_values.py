"""torch's own values and kinds of tensor, to a tree's nodes and back.

Whatever is built here comes from a message. So every size is checked before torch allocates it.
"""

import math
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...errors import InputError
from ..dtypes import BY_NAME
from ..frameworks import is_wrapper, to_torch
from ..identity import identity_of
from ..inputs import read_tensor
from .containers import is_converted
from .tree import Typed

_CONSTANT_CLASSES = ("dtype", "layout", "qscheme")
# How many values a byte of `int_repr()` holds, where it is not one to an element.
_PACKED = {"quint4x2": 2, "quint2x4": 4}


def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def described(value: Any) -> Typed | None:
    """For what is torch's and no tensor."""
    torch, kind = sys.modules["torch"], type(value)
    if kind is torch.Size:
        return Typed("torch.Size", list(value))
    if kind is torch.device:
        return Typed("torch.device", str(value))
    if kind in [getattr(torch, name) for name in _CONSTANT_CLASSES]:
        return Typed("torch.constant", _name(value))
    if kind in (torch.UntypedStorage, torch.TypedStorage):
        is_typed = kind is torch.TypedStorage
        untyped, dtype = (value._untyped_storage, value.dtype) if is_typed else (value, None)
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(untyped.cpu())
        return Typed("torch.storage", [data.numpy().tobytes(), dtype and _name(dtype)])
    return None


def described_tensor(tensor: Any, place: Callable[..., Any]) -> Any:
    """`place` gives the node for each plain tensor that holds the values, and takes a number too if
    there are several."""
    torch = sys.modules["torch"]
    if not is_converted(tensor):
        node = place(tensor)
        if str(tensor.layout).startswith("torch.sparse"):
            has_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
            end = tensor.values().ndim - tensor.dense_dim() if has_blocks else 0
            block = list(tensor.values().shape[end - 2 : end]) if has_blocks else None
            node = Typed("torch.sparse", [node, _name(tensor.layout), tensor.dense_dim(), block])
    elif tensor.is_quantized:
        node = Typed("torch.quantized", [place(tensor.int_repr()), *_quantization(tensor)])
    else:
        node = Typed("torch.nested", [place(one, n) for n, one in enumerate(tensor.unbind())])
    if isinstance(tensor, torch.nn.Parameter):
        node = Typed("torch.Parameter", node)
    return Typed("torch.requires_grad", node) if tensor.requires_grad else node


def _quantization(tensor: Any) -> list[Any]:
    """The scales stay out of the tensors, so that no lossy codec reaches them."""
    form = [_name(tensor.dtype), list(tensor.shape)]
    if "per_tensor" in str(tensor.qscheme()):
        return [*form, None, tensor.q_scale(), tensor.q_zero_point()]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [*form, tensor.q_per_channel_axis(), inline(scales), inline(zeros)]


def inline(tensor: Any) -> Typed:
    """For a tensor that has no path, such as one that is a key."""
    if tensor.is_meta:
        return Typed("torch.meta", [_name(tensor.dtype), list(tensor.shape)])
    source = read_tensor(None, tensor)
    return Typed("torch.inline", [source.dense().tobytes(), source.dtype.name, list(source.shape)])


def memory_of(tensor: Any) -> Hashable | None:
    """Equal for tensors that are tied."""
    if is_wrapper(tensor) or not tensor.numel():
        return None
    identity = identity_of(tensor)
    return None if isinstance(identity, int) else (tensor.dtype, identity)


def have_same_bits(first: Any, second: Any) -> bool:
    forms = [(one.dtype, one.shape, one.device) for one in (first, second)]
    if forms[0] != forms[1] or not (memory_of(first) and memory_of(second)):
        return False
    first, second = (read_tensor(None, one).values.view(np.uint8) for one in (first, second))
    return np.array_equal(first, second)


class UnknownName(Exception):
    """A dtype, a layout or a scheme of quantization that this torch lacks."""


def built(torch: Any, kind: str, value: Any, spend: Callable[[int], None]) -> Any:
    """From a `value` whose own nodes are built. `spend` is told of memory beyond that value's."""
    match kind:
        case "torch.Size":
            return torch.Size(value)
        case "torch.device":
            return torch.device(value)
        case "torch.constant":
            return _constant(torch, value)
        case "torch.Parameter":
            return torch.nn.Parameter(value, requires_grad=False)
        case "torch.requires_grad":
            return value.requires_grad_()
        case "torch.sparse":
            dense, layout, dense_dim, block = value
            return _sparse(_as_torch(dense), _constant(torch, layout), dense_dim, block, spend)
        case "torch.quantized":
            return _quantized(torch, _as_torch(value[0]), *value[1:])
        case "torch.nested":
            with warnings.catch_warnings(action="ignore"):
                return torch.nested.nested_tensor(list(map(_as_torch, value)))
        case "torch.inline":
            data, dtype, shape = value
            return to_torch(np.frombuffer(data, BY_NAME[dtype].numpy).reshape(shape).copy())
        case "torch.meta":
            return torch.empty(value[1], dtype=_plain_dtype(torch, value[0]), device="meta")
    assert kind == "torch.storage"
    data, dtype = value
    storage = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).untyped_storage()
    if dtype is None:
        return storage
    if len(data) % _constant(torch, dtype).itemsize:
        raise ValueError("the bytes are no whole number of elements")
    return torch.TypedStorage(wrap_storage=storage, dtype=_constant(torch, dtype), _internal=True)


def _constant(torch: Any, name: str) -> Any:
    # Not getattr, which would import submodules by a name from the message.
    found = vars(torch).get(name)
    if type(found) not in [getattr(torch, name) for name in _CONSTANT_CLASSES]:
        raise UnknownName(name)
    return found


def _plain_dtype(torch: Any, name: str) -> Any:
    """A tensor of a quantized dtype that has no scale can crash torch."""
    if name.startswith("q"):
        raise ValueError(name)
    return _constant(torch, name)


def _as_torch(values: Any) -> Any:
    found = to_torch(values) if isinstance(values, np.ndarray) else values
    if not isinstance(found, sys.modules["torch"].Tensor):
        raise InputError("it needs dense=True")
    if is_converted(found) or found.is_meta or _name(found.layout) != "strided":
        raise ValueError("expected a plain tensor")
    return found


def _sparse(
    dense: Any, layout: Any, dense_dim: int, block: Any, spend: Callable[[int], None]
) -> Any:
    sides = [max(n, 1) for n in dense.shape[: dense.ndim - dense_dim]]
    if not 0 <= dense_dim <= dense.ndim or not _name(layout).startswith("sparse"):
        raise ValueError("expected a sparse layout")
    # An index for each axis of each entry; and in a compressed layout, one for each row or column.
    is_coo = _name(layout) == "sparse_coo"
    lines = 0 if is_coo else math.prod(sides) // min(sides[-2:])
    spend(8 * (dense.ndim * int(dense.count_nonzero()) + 2 * lines))
    if is_coo:
        return dense.to_sparse(dense.ndim - dense_dim)
    with warnings.catch_warnings(action="ignore"):
        return dense.to_sparse(layout=layout, blocksize=block, dense_dim=dense_dim)


def _quantized(
    torch: Any, codes: Any, dtype: str, shape: list[int], axis: Any, scale: Any, zero: Any
) -> Any:
    options = {"dtype": _constant(torch, dtype), "device": codes.device}
    size = -(-math.prod(shape) // _PACKED.get(dtype, 1)) * options["dtype"].itemsize
    if not dtype.startswith("q") or size != codes.nbytes:
        raise ValueError("the codes do not fit the shape")
    if axis is None:
        made = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, **options)
    elif _as_torch(scale).shape == _as_torch(zero).shape == (shape[axis],):
        made = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero, axis=axis, **options
        )
    else:
        raise ValueError("the scales do not fit the shape")
    memory = torch.empty(0, dtype=torch.uint8, device=codes.device).set_(made.untyped_storage())
    memory.zero_()[:size] = codes.reshape(-1).view(torch.uint8)
    return made

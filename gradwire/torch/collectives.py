"""`all_reduce`: the mean of tensors over a process group, sent compressed."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import gradwire as gw

from .agreement import ORDERS, OrdersDiffer, dtype_and_shape
from .atomic import exclusive
from .floats import all_finite, working_dtype
from .groups import Group
from .link import Link
from .reduction import Reduction, choose_strategy
from .residuals import Split, splits_of
from .shards import shards_of

Tensors = TypeVar("Tensors", bound=Tensor | Sequence[Tensor] | Mapping[str, Tensor])

# Names in the order in which shards are cut, each with whether it is sparse and so stays whole.
_Order = list[tuple[str, bool]]


@dataclass
class _History:
    """What an encoder's earlier calls leave for the next."""

    checked_globs: set[tuple[str, ...]] = field(default_factory=set)
    splits: dict[str, Split] = field(default_factory=dict)
    # This rank's last order, and the one that the ranks settled on for it.
    orders: tuple[_Order, _Order] = ([], [])


_histories: WeakKeyDictionary[gw.Encoder, _History] = WeakKeyDictionary()


def all_reduce(
    tensors: Tensors,
    encoder: gw.Encoder,
    group: Group = None,
    *,
    strategy: str = "auto",
    average: bool = True,
) -> Tensors:
    """Replaces one tensor, a list or a mapping by its mean over the ranks, and returns it.

    Every rank gets the same bits. `encoder` keeps this rank's residuals, so pass the same one each
    step. `strategy` is "gather", "sharded" or "auto"; `average=False` gives the sum. Integer and
    bool tensors take their maximum, as in an `Accumulator`. If any rank fails, or the ranks
    disagree, all raise the same error, and no tensor or residual changes.
    """
    named = {name: _local(tensor) for name, tensor in _by_name(tensors).items()}
    link = Link(group, named.values())
    with exclusive(link.group, "process group"), torch.no_grad():
        with link.guard():
            strategy = choose_strategy(strategy, link.size)
            _check(named, encoder)
        if link.error:
            link.agree()
        history = _histories.setdefault(encoder, _History())
        own = [(name, tensor.is_sparse) for name, tensor in named.items()]
        order = history.orders[1] if own == history.orders[0] else own
        try:
            _reduce(link, named, encoder, order if strategy == "sharded" else None, average)
        except OrdersDiffer as differ:
            sparse = {name for one in differ.args for name, is_sparse in one if is_sparse}
            order = [(name, name in sparse) for name, _ in differ.args[0]]
            _reduce(link, named, encoder, order, average)
        history.orders = own, order
    return tensors


def _reduce(
    link: Link, named: dict[str, Tensor], encoder: gw.Encoder, order: _Order | None, average: bool
) -> None:
    """Gathers if there is no `order`."""
    link.begin(
        {
            "calls": "all_reduce",
            "strategies": "gather" if order is None else "sharded",
            "reductions": "a mean" if average else "a sum",
            "tensors": {name: dtype_and_shape(tensor) for name, tensor in named.items()},
            "encoders' steps": encoder.step,
            ORDERS: order,
        }
    )
    history, shards = _histories[encoder], None
    shapes = {name: named[name].shape for name in (dict(order) if order else named)}
    if order:
        shards = shards_of(shapes, {name for name, sparse in order if sparse}, link.size)
    splits = splits_of(shapes, shards, link.rank, average)
    sender, inputs = encoder, named
    with link.guard():
        # NumPy has no complex32, and complex64 holds its values.
        inputs = {
            n: t.to(working_dtype(t.dtype)) if t.is_complex() else t for n, t in named.items()
        }
        old = history.splits
        if moved := {n: old[n] for n in splits if n in old and old[n] != splits[n]}:
            sender = _move_residuals(encoder, moved, inputs)
    reduction = Reduction(link, sender, named, history.checked_globs, average=average)
    results, finite = reduction.reduce(inputs, shards), False
    with link.guard():
        results = {name: result.to(named[name].dtype) for name, result in results.items()}
        finite = all_finite(results.values())
    link.agree()
    for name, result in results.items():
        with torch.inference_mode(named[name].is_inference()), torch.no_grad():
            named[name].copy_(result)
    # Last, so that a rank that is interrupted before it finds itself a step behind the others.
    if finite:
        reduction.commit()
        if sender is not encoder:
            encoder.load_state_dict(sender.state_dict())
        history.splits |= splits


def _move_residuals(
    encoder: gw.Encoder, moved: Mapping[str, Split], inputs: dict[str, Tensor]
) -> gw.Encoder:
    """Shards change with the set of tensors. The old pieces' residuals join the inputs, and
    a copy of the encoder goes on without them."""
    residuals, sender = encoder.residuals, copy.copy(encoder)
    for name, split in moved.items():
        if (residual := split.join(residuals)) is None:
            continue
        tensor = inputs[name]
        if tensor.shape != split.shape or not tensor.is_floating_point():
            raise gw.InputError(
                f"the residual is for floats of shape {split.shape}, but the tensor is now "
                f"{dtype_and_shape(tensor)}; reset() the encoder to start afresh"
            ).at(name)
        residual = residual.to(tensor.device) * encoder.decay
        residual = residual.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else residual
        inputs[name] = (tensor.to(residual.dtype) + residual).to(tensor.dtype)
        sender.reset(split.pieces)
    return sender


def _by_name(tensors: object) -> dict[Any, Any]:
    if isinstance(tensors, Mapping):
        return dict(tensors)
    listed = tensors if isinstance(tensors, list | tuple) else [tensors]
    return {str(number): tensor for number, tensor in enumerate(listed)}


def _local(tensor: Any) -> Any:
    """A replicated DTensor takes its result through this rank's copy."""
    replicated = hasattr(tensor, "to_local") and all(p.is_replicate() for p in tensor.placements)
    return tensor.to_local() if replicated else tensor


def _check(named: Mapping[Any, Any], encoder: object) -> None:
    if not isinstance(encoder, gw.Encoder):
        raise gw.InputError(f"expected a gradwire.Encoder, not {type(encoder).__name__}")
    for name, tensor in named.items():
        if not isinstance(name, str):
            raise gw.InputError(f"a tensor's name must be text, not {name!r}")
        if not isinstance(tensor, Tensor):
            raise gw.InputError(f"expected a torch tensor, not {type(tensor).__name__}").at(name)
        if tensor.layout not in (torch.strided, torch.sparse_coo) or tensor.is_nested:
            raise gw.InputError(f"a tensor of layout {tensor.layout} cannot be reduced").at(name)
        if hasattr(tensor, "to_local"):
            raise gw.InputError("the DTensor is not replicated: pass its .to_local()").at(name)
        steps = () if tensor.is_sparse else zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(length > 1 and not stride for length, stride in steps):
            raise gw.InputError("an expanded tensor cannot take a result in place").at(name)

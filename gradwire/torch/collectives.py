"""`all_reduce`: the mean of tensors over a process group, sent compressed."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import gradwire as gw

from .agreement import ORDERS, OrdersDiffer, dtype_and_shape
from .atomic import exclusive
from .floats import all_finite, working_dtype
from .groups import Group
from .islands import Island, local_part, replicated_names, shard_of
from .link import Link
from .reduction import Reduction, choose_strategy
from .residuals import Split, splits_of
from .shards import shards_of

Tensors = TypeVar("Tensors", bound=Tensor | Sequence[Tensor] | Mapping[str, Tensor])

# Names in the order in which shards are cut, each with whether it stays whole, as a sparse one
# does.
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

    Of a sharded DTensor it reduces this rank's shard, which every rank of `group` must hold. All
    the ranks of its mesh call this, each with its own group, and they too fail together.
    """
    given = _by_name(tensors)
    link = Link(group, given.values())
    sharded = {name: one for name, one in given.items() if shard_of(one)}
    with exclusive(link.group, "process group"), torch.no_grad():
        with Island(sharded.values()).together():
            with link.guard():
                strategy = choose_strategy(strategy, link.size)
                named = _local_parts(given)
                _check(named, encoder)
            if link.error:
                link.agree()
            history = _histories.setdefault(encoder, _History())
            exact = replicated_names(given) & named.keys() if sharded else set()
            held = {name: f"{shard_of(one)} of {tuple(one.shape)}" for name, one in sharded.items()}
            reduce = partial(_reduce, link, named, encoder, average, held, exact)
            own = [(name, one.is_sparse or name in exact) for name, one in named.items()]
            order = history.orders[1] if own == history.orders[0] else own
            try:
                finish = reduce(order if strategy == "sharded" else None)
            except OrdersDiffer as differ:
                whole = {name for one in differ.args for name, is_whole in one if is_whole}
                order = [(name, name in whole) for name, _ in differ.args[0]]
                finish = reduce(order)
        finish()
        history.orders = own, order
    return tensors


def _reduce(
    link: Link,
    named: dict[str, Tensor],
    encoder: gw.Encoder,
    average: bool,
    shards_held: dict[str, str],
    exact: set[str],
    order: _Order | None,
) -> Callable[[], None]:
    """Gathers if there is no `order`. Nothing changes until what it returns is called."""
    link.begin(
        {
            "calls": "all_reduce",
            "strategies": "gather" if order is None else "sharded",
            "reductions": "a mean" if average else "a sum",
            "shards": shards_held,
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
    reduction = Reduction(link, sender, named, history.checked_globs, average=average, exact=exact)
    results, finite = reduction.reduce(inputs, shards), False
    with link.guard():
        results = {name: result.to(named[name].dtype) for name, result in results.items()}
        finite = all_finite(results.values())
    link.agree()

    def finish() -> None:
        for name, result in results.items():
            with torch.inference_mode(named[name].is_inference()), torch.no_grad():
                named[name].copy_(result)
        # Last, so that a rank that is interrupted before it finds itself a step behind the others.
        if finite:
            reduction.commit()
            if sender is not encoder:
                encoder.load_state_dict(sender.state_dict())
            history.splits |= splits

    return finish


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


def _local_parts(given: Mapping[Any, Any]) -> dict[Any, Any]:
    """A DTensor takes its result through this rank's part. An empty shard is not sent."""
    named = {}
    for name, tensor in given.items():
        try:
            local = local_part(tensor)
        except gw.InputError as error:
            raise error.at(name) from None
        if not shard_of(tensor) or local.numel():
            named[name] = local
    return named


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
        steps = () if tensor.is_sparse else zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(length > 1 and not stride for length, stride in steps):
            raise gw.InputError("an expanded tensor cannot take a result in place").at(name)

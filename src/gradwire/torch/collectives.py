"""`all_reduce`: the mean of tensors over a process group, sent compressed."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

import gradwire as gw

from .link import Group, Link
from .reduction import Reduction, choose_strategy
from .totals import all_finite

Tensors = TypeVar("Tensors", bound=Tensor | Sequence[Tensor] | Mapping[str, Tensor])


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
    bool tensors take their maximum, as in an `Accumulator`. If any rank fails, all raise the same
    error, and no tensor or residual changes.
    """
    link = Link(group)
    strategy = choose_strategy(strategy, link.size)
    named: dict[str, Tensor] = {}
    with link.guard():
        if not isinstance(encoder, gw.Encoder):
            raise gw.InputError(f"expected a gradwire.Encoder, not {type(encoder).__name__}")
        named = _by_name(tensors)
    with torch.no_grad():
        reduction = Reduction(link, encoder, strategy, average=average)
        results = reduction.reduce(named)
        with link.guard():
            results = {name: result.to(named[name].dtype) for name, result in results.items()}
        link.agree()
        for name, result in results.items():
            named[name].copy_(result)
    if all_finite(results.values()):
        reduction.commit()
    return tensors


def _by_name(tensors: object) -> dict[str, Tensor]:
    if isinstance(tensors, Mapping):
        named = dict(tensors)
    else:
        listed = tensors if isinstance(tensors, list | tuple) else [tensors]
        named = {str(number): tensor for number, tensor in enumerate(listed)}
    for name, tensor in named.items():
        if not isinstance(name, str):
            raise gw.InputError(f"a tensor's name must be text, not {name!r}")
        if not isinstance(tensor, Tensor):
            raise gw.InputError(f"expected a torch tensor, not {type(tensor).__name__}").at(name)
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise gw.InputError(f"a tensor of layout {tensor.layout} cannot be reduced").at(name)
        steps = () if tensor.is_sparse else zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(length > 1 and not stride for length, stride in steps):
            raise gw.InputError("an expanded tensor cannot take a result in place").at(name)
    return named

"""How DistributedDataParallel lays out gradients, and the fixed groups in which they are sent.

DDP regroups its buckets after the first step, and again after every resume. A budget spans one
message, so messages that followed the buckets would make a resumed run differ from an unbroken one.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw


def reduced_parameters(model: DistributedDataParallel) -> tuple[dict[str, Tensor], set[str]]:
    """The parameters in DDP's buckets, and the names of those whose gradients are sparse."""
    is_sparse: dict[int, bool] = {}
    for prefix, module in model.module.named_modules():
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for name, parameter in module.named_parameters(recurse=False):
            # As in DDP, a top-level name has a leading dot, and a tied one must be ignored twice.
            if parameter.requires_grad and f"{prefix}.{name}" not in model.parameters_to_ignore:
                is_sparse.setdefault(id(parameter), sparse)
    found: dict[str, Tensor] = {
        name: one for name, one in model.module.named_parameters() if id(one) in is_sparse
    }
    return found, {name for name, one in found.items() if is_sparse[id(one)]}


def fixed_groups(parameters: Mapping[str, Tensor], size: int) -> list[list[str]]:
    """Groups of about `size` bytes. Last parameter first, as in most backward passes."""
    groups: list[list[str]] = []
    filled = size
    for key, parameter in reversed(list(parameters.items())):
        if filled >= size:
            groups.append([])
            filled = 0
        groups[-1].append(key)
        filled += parameter.nbytes
    # A few leftover biases would get a budget too small for their own headers.
    if len(groups) > 1 and 2 * filled < size:
        leftover = groups.pop()
        groups[-1] += leftover
    return groups


def as_reals(tensor: Tensor) -> Tensor:
    """A dense complex tensor as pairs of floats, which lossy codecs can shrink."""
    return torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_sparse else tensor


class GradientViews:
    """Each bucket's gradients by name. A view is slow to make, and DDP seldom moves a bucket."""

    def __init__(self) -> None:
        # A view keeps its buffer alive, so no other buffer can come to have the same address.
        self._kept: dict[tuple[object, ...], dict[str, Tensor]] = {}
        self._used: dict[tuple[object, ...], dict[str, Tensor]] = {}

    def end_step(self) -> None:
        """Lets go of any bucket that this step did not use."""
        self._kept, self._used = self._used, {}

    def of(self, buffer: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if buffer.is_sparse:
            return dict.fromkeys(parameters, buffer)
        place = buffer.device, buffer.data_ptr(), *parameters
        if (views := self._kept.pop(place, None)) is None:
            found = _gradients_in(buffer, list(parameters.values()))
            views = dict(zip(parameters, found, strict=True))
        self._used[place] = views
        return views


def _gradients_in(buffer: Tensor, parameters: list[Tensor]) -> Iterator[Tensor]:
    """A view of each parameter's gradient in a dense bucket.

    `bucket.gradients()` will not do: it calls every gradient contiguous, though each lies in its
    parameter's memory order, and it covers only half of a complex bucket, which holds reals.
    """
    if parameters[0].is_complex() and not buffer.is_complex():
        buffer = torch.view_as_complex(buffer.view(-1, 2))
    sizes = [parameter.numel() for parameter in parameters]
    if sum(sizes) != buffer.numel():
        raise gw.InputError(f"the layout of DDP's buckets in torch {torch.__version__} is unknown")
    for parameter, flat in zip(parameters, torch.split(buffer, sizes), strict=True):
        # `empty_like` keeps the strides just when they leave no gaps, which is DDP's test too.
        plain = parameter.is_contiguous() or (
            torch.empty_like(parameter, device="meta").stride() != parameter.stride()
        )
        shape = parameter.shape
        yield as_reals(flat.view(shape) if plain else flat.as_strided(shape, parameter.stride()))


def fill_with_nan(buffer: Tensor) -> None:
    """Makes every rank's `GradScaler` skip the step, whichever optimizer holds the gradients."""
    if buffer.is_sparse:
        # Each rank has rows of its own, so all take the first row instead.
        first = torch.zeros(buffer.sparse_dim(), 1, dtype=torch.int64, device=buffer.device)
        shape = (1, *buffer.shape[buffer.sparse_dim() :])
        row = torch.full(shape, math.nan, dtype=buffer.dtype, device=buffer.device)
        buffer.copy_(torch.sparse_coo_tensor(first, row, buffer.shape, check_invariants=False))
    else:
        buffer.fill_(math.nan)

"""Models that are sharded within an island of ranks, as FSDP2's are.

Each rank exchanges its own shard with the ranks that hold the same one in the other islands.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import gradwire as gw

from .link import Link


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """A DTensor's own memory on this rank, or else the tensor. FSDP may replace that, so ask
    anew."""
    if not is_distributed(tensor):
        return tensor  # type: ignore[no-any-return]
    if any(placement.is_partial() for placement in tensor.placements):
        raise gw.InputError("a DTensor that is Partial has no values yet: redistribute it")
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def shard_of(tensor: Any) -> str:
    """Which part of the whole this rank holds. It is empty for a tensor that is not sharded."""
    if not is_distributed(tensor):
        return ""
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    return ", ".join(
        f"shard {place} of {count} by {placement}"
        for placement, place, count in axes
        if not placement.is_replicate()
    )


def replicated_names(tensors: Mapping[str, Any]) -> set[str]:
    """Those that several ranks of an island hold alike, while they split others among them.

    A lossy codec would treat such a tensor differently on each, and the copies would drift apart.
    """
    splits = {name: frozenset(_splitting_ranks(tensor)) for name, tensor in tensors.items()}
    widest = frozenset().union(*splits.values())
    return {name for name, own in splits.items() if own != widest}


def _splitting_ranks(tensor: Any) -> Iterator[int]:
    """The ranks that, with this one, hold the whole tensor once."""
    if is_distributed(tensor) and (place := tensor.device_mesh.get_coordinate()) is not None:
        axes = zip(tensor.placements, place, strict=True)
        ranks = tensor.device_mesh.mesh[
            tuple(n if p.is_replicate() else slice(None) for p, n in axes)
        ]
        yield from ranks.flatten().tolist() if ranks.numel() > 1 else ()


def reshard(model: nn.Module) -> None:
    """FSDP keeps some whole parameters after a forward pass, which hide the shards and go stale."""
    if module := sys.modules.get("torch.distributed.fsdp"):
        for one in model.modules():
            if isinstance(one, getattr(module, "FSDPModule", ())):
                one.reshard()  # type: ignore[operator]


class Island:
    """The ranks that share this one's model. If one of them fails, all must, or the rest would wait
    for it in the next forward pass. It has no other ranks if no tensor is sharded."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        meshes = {one.device_mesh: one for one in tensors if is_distributed(one)}
        groups = {mesh.get_group(n): one for mesh, one in meshes.items() for n in range(mesh.ndim)}
        self._links = [Link(group, [one]) for group, one in groups.items() if group.size() > 1]

    def __bool__(self) -> bool:
        return bool(self._links)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, at least once."""
        values = [value]
        for link in self._links:
            link.begin({})
            arrived = link.gather(json.dumps(values).encode())
            values = [one for message in arrived for one in json.loads(bytes(message))]
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank of the island, it does on all."""
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        heard = failure
        for link in self._links:
            link.begin({})
            link.error = heard
            try:
                link.agree()
            except gw.GradwireError as error:
                heard = heard or error
        if heard:
            raise heard

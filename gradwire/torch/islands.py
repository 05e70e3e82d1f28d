"""Models that are sharded within an island of ranks, as FSDP2's are.

Each rank exchanges its own shard with the ranks that hold the same one in the other islands.
"""

import json
import math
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


def shard_size(tensor: Any) -> int:
    """The mean number of values in a shard, which is the same on every rank of an island."""
    return math.ceil(int(tensor.numel()) / max(len(list(_splitting_ranks(tensor))), 1))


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


def fsdp_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [one for one in model.modules() if isinstance(one, kind)]


def reshard(model: nn.Module) -> None:
    """FSDP keeps some whole parameters after a forward pass, which hide the shards and go stale."""
    for module in fsdp_modules(model):
        module.reshard()


class Island:
    """The ranks that share this one's model. If one of them fails, all must, or the rest would wait
    for it in the next forward pass. It has no other ranks if no tensor is sharded."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        meshes = {one.device_mesh: one for one in tensors if is_distributed(one)}
        groups = {mesh.get_group(n): one for mesh, one in meshes.items() for n in range(mesh.ndim)}
        self._links = [Link(group, [one]) for group, one in groups.items() if group.size() > 1]

    def __bool__(self) -> bool:
        return bool(self._links)

    @property
    def place(self) -> str:
        """This rank's within the island."""
        return "_".join(str(link.rank) for link in self._links) or "0"

    def check(self, across: Link, tensors: Mapping[str, Tensor]) -> None:
        """All its ranks call this. Unless they have the same place in their groups, the first
        island is not the same for every shard."""
        errors = []
        for link in self._links:
            link.begin({"places in their groups": f"place {across.rank} of {across.size}"})
            try:
                link.agree()
            except gw.MismatchError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        for name, tensor in tensors.items():
            if local_part(tensor).is_meta:
                why = "the tensor is on the meta device: give the model its weights first"
                raise gw.InputError(why).at(name)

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
        """If the block raises on any rank of the island, it does on all, with one class of
        error."""
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        for link in self._links:
            link.begin({})
            link.error = failure
            try:
                link.agree()
            except gw.GradwireError as heard:
                if type(heard) is not type(failure):
                    rank, _, reason = heard.reason.partition(": ")
                    heard.args = (f"{reason}, as this island's {rank} found",)
                    failure = heard
        if failure:
            raise failure

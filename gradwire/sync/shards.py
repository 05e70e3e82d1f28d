"""What this rank holds of each tensor that a publisher is given."""

import math
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import gradwire as gw

from . import arrays
from .layout import Box, Shard


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shards(tensors: Mapping[str, Any]) -> tuple[dict[str, Shard], dict[str, Any]]:
    """Each name's description, and its elements on this rank as a plain tensor."""
    shards, values = {}, {}
    memories: dict[Hashable, str] = {}
    for name in tensors:
        if not isinstance(name, str):
            raise gw.InputError(f"names must be text, not {type(name).__name__}")
    for name in sorted(tensors):
        tensor = tensors[name]
        try:
            if distributed := is_dtensor(tensor):
                box, value = _local_box(tensor), arrays.as_plain(tensor.detach().to_local())
                if box is not None and box.shape != tuple(value.shape):
                    why = f"this rank's shard has the shape {tuple(value.shape)}, not {box.shape}"
                    raise gw.InputError(f"{why} as its placements say")
            else:
                tensor = value = arrays.as_plain(tensor)
                box = Box.whole(tuple(value.shape)) if 0 not in value.shape else None
            dtype = arrays.dtype_name(value)
        except gw.GradwireError as error:
            error.tensor = name
            raise
        memory = None if box is None else memories.setdefault(arrays.identity(value), name)
        shards[name] = Shard(dtype, tuple(tensor.shape), box, memory, distributed)
        values[name] = value
    return shards, values


def _local_box(tensor: Any) -> Box | None:
    """None if this rank has no elements."""
    mesh, start, lengths = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    order = _splitting_order(tensor)
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for along in order:
        # As torch.chunk cuts: equal chunks, rounded up, so the last may be short or empty.
        axis = tensor.placements[along].dim
        chunk = -(-lengths[axis] // mesh.size(along))
        skipped = min(chunk * coordinate[along], lengths[axis])
        start[axis] += skipped
        lengths[axis] = min(chunk, lengths[axis] - skipped)
    stop = tuple(at + length for at, length in zip(start, lengths, strict=True))
    return None if 0 in lengths else Box(tuple(start), stop)


def _splitting_order(tensor: Any) -> list[int]:
    """The mesh's dimensions that split the tensor, from the coarsest split to the finest."""
    mesh, placements = tensor.device_mesh, tensor.placements
    order: list[int] = []
    for along, placement in reversed(list(enumerate(placements))):
        kind = type(placement).__name__
        if kind == "Shard":
            order.insert(0, along)
        elif kind == "_StridedShard":
            # FSDP over tensor parallelism: it splits what the later dimensions have split.
            later = math.prod(mesh.size(n) for n in order if placements[n].dim == placement.dim)
            uneven = tensor.shape[placement.dim] % (later * mesh.size(along))
            if later != placement.split_factor or uneven:
                raise _unmapped(placements)
            order.append(along)
        elif kind != "Replicate":
            raise _unmapped(placements)
    return order


def _unmapped(placements: object) -> gw.InputError:
    why = f"a DTensor placed as {placements} has no block of final values on each rank"
    return gw.InputError(f"{why}: redistribute it to Shard or Replicate")

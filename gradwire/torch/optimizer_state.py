"""An optimizer's state with plain tensors in place of DTensors.

A saved DTensor names the ranks of its mesh, and so could be loaded on no other island.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from .islands import is_distributed

_SHARD = "local shard"


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """A copy."""
    state = optimizer.state_dict()
    if any(map(is_distributed, _parameters(optimizer))):
        state = tree_map(_as_plain, state)
    return copy.deepcopy(state)


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    # An optimizer keeps the tensors that it is given, and would go on to change the caller's.
    state = copy.deepcopy(dict(saved))
    for number, parameter in enumerate(_parameters(optimizer)):
        if is_distributed(parameter) and number in state["state"]:
            state["state"][number] = _on_mesh_of(parameter, state["state"][number])
    optimizer.load_state_dict(state)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _as_plain(value: Any) -> Any:
    if not is_distributed(value):
        return value
    layout = {"shape": tuple(value.shape), "stride": value.stride(), "placements": value.placements}
    return {_SHARD: value.to_local().detach(), **layout}


def _on_mesh_of(parameter: Any, state: Any) -> Any:
    def is_shard(value: Any) -> bool:
        return isinstance(value, dict) and _SHARD in value

    def restored(value: Any) -> Any:
        if not is_shard(value):
            return value
        shape, mesh = torch.Size(value["shape"]), parameter.device_mesh
        whole = type(parameter).from_local(
            value[_SHARD], mesh, value["placements"], shape=shape, stride=value["stride"]
        )
        return whole.detach()

    return tree_map(restored, state, is_leaf=is_shard)

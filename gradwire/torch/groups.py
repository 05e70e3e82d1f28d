"""What gradwire needs to know of a process group, and a second group beside one."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _get_process_group_store

Group: TypeAlias = "dist.ProcessGroup | None"

_side_groups_made: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _device_types(group: Any) -> list[str]:
    """`get_backend` says "undefined" where the user named none, so the configuration is asked."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def message_device(group: Any, tensors: Iterable[object]) -> torch.device:
    """Messages are made on the host, so they stay there unless the group cannot move its memory."""
    if isinstance(group, dist.ProcessGroupGloo) or "cpu" in (types := _device_types(group)):
        return torch.device("cpu")
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.device.type in types:
            return tensor.device
    current = torch.device(types[0], torch.get_device_module(types[0]).current_device())
    return group.bound_device_id or current


def _timeout(group: Any) -> timedelta:
    """torch has no public getter, and MPI and plug-in backends have no timeout to get."""
    backend = group._get_backend(torch.device(_device_types(group)[0]))
    return getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)


def side_group(group: Any) -> Any:
    """A gloo group with the ranks and timeout of `group`. Only those ranks call this.

    `new_group` needs either every rank of the world, or ranks that have all made equally many
    groups. This one meets in the store of `group`, which just its own ranks use.
    """
    number = _side_groups_made[group] = _side_groups_made.get(group, 0) + 1
    store = PrefixStore(f"gradwire/{number}", _get_process_group_store(group))
    side: Any = dist.ProcessGroupGloo(store, group.rank(), group.size(), _timeout(group))
    # A rank that drops the group at once, over a bad argument, would fail a peer still connecting.
    side.barrier().wait()
    return side

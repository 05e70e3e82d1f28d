"""The processes that publish together. They exchange a few small objects, and never weights."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from importlib import import_module
from typing import Any, TypeVar

import gradwire as gw

from .errors import ConflictError, RankError
from .shards import is_dtensor

T = TypeVar("T")


class Ranks:
    """A torch process group, or with None this process alone."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank = 0 if group is None else import_module("torch.distributed").get_rank(group)
        if self.rank < 0:
            raise gw.InputError("this process is not in the group")

    @classmethod
    def of(cls, tensors: Iterable[Any]) -> "Ranks":
        """All processes if there is a DTensor, and otherwise this one."""
        sizes = [tensor.device_mesh.size() for tensor in tensors if is_dtensor(tensor)]
        if not sizes:
            return cls()
        dist = import_module("torch.distributed")
        if max(sizes) < dist.get_world_size():
            why = "the DTensors' meshes leave out some processes"
            raise gw.InputError(why).advise("group", "pass those that publish as group=")
        return cls(dist.group.WORLD)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` raises on any rank, this raises on all."""
        if self.group is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._gather(
                (None, (isinstance(error, ConflictError), f"{type(error).__name__}: {error}"))
            )
            raise
        outcomes = self._gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                conflict, text = failure
                if conflict:
                    raise ConflictError(f"rank {rank} found another publisher: {text}")
                elsewhere = RankError(f"rank {rank} failed to publish: {text}")
                elsewhere.rank = rank
                raise elsewhere
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank, and gives its result or a failure to all."""
        results: list[Any] = self.each(lambda: None if self.rank else work())
        result: T = results[0]
        return result

    def _gather(self, value: object) -> list[Any]:
        torch, dist = import_module("torch"), import_module("torch.distributed")
        values: list[Any] = [None] * dist.get_world_size(self.group)
        # torch makes host tensors of the objects without naming a device.
        with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            dist.all_gather_object(values, value, self.group)
        return values

"""`Checkpoint`: a model, its optimizers and gradwire's state, for `torch.distributed.checkpoint`.

That takes equal keys on different ranks for replicas, and keeps one. It also loads only the keys
that the receiver already has, though residuals, moments and exchanges in flight come and go. So
each island's sharded weights get keys of their own, and all else is one value for each rank.
"""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

import gradwire as gw

from .islands import Island, is_distributed, reshard
from .optimizer_state import load_optimizer, optimizer_state
from .rank_state import RankState
from .rules import uncompiled


class Checkpoint:
    """Put it in the dict that `torch.distributed.checkpoint` saves or loads, on every rank.

    `state` is a `DiLoCo`, or what `compress_fsdp` or `compress_ddp` returned. With
    `reset_residuals` it only loads, from any number of islands: each gets the first one's state.
    """

    def __init__(
        self,
        state: RankState,
        model: nn.Module,
        *optimizers: Optimizer,
        reset_residuals: bool = False,
    ) -> None:
        kinds = [(state, RankState), (model, nn.Module), *((one, Optimizer) for one in optimizers)]
        for given, kind in kinds:
            if not isinstance(given, kind):
                raise gw.InputError(
                    "expected a DiLoCo or a hook's state, then the model, then its optimizers, "
                    f"but one of them is a {type(given).__name__}"
                )
        self._state, self._model, self._reset = state, model, reset_residuals
        # A DiLoCo's state has its inner optimizer's.
        inner = getattr(state, "inner_optimizer", None)
        self._optimizers = [one for one in optimizers if one is not inner]
        # Under a torchft manager an island has no fixed rank, and a checkpoint of its own.
        number = 0 if reset_residuals else state._layout()["rank"] or 0
        self._island_key = f"island{number}"
        reshard(model)
        self._rank_key = f"rank{Island(model.parameters()).place}"

    def state_dict(self) -> dict[str, Any]:
        """A copy, so that loading into it changes nothing until `load_state_dict` accepts it."""
        weights = self._model.state_dict()
        names = uncompiled(weights)
        sharded = {names[name]: one.clone() for name, one in weights.items() if is_distributed(one)}
        # Buffers, and the parameters that FSDP ignores, may differ within an island too.
        others = {names[name]: one for name, one in weights.items() if not is_distributed(one)}
        return {self._island_key: {"model": sharded, self._rank_key: self._own(others)}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        island = saved[self._island_key]
        if not isinstance(island[self._rank_key], tuple):
            raise gw.InputError("the checkpoint has no state for this rank")
        (own,) = island[self._rank_key]
        self._state._check(own["state"], self._reset)
        weights, names = own["model"] | island["model"], uncompiled(self._model.state_dict())
        if differing := weights.keys() ^ names.values():
            raise gw.InputError("the checkpoint is of another model").at(min(differing))
        if (count := len(own["optimizers"])) != len(self._optimizers):
            raise gw.InputError(
                f"the checkpoint has {count} optimizers, but here there are {len(self._optimizers)}"
            )
        for optimizer, state in zip(self._optimizers, own["optimizers"], strict=True):
            load_optimizer(optimizer, state)
        self._model.load_state_dict({name: weights[plain] for name, plain in names.items()})
        # Last, since a DiLoCo that resets its residuals puts the shared weights in the model.
        self._state.load_state_dict(own["state"], reset_residuals=self._reset)

    def _own(self, weights: dict[str, Any]) -> object:
        """A tuple, which `torch.distributed.checkpoint` stores whole."""
        if self._reset:
            return _OnlyForLoading(gw.InputError("a Checkpoint with reset_residuals only loads"))
        try:
            self._state._require_consistent()
        except gw.GradwireError as error:
            return _OnlyForLoading(error)
        own = {
            "state": self._state.state_dict(),
            "model": copy.deepcopy(weights),
            "optimizers": list(map(optimizer_state, self._optimizers)),
        }
        # Otherwise a rank that loads another's state would put it on that one's GPU.
        return (tree_map_only(Tensor, Tensor.cpu, own),)


class _OnlyForLoading:
    """Loading calls `state_dict` too, for its keys. So it is the saving that has to fail."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise self._error

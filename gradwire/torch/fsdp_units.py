"""What `compress_fsdp` needs of FSDP2's internals. A unit is what one `fully_shard` call made."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

import gradwire as gw

from .islands import fsdp_modules


class Unit:
    """`parameters` are the sharded ones, whichever the module holds at the moment."""

    def __init__(self, module: Any) -> None:
        self._module, self._state = module, module._get_fsdp_state()
        if len(getattr(self._state, "_fsdp_param_groups", ())) > 1:
            raise gw.InputError(
                "FSDP takes no all-reduce hook for a module whose parameters have different "
                "meshes: give each mesh a fully_shard call of its own"
            )
        # A module whose parameters all belong to units inside it has no group.
        self._group = group = self._state._fsdp_param_group
        self.parameters = [one.sharded_param for one in group.fsdp_params] if group else []
        if group and getattr(group.mesh_info, "replicate_mesh_dim", None) is not None:
            raise gw.InputError(
                "under a two-dimensional (HSDP) mesh, FSDP all-reduces the dense gradients before "
                "it calls a hook, so compression would save nothing: shard over one island, as in "
                "fully_shard(model, mesh=mesh['shard']), and pass the other dimension as group"
            )
        if group and group._all_reduce_hook is not None:
            raise gw.InputError(
                "FSDP takes one all-reduce hook, and set_all_reduce_hook and an earlier "
                "compress_fsdp each count"
            )

    def attach(self, reduced: Callable[["Unit", Tensor], None], ended: Callable[[], None]) -> None:
        """Calls `reduced` after each reduce-scatter, just before FSDP adds the result to `.grad`,
        and `ended` once for each backward pass, when all gradients are there."""
        # FSDP queues this for whichever unit the pass reaches first. A callback queued from the
        # hook would not do: under reentrant checkpointing it runs at the end of an inner pass.
        finalize = self._state._root_post_backward_final_callback

        def finalize_and_end() -> None:
            finalize()
            ended()

        self._state._root_post_backward_final_callback = finalize_and_end
        self._module.set_all_reduce_hook(partial(reduced, self))

    def syncs_gradients(self) -> bool:
        """`set_requires_gradient_sync` sets both flags; `set_requires_all_reduce`, the second."""
        return bool(self._group and self._group.reduce_grads and self._group.all_reduce_grads)

    def stand_ins(self) -> dict[int, Tensor]:
        """Each sharded parameter, by the id of the larger ones that FSDP puts in its place."""
        kinds = ("_unsharded_param", "_sharded_post_forward_param")
        return {
            id(getattr(one, kind)): one.sharded_param
            for one in (self._group.fsdp_params if self._group else ())
            for kind in kinds
            if getattr(one, kind, None) is not None
        }


def units_of(model: object) -> list[Unit]:
    """Each comes before those inside it."""
    root = getattr(model, "_orig_mod", model)
    modules = fsdp_modules(root) if isinstance(root, nn.Module) else []
    if not modules or modules[0] is not root:
        raise gw.InputError(
            f"expected a model that fully_shard was applied to, not {type(root).__name__}: "
            "shard its layers, and then the model itself"
        )
    # The modules of `fully_shard([a, b])` have one state.
    by_state = {id(module._get_fsdp_state()): module for module in modules}
    units = list(map(Unit, by_state.values()))
    if not any(unit.parameters for unit in units):
        raise gw.InputError("FSDP manages none of the model's parameters")
    return units

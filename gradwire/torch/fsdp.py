"""`compress_fsdp` and its state. Residuals are committed only if the whole step succeeded on every
rank of every island."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

import gradwire as gw

from .background import background_thread
from .buckets import fixed_groups
from .fsdp_backward import SentTooEarly, ShardedPass
from .fsdp_units import Unit, units_of
from .groups import Group, side_group
from .islands import Island, local_part, replicated_names, reshard
from .link import Link
from .model_state import broadcast
from .rank_state import RankState, describe_tensors, require_count
from .residuals import splits_of
from .rules import Schedule


def compress_fsdp(
    model: nn.Module,
    codec: Schedule = "budget(bits=0.5, equalize=true)",
    *,
    group: Group,
    warmup_steps: int = 0,
    bucket_cap_mb: float = 25,
    scaler: torch.amp.GradScaler | None = None,
    strategy: str = "auto",
    error_feedback: bool = True,
    decay: float = 1.0,
    seed: int = 0,
    threads: int | None = None,
    on_device: bool | None = None,
) -> "FSDPHookState":
    """Averages an FSDP2 `model`'s gradients across islands, through `codec`, in each backward pass.

    Call it on every rank, after `fully_shard` over one island's ranks. `group` joins the ranks that
    hold the same shard, one from each island. All islands get the first one's weights. A message
    holds about `bucket_cap_mb` of a rank's gradients. The rest is as for `compress_ddp`.
    """
    units = units_of(model)
    require_count("warmup_steps", warmup_steps, 0)
    if not isinstance(bucket_cap_mb, Real) or not 0 < bucket_cap_mb < math.inf:
        raise gw.InputError(f"bucket_cap_mb must be a positive number, not {bucket_cap_mb!r}")
    reshard(model)
    state = FSDPHookState(
        model,
        units,
        codec,
        Link(group, model.parameters()),
        warmup_steps,
        math.ceil(bucket_cap_mb * 2**20),
        scaler=scaler,
        strategy=strategy,
        seed=seed,
        on_device=on_device,
        error_feedback=error_feedback,
        decay=decay,
        threads=threads,
    )
    for unit in units:
        unit.attach(state._unit_reduced, state._end_pass)
    return state


class FSDPHookState(RankState):
    """One rank's state for `compress_fsdp`. `skipped` counts the steps that were not finite."""

    def __init__(
        self,
        model: nn.Module,
        units: list[Unit],
        codec: Schedule,
        link: Link,
        warmup_steps: int,
        bucket_bytes: int,
        **options: Any,
    ) -> None:
        named = dict(model.named_parameters())
        trained = {name: one for name, one in named.items() if one.requires_grad}
        super().__init__(trained, codec, link, **options)
        self.warmup_steps, self.skipped = warmup_steps, 0
        self._model, self._units, self._island = model, units, Island(named.values())
        self._exact = replicated_names(self._parameters)
        keys = {id(one): key for key, one in self._parameters.items()}
        self._keys_of = {
            unit: [keys[id(one)] for one in unit.parameters if id(one) in keys] for unit in units
        }
        self._groups = [
            (group, self._shards(self._locals(group))) for group in self._grouped(bucket_bytes)
        ]
        self._pass: ShardedPass | None = None
        self._overlaps = True
        self._start(named | dict(model.named_buffers()))
        # The sender runs beside training's own collectives, and could interleave with them.
        self._plain_link, self._link = link, Link(side_group(link.group))

    def __getstate__(self) -> dict[str, Any]:
        """FSDP's modules cannot be copied, so a copy of this only holds state."""
        kept = {name: value for name, value in vars(self).items() if name != "_sender"}
        return kept | {"_model": None, "_units": [], "_keys_of": {}, "_pass": None}

    @property
    def residuals(self) -> dict[str, Tensor]:
        """What this rank has yet to send, unscaled, by parameter and in the shape of its shard."""
        kept, found = self._encoder.residuals, {}
        for group, shards in self._groups:
            shapes = {key: one.shape for key, one in self._locals(group).items()}
            for key, split in splits_of(shapes, shards, self._link.rank).items():
                if (whole := split.join(kept)) is not None:
                    found[key] = whole
        return {name: found[key] for key, name in self._labels.items() if key in found}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"skipped": self.skipped}

    def _check(self, state: Mapping[str, Any], reset_residuals: bool) -> None:
        super()._check(state, reset_residuals)
        require_count("the state's skipped", state.get("skipped"), 0)

    def _load(self, state: Mapping[str, Any], reset_residuals: bool) -> None:
        if self._pass:
            self._pass.wait()
        self.skipped, self._pass = state["skipped"], None

    def _shared_with_copies(self) -> Iterable[object]:
        return *super()._shared_with_copies(), self._island

    def _layout(self) -> dict[str, Any]:
        # Shards are cut from groups, so other groups would give the residuals other shapes.
        return super()._layout() | {"buckets": [keys for keys, shards in self._groups if shards]}

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {
            "warm-up steps": int(self.warmup_steps),
            "buckets": [keys for keys, _ in self._groups],
        }

    def _locals(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return {key: local_part(self._parameters[key]).detach() for key in keys}

    def _grouped(self, size: int) -> list[list[str]]:
        """Groups span units, since a small one's budget could not pay for its headers. Those that
        travel exactly go apart, so that all the ranks of an island add them in the same order."""
        held = {key: one for key, one in self._locals(self._parameters).items() if one.numel()}
        # A unit comes before those inside it, and so its gradients come after theirs.
        order = dict.fromkeys([*(key for keys in self._keys_of.values() for key in keys), *held])
        lossy = {key: held[key] for key in order if key in held and key not in self._exact}
        exact = [key for key in held if key in self._exact]
        return [*fixed_groups(lossy, size), *filter(None, [exact])]

    def _start(self, tensors: Mapping[str, Tensor]) -> None:
        """Checks that the ranks fit together, and gives them all the first island's model."""
        link, reduction = self._link, self._reduction(exact=self._exact)
        with self._island.together():
            link.begin(self._facts() | {"parameters and buffers": describe_tensors(tensors)})
            with link.guard():
                self._island.check(link, tensors)
                for group, shards in self._groups:
                    reduction.check_codec(self._locals(group), shards)
            link.agree()
        broadcast(link, map(local_part, tensors.values()))

    @cached_property
    def _sender(self) -> ThreadPoolExecutor:
        return background_thread(next(iter(self._parameters.values())).device, "gradwire-fsdp")

    def _begin_pass(self) -> ShardedPass:
        self._link.begin(self._facts())
        with self._link.guard():
            self._require_consistent()
            self._require_same_parameters()
        scale = self._scaler.get_scale() if self._scaler else 1.0
        reduction = self._reduction(partial=True, exact=self._exact)
        return ShardedPass(reduction, self._parameters, self._groups, scale)

    def _require_same_parameters(self) -> None:
        known = set(map(id, self._parameters.values()))
        sharded = {key: one for unit in self._units for key, one in unit.stand_ins().items()}
        for name, held in self._model.named_parameters():
            if (one := sharded.get(id(held), held)).requires_grad and id(one) not in known:
                raise gw.InputError(
                    "the parameter was unfrozen, added or replaced, and would never be "
                    "synchronized: call compress_fsdp once the model is final"
                ).at(name)

    def _is_accumulating(self) -> bool:
        return not any(unit.syncs_gradients() for unit in self._units)

    def _unit_reduced(self, unit: Unit, buffer: Tensor) -> None:
        if self._pass is None and self._is_accumulating():
            return
        backward = self._pass = self._pass or self._begin_pass()
        backward.unit_reduced(self._keys_of[unit], buffer)
        if self._overlaps and self.steps >= self.warmup_steps:
            backward.send_ready(self._sender)

    def _end_pass(self) -> None:
        if self._is_accumulating():
            return
        backward, self._pass = self._pass or self._begin_pass(), None
        warming_up, finite = self.steps < self.warmup_steps, True
        try:
            with self._island.together():
                try:
                    backward.finish(self._plain_link if warming_up else None)
                except SentTooEarly:
                    # Nothing is committed yet, so the step can be sent again from its start.
                    self._overlaps, backward = False, self._begin_pass()
                    backward.finish(None)
        except gw.NonFiniteError:
            finite = False
        with self._changing():
            if not finite:
                backward.fill_with_nan()
            else:
                backward.write_means()
                if not warming_up:
                    backward.reduction.commit()
            self.steps, self.skipped = self.steps + 1, self.skipped + (not finite)

"""`compress_ddp`: a communication hook for DistributedDataParallel.

DDP regroups its buckets after the first step, and again after every resume. A budget spans one
message, so messages that followed the buckets would make a resumed run differ from an unbroken one.
Parameters travel in parcels instead: fixed groups of about a bucket's size, sent in a fixed order
as their gradients arrive. One thread sends them while the backward pass goes on. The last bucket's
hook waits for it, and commits the residuals if the whole step was sound on every rank.

DDP reads the hook's annotations and refuses strings, so this module cannot postpone them.
"""

import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw

from .link import Group, Link
from .peer import Peer, check_scaler, require_count
from .reduction import Reduction
from .rules import Schedule
from .shards import place, shards_of
from .totals import all_finite, working_dtype


@dataclass
class _Step:
    """One backward pass. `sent` counts the parcels that have been started."""

    reduction: Reduction
    scale: float
    gradients: dict[str, Tensor] = field(default_factory=dict)
    buckets: list[tuple[torch.futures.Future[Tensor], Tensor]] = field(default_factory=list)
    sending: list[Future[None]] = field(default_factory=list)
    sent: int = 0
    finite: bool = True
    error: Exception | None = None


class HookState(Peer):
    """One rank's side of `compress_ddp`. `skipped` counts the steps that were not finite."""

    def __init__(
        self,
        model: DistributedDataParallel,
        codec: Schedule,
        link: Link,
        warmup_steps: int,
        scaler: torch.amp.GradScaler | None,
        **options: Any,
    ) -> None:
        parameters = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad and name not in model.parameters_to_ignore
        }
        super().__init__(parameters, codec, link, **options)
        self.warmup_steps, self.skipped = warmup_steps, 0
        self._scaler, self._model_group = scaler, model.process_group
        self._may_be_unused = bool(model.find_unused_parameters or model.static_graph)
        self._keys = {id(parameter): key for key, parameter in self._parameters.items()}
        self._parcels = _parcels(self._parameters, model.bucket_bytes_cap)
        self._sender = ThreadPoolExecutor(1, "gradwire-ddp")
        self._step: _Step | None = None
        self._sparse = {
            self._keys.get(id(module.weight))
            for module in model.modules()
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
        }

    @property
    def residuals(self) -> dict[str, Tensor]:
        """What this rank has yet to send, unscaled and dense, by parameter and in its shape."""
        kept = {
            key: torch.as_tensor(one.to_dense() if isinstance(one, gw.Sparse) else one)
            for key, one in self._encoder.residuals.items()
        }
        wholes = {key: kept[key] for key in self._parameters if key in kept}
        for parcel in self._parcels if self.strategy == "sharded" else ():
            for owner, shard in enumerate(shards_of(self._stand_ins(parcel), self._link.size)):
                # An owner's residual is part of a mean already, and the others' are not.
                gain = self._link.size if owner == self._link.rank else 1
                for key in shard.keys() & kept.keys():
                    shape = self._parameters[shard[key].name].shape
                    place(kept[key] * gain, shard[key], shape, wholes)
        return {self._labels[key]: residual for key, residual in wholes.items()}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "skipped": self.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        require_count("the state's skipped", state.get("skipped"), 0)
        super().load_state_dict(state)
        self.skipped = state["skipped"]

    def _layout(self) -> dict[str, Any]:
        # Shards are cut from parcels, so other parcels would give the residuals other shapes.
        return super()._layout() | {"buckets": self._parcels if self.strategy == "sharded" else []}

    def _stand_ins(self, parcel: list[str]) -> dict[str, Tensor]:
        """Tensors with the shapes and layouts of a parcel's gradients, and no memory."""
        layouts = {
            key: torch.sparse_coo if key in self._sparse else torch.strided for key in parcel
        }
        return {
            key: torch.empty(self._parameters[key].shape, layout=layout, device="meta")
            for key, layout in layouts.items()
        }

    def _warm_up(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        buffer, ranks = bucket.buffer(), self._link.size
        held = buffer._values() if buffer.is_sparse else buffer
        # A ring all-reduce's traffic: torch does not say what it sent.
        self._link.sent += 2 * (ranks - 1) * held.nbytes // ranks
        self.steps += bucket.is_last()
        work = dist.all_reduce(buffer.div_(ranks), group=self._model_group, async_op=True)
        future: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def _take(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        if self._step is None or bucket.index() == 0:
            scale = self._scaler.get_scale() if self._scaler else 1.0
            self._step = _Step(self._reduction(self._may_be_unused), scale)
        step, buffer, last = self._step, bucket.buffer(), bucket.is_last()
        views = [buffer] if buffer.is_sparse else bucket.gradients()
        for parameter, view in zip(bucket.parameters(), views, strict=True):
            step.gradients[self._keys[id(parameter)]] = _in_logical_order(view, parameter)
        future: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=None if buffer.is_cpu else [buffer.device]
        )
        step.buckets.append((future, buffer))
        # The sender's copies must queue behind the kernels that write the gradients.
        stream = torch.cuda.current_stream(buffer.device) if buffer.is_cuda else None
        if last:
            self._finish(step, stream)
        for parcel in self._parcels[step.sent :]:
            if not all(key in step.gradients for key in parcel):
                break
            step.sending.append(self._sender.submit(self._send, step, parcel, stream))
            step.sent += 1
        return future

    def _send(self, step: _Step, parcel: list[str], stream: torch.cuda.Stream | None) -> None:
        # Errors come out of an exchange, so every rank stops at the same parcel.
        if step.error:
            return
        try:
            with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
                self._reduce(step, {key: step.gradients[key] for key in parcel})
        except Exception as error:
            step.error = error

    def _reduce(self, step: _Step, gradients: dict[str, Tensor]) -> None:
        unscaled, absent = gradients, set()
        with self._link.guard():
            if step.scale != 1:
                unscaled = {
                    key: gradient.to(working_dtype(gradient.dtype)) / step.scale
                    for key, gradient in gradients.items()
                }
            if self._may_be_unused:
                # DDP discards the result for a parameter that no rank used, so a residual sent
                # then would be lost. It waits for the parameter's next gradient.
                absent = {key for key, g in gradients.items() if not g.is_sparse and not g.any()}
        means = step.reduction.reduce(unscaled, absent)
        with self._link.guard():
            for key, mean in means.items():
                gradients[key].copy_(mean if step.scale == 1 else mean * step.scale)
            step.finite &= all_finite(gradients.values())

    def _finish(self, step: _Step, stream: torch.cuda.Stream | None) -> None:
        self._step = None
        wait(step.sending)
        for parcel in self._parcels[step.sent :]:
            self._send(step, parcel, stream)
        step.sent = len(self._parcels)
        try:
            if step.error:
                raise step.error
            self._link.agree()
        except gw.NonFiniteError:
            step.finite = False
            for _, buffer in step.buckets:
                _poison(buffer)
        if step.finite:
            step.reduction.commit()
        self.steps, self.skipped = self.steps + 1, self.skipped + (not step.finite)
        for future, buffer in step.buckets:
            future.set_result(buffer)


def _hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    return state._warm_up(bucket) if state.steps < state.warmup_steps else state._take(bucket)


def compress_ddp(
    model: DistributedDataParallel,
    codec: Schedule = "budget(bits=0.5, equalize=true)",
    *,
    warmup_steps: int = 0,
    scaler: torch.amp.GradScaler | None = None,
    strategy: str = "auto",
    error_feedback: bool = True,
    decay: float = 1.0,
    seed: int = 0,
    threads: int | None = None,
    on_device: bool | None = None,
    group: Group = None,
) -> HookState:
    """Makes `model` send its gradients through `codec`. Call it on every rank, before training.

    Rules match the names in `model.module.named_parameters()`. The first `warmup_steps` are plain
    all-reduces. Pass the `scaler` if the loss is scaled. `on_device` says whether `topk` runs as
    torch operations; by default it does unless the model is on the CPU. Messages use a new gloo
    group, or else `group`, which must have the model's ranks and no other use during backward.
    """
    if not isinstance(model, DistributedDataParallel):
        raise gw.InputError(f"expected a DistributedDataParallel, not {type(model).__name__}")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise gw.InputError("skip_all_reduce_unused_params hides the end of a step from the hook")
    check_scaler(scaler)
    require_count("warmup_steps", warmup_steps, 0)
    ranks = dist.get_process_group_ranks(model.process_group)
    if group is None:
        # The sender runs beside DDP's and SyncBatchNorm's own collectives. In one group, the ranks
        # could interleave the two in different orders.
        some = len(ranks) < dist.get_world_size()
        group = dist.new_group(ranks, backend="gloo", use_local_synchronization=some)
    elif group is model.process_group or dist.get_process_group_ranks(group) != ranks:
        raise gw.InputError("group must have the model's ranks, and not be the model's own group")
    state = HookState(
        model,
        codec,
        Link(group),
        warmup_steps,
        scaler,
        strategy=strategy,
        seed=seed,
        on_device=on_device,
        error_feedback=error_feedback,
        decay=decay,
        threads=threads,
    )
    model.register_comm_hook(state, _hook)
    return state


def _parcels(parameters: Mapping[str, Tensor], size: int) -> list[list[str]]:
    """Last parameter first, which is about the order of the backward pass."""
    parcels: list[list[str]] = []
    filled = size
    for key, parameter in reversed(list(parameters.items())):
        if filled >= size:
            parcels.append([])
            filled = 0
        parcels[-1].append(key)
        filled += parameter.nbytes
    # A few leftover biases would get a budget too small for their own headers.
    if len(parcels) > 1 and 2 * filled < size:
        leftover = parcels.pop()
        parcels[-1] += leftover
    return parcels


def _in_logical_order(view: Tensor, parameter: Tensor) -> Tensor:
    """A bucket holds a gradient in its parameter's memory order, but labels it contiguous."""
    if view.is_sparse or parameter.is_contiguous():
        return view
    # `empty_like` keeps the strides just when they leave no gaps, which is DDP's test too.
    gapless = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return view.as_strided(parameter.shape, parameter.stride()) if gapless else view


def _poison(buffer: Tensor) -> None:
    """Makes every rank's `GradScaler` skip the step, whichever optimizer holds the gradients."""
    if buffer.is_sparse:
        # Each rank has rows of its own, so all take the first row instead.
        first = torch.zeros(buffer.sparse_dim(), 1, dtype=torch.int64, device=buffer.device)
        shape = (1, *buffer.shape[buffer.sparse_dim() :])
        row = torch.full(shape, math.nan, dtype=buffer.dtype, device=buffer.device)
        buffer.copy_(torch.sparse_coo_tensor(first, row, buffer.shape, check_invariants=False))
    else:
        buffer.fill_(math.nan)

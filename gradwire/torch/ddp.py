"""`compress_ddp`: a communication hook for DistributedDataParallel.

Parameters travel in fixed groups of about a bucket's size, in a fixed order, as their gradients
arrive. One thread sends them while the backward pass goes on. The last bucket's hook waits for it,
and commits the residuals if the whole step was sound on every rank.

DDP reads the hook's annotations and refuses strings, so this module cannot postpone them.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw

from .buckets import as_reals, fill_with_nan, fixed_groups, gradients_in, reduced_parameters
from .floats import all_finite, working_dtype
from .groups import Group, side_group
from .link import Link
from .peer import Peer, check_scaler, require_count
from .reduction import Reduction
from .residuals import cuts_of
from .rules import Schedule

_CHANGED = (
    "a parameter was frozen, unfrozen or replaced after DistributedDataParallel wrapped the model "
    "and before compress_ddp: call it right after wrapping"
)


@dataclass
class _Step:
    """One backward pass. `started` counts the groups that have been started."""

    reduction: Reduction
    scale: float
    gradients: dict[str, Tensor] = field(default_factory=dict)
    buckets: list[tuple[torch.futures.Future[Tensor], Tensor]] = field(default_factory=list)
    # For each GPU, the stream that wrote its gradients. The sender's copies must queue behind that.
    streams: dict[torch.device, torch.cuda.Stream] = field(default_factory=dict)
    sending: list[Future[None]] = field(default_factory=list)
    started: int = 0
    finite: bool = True
    error: BaseException | None = None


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
        parameters, sparse = reduced_parameters(model)
        super().__init__(parameters, codec, link, **options)
        self.warmup_steps, self.skipped = warmup_steps, 0
        self._scaler, self._model_group = scaler, model.process_group
        self._may_be_unused = bool(model.find_unused_parameters or model.static_graph)
        self._sparse = {key for key, name in self._labels.items() if name in sparse}
        self._groups = fixed_groups(self._parameters, model.bucket_bytes_cap)
        self._group_shards = [
            self._shards(self._as_sent(group), self._sparse) for group in self._groups
        ]
        self._step: _Step | None = None
        self._arrived: set[str] = set()
        self._steps_compared = False

    def __getstate__(self) -> dict[str, Any]:
        """DDP does not give its hook to a copy of itself, so a copy of this only holds state."""
        cached = ("_keys", "_sender")
        kept = {name: value for name, value in self.__dict__.items() if name not in cached}
        return kept | {"_model_group": None, "_step": None, "_arrived": set()}

    @property
    def residuals(self) -> dict[str, Tensor]:
        """What this rank has yet to send, unscaled and dense, by parameter and in its shape."""
        kept, found = self._encoder.residuals, {}
        for group, shards in zip(self._groups, self._group_shards, strict=True):
            shapes = {key: one.shape for key, one in self._as_sent(group).items()}
            for key, cut in cuts_of(shapes, shards, self._link.rank).items():
                if (whole := cut.join(kept)) is not None:
                    is_complex = self._parameters[key].is_complex()
                    found[key] = torch.view_as_complex(whole) if is_complex else whole
        return {name: found[key] for key, name in self._labels.items() if key in found}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "skipped": self.skipped, "complex_as_reals": True}

    def _check(self, state: Mapping[str, Any]) -> None:
        super()._check(state)
        require_count("the state's skipped", state.get("skipped"), 0)

    def _load(self, state: Mapping[str, Any]) -> None:
        self.skipped, self._steps_compared = state["skipped"], False
        if "complex_as_reals" not in state and any(
            map(torch.is_complex, self._parameters.values())
        ):
            # gradwire 0.1 misread complex buckets, so these residuals belong to no gradient.
            self._encoder.reset()

    def _borrowed(self) -> Iterable[object]:
        return *super()._borrowed(), self._scaler

    def _layout(self) -> dict[str, Any]:
        # Shards are cut from groups, so other groups would give the residuals other shapes.
        return super()._layout() | {"buckets": self._groups if self.strategy == "sharded" else []}

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {
            "warm-up steps": int(self.warmup_steps),
            "buckets": [len(group) for group in self._groups],
            "sparse gradients": sorted(self._sparse),
            "searches for unused parameters": self._may_be_unused,
        }

    def _as_sent(self, group: list[str]) -> dict[str, Tensor]:
        """Tensors with the shapes and dtypes in which a group's gradients travel."""
        found = {key: self._parameters[key].detach() for key in group}
        return {key: one if key in self._sparse else as_reals(one) for key, one in found.items()}

    def _check_set_up(self) -> None:
        self._link.begin(self._facts())
        with self._link.guard():
            reduction = self._reduction()
            for group, shards in zip(self._groups, self._group_shards, strict=True):
                reduction.rehearse(self._as_sent(group), shards)
        self._link.agree()
        self._link.sent = 0

    @cached_property
    def _keys(self) -> dict[int, str]:
        return {id(parameter): key for key, parameter in self._parameters.items()}

    @cached_property
    def _sender(self) -> ThreadPoolExecutor:
        # A new thread is on GPU 0, and would open a context there just to leave a stream.
        device = next(iter(self._parameters.values())).device
        start = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
        return ThreadPoolExecutor(1, "gradwire-ddp", start)

    def _place_of(self, bucket: GradBucket) -> tuple[bool, bool]:
        """Whether a bucket is the first of its step, and whether the last.

        Its own `index()` will not do: in the first step of a static graph, every bucket has 0.
        """
        keys = {self._keys.get(id(parameter), "") for parameter in bucket.parameters()}
        first = not self._arrived or not self._arrived.isdisjoint(keys)
        self._arrived = keys if first else self._arrived | keys
        last = len(self._arrived) == len(self._parameters)
        if "" in keys or (bucket.is_last() and not last):
            raise gw.InputError(_CHANGED)
        return first, last

    def _warm_up(self, bucket: GradBucket, last: bool) -> torch.futures.Future[Tensor]:
        if not self._steps_compared:
            # Once after each start: a rank that is past its warm-up would never join the others.
            sent = self._link.sent
            self._link.begin(self._facts())
            self._link.agree()
            self._link.sent, self._steps_compared = sent, True
        buffer, ranks = bucket.buffer(), self._link.size
        held = buffer._values() if buffer.is_sparse else buffer
        # A ring all-reduce's traffic: torch does not say what it sent.
        self._link.sent += 2 * (ranks - 1) * held.nbytes // ranks
        self.steps += last
        work = dist.all_reduce(buffer.div_(ranks), group=self._model_group, async_op=True)
        future: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def _begin(self) -> _Step:
        if self._step:
            # The last pass was cut short, and its sender may still be running.
            wait(self._step.sending)
        self._link.begin(self._facts())
        with self._link.guard():
            self._require_whole()
        scale = self._scaler.get_scale() if self._scaler else 1.0
        return _Step(self._reduction(self._may_be_unused), scale)

    def _take(self, bucket: GradBucket, first: bool, last: bool) -> torch.futures.Future[Tensor]:
        if self._step is None or first:
            self._step = self._begin()
        step, buffer = self._step, bucket.buffer()
        for parameter, gradient in gradients_in(bucket):
            step.gradients[self._keys[id(parameter)]] = gradient
        future: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=None if buffer.is_cpu else [buffer.device]
        )
        step.buckets.append((future, buffer))
        if buffer.is_cuda:
            step.streams = step.streams | {buffer.device: torch.cuda.current_stream(buffer.device)}
        if last:
            self._finish(step)
        # NCCL needs one order for all the collectives on a GPU, those of the backward pass
        # included. A second thread cannot keep to that, so such a group waits for the last bucket.
        for group in self._groups[step.started :] if self._link.device.type == "cpu" else ():
            if not all(key in step.gradients for key in group):
                break
            step.sending.append(self._sender.submit(self._send, step, step.started))
            step.started += 1
        return future

    def _send(self, step: _Step, number: int) -> None:
        # Errors come out of an exchange, so every rank stops at the same group.
        if step.error:
            return
        try:
            with torch.no_grad(), ExitStack() as streams:
                for stream in step.streams.values():
                    streams.enter_context(torch.cuda.stream(stream))
                self._reduce(step, number)
        except BaseException as error:
            step.error = error

    def _reduce(self, step: _Step, number: int) -> None:
        unscaled = gradients = {key: step.gradients[key] for key in self._groups[number]}
        absent = set()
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
        means = step.reduction.reduce(unscaled, self._group_shards[number], absent)
        with self._link.guard():
            for key, mean in means.items():
                gradients[key].copy_(mean if step.scale == 1 else mean * step.scale)
            step.finite &= all_finite(gradients.values())

    def _finish(self, step: _Step) -> None:
        wait(step.sending)
        for number in range(step.started, len(self._groups)):
            self._send(step, number)
        self._step, step.started = None, len(self._groups)
        try:
            if step.error:
                raise step.error
            self._link.agree()
        except gw.NonFiniteError:
            step.finite = False
            for _, buffer in step.buckets:
                fill_with_nan(buffer)
        with self._changing():
            if step.finite:
                step.reduction.commit()
            self.steps, self.skipped = self.steps + 1, self.skipped + (not step.finite)
        for future, buffer in step.buckets:
            future.set_result(buffer)


def _hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    first, last = state._place_of(bucket)
    if state.steps < state.warmup_steps:
        return state._warm_up(bucket, last)
    return state._take(bucket, first, last)


def compress_ddp(
    model: torch.nn.Module,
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
    """Sends a DDP `model`'s gradients through `codec`. Call it on every rank, before training.

    Rules match the names in `model.module.named_parameters()`. The first `warmup_steps` are plain
    all-reduces. Pass the `scaler` if the loss is scaled. `on_device` says whether `topk` runs as
    torch operations; by default it does unless the model is on the CPU. Messages use a new gloo
    group, or else `group`, which must have the model's ranks and no other use during backward.
    """
    ddp = _unwrapped(model)
    check_scaler(scaler)
    require_count("warmup_steps", warmup_steps, 0)
    if group is None:
        # The sender runs beside DDP's and SyncBatchNorm's own collectives. In one group, the ranks
        # could interleave the two in different orders.
        group = side_group(ddp.process_group)
    elif group is ddp.process_group or _ranks(group) != _ranks(ddp.process_group):
        raise gw.InputError("group must have the model's ranks, and not be the model's own group")
    state = HookState(
        ddp,
        codec,
        Link(group, ddp.parameters()),
        warmup_steps,
        scaler,
        strategy=strategy,
        seed=seed,
        on_device=on_device,
        error_feedback=error_feedback,
        decay=decay,
        threads=threads,
    )
    state._check_set_up()
    try:
        ddp.register_comm_hook(state, _hook)
    except RuntimeError as error:
        why = "DDP takes one hook, and mixed_precision= and an earlier compress_ddp each count"
        raise gw.InputError(f"{why}: {error}") from error
    return state


def _ranks(group: Any) -> list[int] | None:
    return dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else None


def _unwrapped(model: object) -> DistributedDataParallel:
    ddp = getattr(model, "_orig_mod", model)
    if not isinstance(ddp, DistributedDataParallel):
        raise gw.InputError(f"expected a DistributedDataParallel, not {type(ddp).__name__}")
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise gw.InputError("skip_all_reduce_unused_params hides the end of a step from the hook")
    if getattr(ddp, "_use_python_reducer", False):
        raise gw.InputError(
            'optimize_ddp="python_reducer" gives the hook no buckets: choose another value of '
            "torch._dynamo.config.optimize_ddp before wrapping the model"
        )
    return ddp

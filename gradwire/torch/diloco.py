"""`DiLoCo`: many local steps, then one compressed exchange and a step of an outer optimizer.

Every rank keeps the same anchor, a copy of the parameters as of the last synchronization. The
pseudo-gradient is the anchor less the local parameters; the outer optimizer moves the anchor by the
mean of those, and the model restarts from it.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from numbers import Real
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

import gradwire as gw

from .agreement import checksum, flat_bytes
from .atomic import exclusive
from .floats import all_finite, working_dtype
from .groups import Group
from .link import Link
from .outer import PortableSGD, settings_of, state_checksum
from .rank_state import RankState, describe_tensors, require_count
from .reduction import Reduction
from .rules import Schedule, short_name, uncompiled


class DiLoCo(RankState):
    """An optimizer wrapper for local steps with a compressed exchange every `sync_every`.

    Call `step()` in place of `inner_optimizer.step()`, equally often on every rank.
    The outer optimizer is Nesterov SGD with `outer_lr` and `outer_momentum`, or whatever
    `outer_optimizer` returns when given a list of parameters. Before each of its steps the
    parameters shrink by its learning rate times `weight_decay`. `decay` is that of the error
    feedback. Constructing it gives every rank the first rank's parameters and buffers.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inner_optimizer: Optimizer,
        codec: Schedule = "budget(bits=0.5)",
        *,
        sync_every: int,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.3,
        outer_optimizer: Callable[[list[Tensor]], Optimizer] | None = None,
        weight_decay: float = 0.0,
        scaler: torch.amp.GradScaler | None = None,
        group: Group = None,
        strategy: str = "auto",
        error_feedback: bool = True,
        decay: float = 1.0,
        seed: int = 0,
        threads: int | None = None,
        on_device: bool | None = None,
    ) -> None:
        _require_type("model", model, torch.nn.Module)
        _require_type("inner_optimizer", inner_optimizer, Optimizer)
        require_count("sync_every", sync_every, 1)
        _require_rate("outer_lr", outer_lr)
        _require_rate("outer_momentum", outer_momentum, 1)
        _require_rate("weight_decay", weight_decay)
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise gw.InputError("outer_optimizer must be a function that makes an optimizer")
        # named_parameters gives a tied weight once.
        parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
        super().__init__(
            parameters,
            codec,
            Link(group, parameters.values()),
            scaler=scaler,
            strategy=strategy,
            seed=seed,
            on_device=on_device,
            error_feedback=error_feedback,
            decay=decay,
            threads=threads,
        )
        self.model, self.inner_optimizer, self.sync_every = model, inner_optimizer, int(sync_every)
        self.weight_decay = weight_decay
        # float32 or wider, so that small outer steps are not lost to a narrow model's rounding.
        self._anchors = {
            key: one.detach().to(working_dtype(one.dtype), copy=True)
            for key, one in self._parameters.items()
        }
        anchors = list(self._anchors.values())
        self.outer_optimizer = (
            outer_optimizer(anchors)
            if outer_optimizer
            else PortableSGD(anchors, outer_lr, outer_momentum, nesterov=outer_momentum > 0)
        )
        _require_type("what outer_optimizer returns", self.outer_optimizer, Optimizer)
        groups = self.outer_optimizer.param_groups
        if {id(one) for group in groups for one in group["params"]} != set(map(id, anchors)):
            raise gw.InputError(
                "outer_optimizer must optimize all the parameters that it is given, and no others"
            )
        with exclusive(self._link.group, "process group"):
            self._broadcast_model()
        self._shared_buffers = {name: one.clone() for name, one in self._buffers().items()}
        self._local_steps = 0

    @classmethod
    def sparseloco(
        cls,
        model: torch.nn.Module,
        inner_optimizer: Optimizer,
        codec: Schedule = "sparseloco",
        **options: Any,
    ) -> Self:
        """SparseLoCo: error feedback that decays by 0.95 takes the place of outer momentum."""
        preset: dict[str, Any] = {"decay": 0.95, "outer_lr": 1.0, "outer_momentum": 0.0}
        return cls(model, inner_optimizer, codec, **preset | options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner_optimizer.zero_grad(set_to_none)

    def step(self) -> bool:
        """One inner step, and a synchronization if one is due. Returns whether there was one.

        A step that the scaler skips still counts, so the ranks stay in time with each other.
        """
        with exclusive(self, "DiLoCo"):
            self._require_consistent()
            if self._scaler:
                self._scaler.step(self.inner_optimizer)
            else:
                self.inner_optimizer.step()
            self.steps, self._local_steps = self.steps + 1, self._local_steps + 1
            due = self._local_steps >= self.sync_every
            if due:
                self.sync()
            return due

    def sync(self) -> None:
        """Synchronizes now, unless no step has been taken since the last time.

        If any rank fails, has diverged or is at another step, all raise, and nothing changes.
        """
        with exclusive(self, "DiLoCo"), torch.no_grad():
            self._require_consistent()
            if self._local_steps:
                with exclusive(self._link.group, "process group"):
                    self._synchronize()

    def _synchronize(self) -> None:
        link, reduction, deltas = self._link, self._reduction(), {}
        link.begin(self._facts() | self._shared_state())
        with link.guard():
            deltas = self._pseudo_gradients()
        means = reduction.reduce(deltas, self._shards(self._anchors))
        buffers = self._mean_buffers()
        link.agree()
        with self._changing():
            self._outer_step(means)
            reduction.commit()
            for key, parameter in self._parameters.items():
                parameter.copy_(self._anchors[key])
            for name, mean in buffers.items():
                self._shared_buffers[name] = self.model.get_buffer(name).copy_(mean).clone()
            self._local_steps = 0

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, both optimizers included. Save this rank's model beside it."""
        names = uncompiled(self._shared_buffers)
        with exclusive(self, "DiLoCo"):
            return super().state_dict() | copy.deepcopy(
                {
                    "local_steps": self._local_steps,
                    "anchors": self._anchors,
                    "buffers": {names[name]: one for name, one in self._shared_buffers.items()},
                    "inner_optimizer": self.inner_optimizer.state_dict(),
                    "outer_optimizer": self.outer_optimizer.state_dict(),
                }
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        with exclusive(self, "DiLoCo"):
            before = None if self._half_changed else self.state_dict()
            try:
                super().load_state_dict(state)
            except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
                if before:
                    super().load_state_dict(before)
                raise gw.InputError(f"the state does not fit this DiLoCo: {error!r}") from error

    def _load(self, state: Mapping[str, Any]) -> None:
        require_count("local_steps", state["local_steps"], 0)
        # An optimizer keeps the tensors that it is given, and would go on to change the caller's.
        self.inner_optimizer.load_state_dict(copy.deepcopy(state["inner_optimizer"]))
        self.outer_optimizer.load_state_dict(copy.deepcopy(state["outer_optimizer"]))
        self.outer_optimizer.zero_grad()
        for field, kept in (("anchors", self._anchors), ("buffers", self._shared_buffers)):
            saved = {plain: state[field][name] for name, plain in uncompiled(state[field]).items()}
            for name, plain in uncompiled(kept).items():
                if saved[plain].shape != kept[name].shape:
                    raise ValueError(f"one of its {field} has another shape")
                kept[name].copy_(saved[plain])
        self._local_steps = state["local_steps"]

    def _shared_with_copies(self) -> Iterable[object]:
        return *super()._shared_with_copies(), self.model, self.inner_optimizer

    def _shared_state(self) -> dict[str, Any]:
        """Facts about all that must be the same on every rank, for their weights to stay so."""
        optimizer = self.outer_optimizer
        shared = {self._labels[key]: one for key, one in self._anchors.items()}
        shared |= self._shared_buffers
        return {
            "shared weights": {
                plain: f"checksum {checksum(shared[name])}"
                for name, plain in uncompiled(shared).items()
            },
            "outer optimizers": settings_of(optimizer),
            "weight decays": float(self.weight_decay),
            "outer optimizers' states": f"checksum {state_checksum(optimizer)}",
        }

    def _buffers(self) -> dict[str, Tensor]:
        """Those in the model's `state_dict`. The rest are caches, which each rank makes itself."""
        saved = self.model.state_dict().keys()
        return {name: one.detach() for name, one in self.model.named_buffers() if name in saved}

    def _broadcast_model(self) -> None:
        link = self._link
        tensors = dict(self.model.named_parameters()) | self._buffers()
        # A broadcast of tensors that differ in size would hang or abort.
        link.begin(self._facts() | {"parameters and buffers": describe_tensors(tensors)})
        with link.guard():
            self._reduction().check_codec(self._anchors, self._shards(self._anchors))
        link.agree()
        first = dist.get_global_rank(link.group, 0)
        with torch.no_grad():
            for tensor in tensors.values():
                if tensor.numel():
                    sent = flat_bytes(tensor).to(link.device)
                    dist.broadcast(sent, first, link.group)
                    tensor.copy_(sent.view(tensor.dtype).view(tensor.shape))
            for key, anchor in self._anchors.items():
                anchor.copy_(self._parameters[key])

    def _pseudo_gradients(self) -> dict[str, Tensor]:
        deltas, known = {}, set(map(id, self._parameters.values()))
        for name, trained in self.model.named_parameters():
            if trained.requires_grad and id(trained) not in known:
                why = "the parameter was unfrozen or replaced, and would never be synchronized"
                raise gw.InputError(f"{why}: make a new DiLoCo").at(name)
        for key, anchor in self._anchors.items():
            parameter = self._parameters[key]
            # The model started from the anchor as rounded, and that rounding is no movement.
            deltas[key] = anchor.to(parameter.dtype).to(anchor.dtype) - parameter
            if not all_finite([deltas[key]]):
                raise gw.NonFiniteError("a parameter is NaN or infinite").at(self._labels[key])
        return deltas

    def _mean_buffers(self) -> dict[str, Tensor]:
        """Those that some rank has changed, sent exactly: a lossy variance can be negative."""
        link, buffers, changed = self._link, {}, b""
        if not self._shared_buffers:
            return {}
        with link.guard():
            buffers = {name: self.model.get_buffer(name) for name in self._shared_buffers}
            changed = bytes(
                not buffers[name].equal(was) for name, was in self._shared_buffers.items()
            )
        wanted = compress(buffers, map(any, zip(*link.gather(changed), strict=True)))
        labels = {short_name(number): name for number, name in enumerate(wanted)}
        exact = gw.Encoder("lossless", error_feedback=False, threads=self._encoder.threads)
        sent = {key: buffers[name] for key, name in labels.items()}
        means = Reduction(link, exact, sent, set(), labels=labels).reduce(sent, self._shards(sent))
        return {labels[key]: mean for key, mean in means.items()}

    def _outer_step(self, means: Mapping[str, Tensor]) -> None:
        for key, anchor in self._anchors.items():
            anchor.grad = means[key]
        for group in self.outer_optimizer.param_groups if self.weight_decay else ():
            for anchor in group["params"]:
                anchor.mul_(1 - group["lr"] * self.weight_decay)
        self.outer_optimizer.step()
        self.outer_optimizer.zero_grad()


def _require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise gw.InputError(f"{name} must be a torch {kind.__name__}, not {type(value).__name__}")


def _require_rate(name: str, value: object, below: float = math.inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise gw.InputError(f"{name} must be at least 0 and below {below}, not {value!r}")

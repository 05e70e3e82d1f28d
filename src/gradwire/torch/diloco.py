"""`DiLoCo`: many local steps, then one compressed exchange and a step of an outer optimizer.

Every rank keeps the same anchor, a copy of the parameters as of the last synchronization. The
pseudo-gradient is the anchor less the local parameters; the outer optimizer moves the anchor by the
mean of those, and the model restarts from it.
"""

import copy
import math
from collections.abc import Callable, Mapping
from hashlib import sha256
from itertools import compress
from numbers import Real
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import SGD, Optimizer

import gradwire as gw

from .link import Group, Link
from .peer import Peer, check_scaler, require_count
from .reduction import Reduction
from .rules import Schedule, short_name
from .totals import all_finite, working_dtype


class DiLoCo(Peer):
    """Call `step()` in place of `inner_optimizer.step()`, equally often on every rank.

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
        check_scaler(scaler)
        _require_rate("outer_lr", outer_lr)
        _require_rate("outer_momentum", outer_momentum, 1)
        _require_rate("weight_decay", weight_decay)
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise gw.InputError(
                "outer_optimizer must be a function from parameters to an optimizer"
            )
        # named_parameters gives a tied weight once.
        parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
        super().__init__(
            parameters,
            codec,
            Link(group),
            strategy=strategy,
            seed=seed,
            on_device=on_device,
            error_feedback=error_feedback,
            decay=decay,
            threads=threads,
        )
        self.model, self.inner_optimizer, self.sync_every = model, inner_optimizer, int(sync_every)
        self.weight_decay, self._scaler = weight_decay, scaler
        # float32 or wider, so that small outer steps are not lost to a narrow model's rounding.
        self._anchors = {
            key: one.detach().to(working_dtype(one.dtype), copy=True)
            for key, one in self._parameters.items()
        }
        anchors = list(self._anchors.values())
        self.outer_optimizer = (
            outer_optimizer(anchors)
            if outer_optimizer
            else SGD(anchors, outer_lr, outer_momentum, nesterov=outer_momentum > 0)
        )
        _require_type("what outer_optimizer returns", self.outer_optimizer, Optimizer)
        groups = self.outer_optimizer.param_groups
        if {id(one) for group in groups for one in group["params"]} != set(map(id, anchors)):
            raise gw.InputError(
                "outer_optimizer must optimize all the parameters that it is given, and no others"
            )
        self._start_alike()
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

        If any rank fails or has diverged, all raise, and nothing changes.
        """
        if not self._local_steps:
            return
        link, reduction, moves = self._link, self._reduction(), {}
        with torch.no_grad():
            with link.guard():
                moves = self._pseudo_gradients()
            means = reduction.reduce(moves)
            buffers = self._mean_buffers()
            link.agree()
            self._outer_step(means)
            reduction.commit()
            for key, parameter in self._parameters.items():
                parameter.copy_(self._anchors[key])
            for name, mean in buffers.items():
                self._shared_buffers[name] = self.model.get_buffer(name).copy_(mean).clone()
        self._local_steps = 0

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, both optimizers included. Save this rank's model beside it."""
        return super().state_dict() | copy.deepcopy(
            {
                "local_steps": self._local_steps,
                "anchors": self._anchors,
                "buffers": self._shared_buffers,
                "inner_optimizer": self.inner_optimizer.state_dict(),
                "outer_optimizer": self.outer_optimizer.state_dict(),
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        before = self.state_dict()
        try:
            self._load(state)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            self._load(before)
            raise gw.InputError(f"the state does not fit this DiLoCo: {error!r}") from error

    def _load(self, state: Mapping[str, Any]) -> None:
        require_count("local_steps", state["local_steps"], 0)
        super().load_state_dict(state)
        # An optimizer keeps the tensors that it is given, and would go on to change the caller's.
        self.inner_optimizer.load_state_dict(copy.deepcopy(state["inner_optimizer"]))
        self.outer_optimizer.load_state_dict(copy.deepcopy(state["outer_optimizer"]))
        for field, kept in (("anchors", self._anchors), ("buffers", self._shared_buffers)):
            for name, tensor in kept.items():
                if state[field][name].shape != tensor.shape:
                    raise ValueError(f"one of its {field} has another shape")
                tensor.copy_(state[field][name])
        self._local_steps = state["local_steps"]

    def _buffers(self) -> dict[str, Tensor]:
        """Those in the model's `state_dict`. The rest are caches, which each rank makes itself."""
        saved = self.model.state_dict().keys()
        return {name: one.detach() for name, one in self.model.named_buffers() if name in saved}

    def _start_alike(self) -> None:
        link = self._link
        tensors = dict(self.model.named_parameters()) | self._buffers()
        # A broadcast of tensors that differ in size would hang or abort.
        forms = repr([(name, one.dtype, one.shape) for name, one in tensors.items()])
        if len({bytes(one) for one in link.gather(sha256(forms.encode()).digest())}) > 1:
            raise gw.MismatchError("the ranks' models differ in their names, shapes or dtypes")
        first = 0 if link.group is None else dist.get_global_rank(link.group, 0)
        with torch.no_grad():
            for tensor in tensors.values():
                sent = tensor.detach().to(link.device).contiguous()
                dist.broadcast(sent.view(-1).view(torch.uint8), first, link.group)
                tensor.copy_(sent)
            for key, anchor in self._anchors.items():
                anchor.copy_(self._parameters[key])

    def _pseudo_gradients(self) -> dict[str, Tensor]:
        moves = {}
        for key, anchor in self._anchors.items():
            parameter = self._parameters[key]
            # The model started from the anchor as rounded, and that rounding is no movement.
            moves[key] = anchor.to(parameter.dtype).to(anchor.dtype) - parameter
            if not all_finite([moves[key]]):
                raise gw.NonFiniteError("a parameter is NaN or infinite").at(self._labels[key])
        return moves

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
        reduction = Reduction(link, exact, self.strategy, labels=labels)
        means = reduction.reduce({key: buffers[name] for key, name in labels.items()})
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

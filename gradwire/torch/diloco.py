"""`DiLoCo`: many local steps, then a compressed exchange and a step of an outer optimizer.

The `timetable` says when each part of the model is due. Its exchange is a round (`rounds`), which
runs at once or in the background, and whose outcome moves the `shared_weights` and the model.
The pieces of a round are in `round_state`, and `managed` puts them together for torchft.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

import gradwire as gw

from .atomic import exclusive
from .diloco_options import check_outer, check_residual, check_with_manager, require_type
from .groups import Group, side_group
from .islands import Island, local_part, replicated_names, reshard, shard_size
from .link import Link
from .managed import ManagedRounds
from .model_state import broadcast
from .optimizer_state import load_optimizer, optimizer_state
from .outer import PortableSGD
from .quorum import Quorum
from .rank_state import describe_tensors, loaded, require_count
from .round_state import RoundState
from .rounds import InFlight, Outcome, copies_like
from .rules import Schedule
from .shared_weights import SharedWeights
from .timetable import Timetable, cut_into_parts

# What a state from before there were these options stands for.
_FIRST_MODE = {"residual": "buffer", "overlap": 0, "parts": 1}


class DiLoCo(RoundState):
    """An optimizer wrapper for local steps with a compressed exchange every `sync_every`.

    Call `step()` in place of `inner_optimizer.step()`, equally often on every rank.
    The outer optimizer is Nesterov SGD with `outer_lr` and `outer_momentum`, or whatever
    `outer_optimizer` returns when given a list of parameters. Before each of its steps the
    parameters shrink by its learning rate times `weight_decay`.

    What the codec leaves unsent waits in a "buffer", which fades by `decay`, or with
    `residual="model"` stays in this rank's weights. With `overlap`, an exchange runs in the
    background and is applied that many steps later. The model is cut into `parts`, which take
    turns. Constructing it gives every rank the first rank's parameters and buffers.

    With a torchft `manager`, the ranks are whichever islands it finds for each round.
    """

    _managed: ManagedRounds | None = None

    def __init__(
        self,
        model: torch.nn.Module,
        inner_optimizer: Optimizer,
        codec: Schedule = "budget(bits=0.5)",
        *,
        sync_every: int,
        residual: str = "buffer",
        overlap: int = 0,
        parts: int | None = None,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.3,
        outer_optimizer: Callable[[list[Tensor]], Optimizer] | None = None,
        weight_decay: float = 0.0,
        scaler: torch.amp.GradScaler | None = None,
        group: Group = None,
        manager: Any = None,
        strategy: str = "auto",
        error_feedback: bool = True,
        decay: float = 1.0,
        seed: int = 0,
        threads: int | None = None,
        on_device: bool | None = None,
    ) -> None:
        require_type("model", model, torch.nn.Module)
        require_type("inner_optimizer", inner_optimizer, Optimizer)
        require_count("sync_every", sync_every, 1)
        check_outer(outer_lr, outer_momentum, weight_decay, outer_optimizer)
        check_residual(residual, error_feedback, decay)
        if manager is not None:
            check_with_manager(group, strategy)
        reshard(model)
        # named_parameters gives a tied weight once.
        parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
        quorum = None if manager is None else Quorum(manager, parameters.values())
        super().__init__(
            parameters,
            codec,
            quorum or Link(group, parameters.values()),
            scaler=scaler,
            strategy=strategy,
            seed=seed,
            on_device=on_device,
            error_feedback=error_feedback and residual == "buffer",
            decay=decay,
            threads=threads,
        )
        self.model, self.inner_optimizer, self.sync_every = model, inner_optimizer, int(sync_every)
        self.weight_decay, self._residual = weight_decay, residual
        sizes = {key: shard_size(one) for key, one in self._parameters.items()}
        self._parts, self._overlap = cut_into_parts(sizes, sync_every, overlap, parts), int(overlap)
        self._timetable = Timetable([False] * len(self._parts))
        default = partial(
            PortableSGD, lr=outer_lr, momentum=outer_momentum, nesterov=outer_momentum > 0
        )
        self._shared = SharedWeights(
            model, self._parameters, self._labels, outer_optimizer or default
        )
        self._island, self._exact = Island(parameters.values()), replicated_names(self._parameters)
        # The owner of a shard codes a mean, whose remainder belongs to no rank's model.
        self._owner_encoder = None
        if residual == "model" and self.strategy == "sharded":
            self._owner_encoder = copy.copy(self._encoder)
            self._owner_encoder.error_feedback = True
        self._in_flight = None
        self._set_aside, self._all_equal = {}, True
        if quorum:
            self._managed = ManagedRounds(self, quorum, seed)
            self._managed.join()
        else:
            self._start()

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

    @property
    def outer_optimizer(self) -> Optimizer:
        return self._shared.optimizer

    @outer_optimizer.setter
    def outer_optimizer(self, optimizer: Optimizer) -> None:
        self._shared.optimizer = optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner_optimizer.zero_grad(set_to_none)

    def step(self) -> bool:
        """One inner step, and any exchange that is due. Returns whether a mean was applied.

        A step that the scaler skips still counts, so the ranks stay in time with each other.
        """
        with exclusive(self, "DiLoCo"):
            self._require_consistent()
            if self._scaler:
                self._scaler.step(self.inner_optimizer)
            else:
                self.inner_optimizer.step()
            return self.after_step()

    def after_step(self) -> bool:
        """The rest of `step`, for a loop that has stepped the inner optimizer itself."""
        with exclusive(self, "DiLoCo"), torch.no_grad():
            self._require_consistent()
            self._give_back()
            self._timetable.count_step()
            self.steps, self._all_equal = self.steps + 1, False
            is_due = self._in_flight is not None and self.steps >= self._in_flight.due
            applied = is_due and self._land()
            if (part := self._timetable.due(self.sync_every)) is None or self._in_flight:
                return applied
            if self._managed:
                return self._managed.run("step") or applied
            if self._overlap:
                self._launch(part)
                return applied
            outcome = self._run_now(part, with_buffers=part + 1 == len(self._parts))
            with self._changing():
                self._apply(outcome)
                self._timetable.take_turn()
                self._all_equal = self._mode() == _FIRST_MODE
            return True

    def sync(self) -> None:
        """Exchanges now whatever has moved, and leaves every rank with the same weights.

        If any rank fails, has diverged or is at another step, all raise, and the part that was
        being exchanged is as it was.
        """
        with exclusive(self, "DiLoCo"), torch.no_grad():
            self._require_consistent()
            if self._all_equal and not (self._managed and self._managed.is_in_doubt):
                return
            self._land()
            if self._managed:
                self._managed.run("sync")
                return
            moved = [part for part, has_moved in enumerate(self._timetable.moved) if has_moved]
            # With no part, a round still takes the buffers, and finds ranks that disagree.
            parts: Sequence[int | None] = moved if moved else (None,)
            for part in parts:
                outcome = self._run_now(part, with_buffers=part == parts[-1])
                with self._changing():
                    self._apply(outcome)
                    if part is not None:
                        self._timetable.moved[part] = False
            self._make_equal()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, both optimizers included. Save this rank's model beside it.

        It waits for an exchange that is under way, and holds the outcome, still to be applied.
        """
        with exclusive(self, "DiLoCo"):
            flight, in_flight = self._in_flight, None
            if flight and isinstance(outcome := flight.wait(), Outcome):
                in_flight = {"part": flight.part, "due": flight.due, **outcome.state_dict()}
            elif flight and self._island:
                # Other shards' exchanges may have succeeded. Their ranks hear of it when it is due.
                in_flight = {"part": flight.part, "due": flight.due, "error": str(flight.outcome)}
            state = super().state_dict() | self._shared.state_dict() | self._timetable.state_dict()
            if flight and not in_flight:
                state["moved"][flight.part] = True
            state |= self._managed.state_dict() if self._managed else {}
            return state | {
                "inner_optimizer": optimizer_state(self.inner_optimizer),
                "owner_encoder": self._owner_encoder and self._owner_encoder.state_dict(),
                "set_aside": copy.deepcopy(self._set_aside),
                "all_equal": self._all_equal,
                "in_flight": in_flight,
            }

    def load_state_dict(self, state: Mapping[str, Any], *, reset_residuals: bool = False) -> None:
        """With `reset_residuals` it takes the state of any rank, world size or mode, and the model
        starts again from the shared weights."""
        self._check(state, reset_residuals)
        with exclusive(self, "DiLoCo"):
            if self._in_flight:
                self._in_flight.wait()
            before = None if self._half_changed else self.state_dict()
            try:
                super().load_state_dict(state, reset_residuals=reset_residuals)
            except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
                if before:
                    super().load_state_dict(before)
                raise gw.InputError(f"the state does not fit this DiLoCo: {error!r}") from error

    def __getstate__(self) -> dict[str, Any]:
        if self._in_flight:
            self._in_flight.wait()
        return {name: value for name, value in vars(self).items() if name != "_sender"}

    def _load(self, state: Mapping[str, Any], reset_residuals: bool) -> None:
        load_optimizer(self.inner_optimizer, state["inner_optimizer"])
        self._shared.load_state_dict(state)
        self._in_flight, self._set_aside = None, {}
        if self._managed:
            self._managed.load_state_dict(state)
        if self._owner_encoder:
            saved = state["encoder" if reset_residuals else "owner_encoder"]
            self._owner_encoder = loaded(self._owner_encoder, saved, reset_residuals)
        if reset_residuals:
            reshard(self.model)
            with torch.no_grad():
                self._shared.copy_to_model()
            self._timetable, self._all_equal = Timetable([False] * len(self._parts)), True
            return
        self._timetable.load_state_dict(state)
        self._all_equal = bool(state.get("all_equal", not self._timetable.local_steps))
        if set_aside := state.get("set_aside"):
            self._set_aside = copies_like(set_aside, self._shared.anchors)
        if flight := state.get("in_flight"):
            part, due = range(len(self._parts)).index(flight["part"]), int(flight["due"])
            outcome = (
                gw.GradwireError(f"an exchange failed before the checkpoint: {flight['error']}")
                if "error" in flight
                else Outcome.load(flight, self._anchors_of(part), self._encoders())
            )
            self._in_flight = InFlight(part, due, outcome)

    def _shared_with_copies(self) -> Iterable[object]:
        return *super()._shared_with_copies(), self.model, self.inner_optimizer, self._island

    def _layout(self) -> dict[str, Any]:
        anywhere = {"world_size": None, "rank": None} if self._managed else {}
        return super()._layout() | self._mode() | anywhere

    def _check(self, state: Mapping[str, Any], reset_residuals: bool) -> None:
        super()._check(
            _FIRST_MODE | dict(state) if isinstance(state, Mapping) else state, reset_residuals
        )

    def _start(self) -> None:
        """Checks that the ranks fit together, and gives them all the first one's model."""
        link, tensors = self._link, dict(self.model.named_parameters())
        buffers = self._shared.model_buffers()
        with exclusive(link.group, "process group"):
            with self._island.together():
                described = describe_tensors(tensors | buffers)
                link.begin(self._facts() | {"parameters and buffers": described})
                with link.guard():
                    self._island.check(link, tensors)
                    self._check_codec()
                link.agree()
            broadcast(link, [*map(local_part, tensors.values()), *buffers.values()])
        with torch.no_grad():
            self._shared.copy_from_model()
        if self._overlap:
            # Training's own collectives go on meanwhile, and could interleave with these.
            self._link = Link(side_group(link.group))
            self._link.sent = link.sent

    def _run_now(self, part: int | None, with_buffers: bool) -> Outcome:
        with self._island.together():
            return self._exchange(part, with_buffers)

    def _land(self) -> bool:
        """Applies the exchange that is under way, and returns whether it did. If that failed, its
        movement goes with the next."""
        if not (flight := self._in_flight):
            return False
        outcome, commits = flight.wait(), self._managed.commits if self._managed else self._commits
        try:
            if not commits(outcome) or not isinstance(outcome, Outcome):
                self._in_flight, self._timetable.moved[flight.part] = None, True
                return False
        except Exception:
            self._in_flight, self._timetable.moved[flight.part] = None, True
            raise
        with self._changing():
            self._apply(outcome)
            self._in_flight = None
        return True

    def _commits(self, outcome: Outcome | BaseException) -> bool:
        with self._island.together():
            if isinstance(outcome, BaseException):
                raise outcome
        return True

"""`ManagedRounds`: a DiLoCo's rounds among islands that come and go.

Each round is one torchft quorum. The islands first compare their `Standing`. If one's shared
weights differ, the rest commit an empty round without it: it is then behind, and torchft recovers
it at the next quorum. Otherwise they take one place in the timetable, exchange, and vote.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

import gradwire as gw

from .agreement import checksum, fingerprint, flat_bytes
from .floats import all_finite
from .islands import local_part, reshard
from .quorum import Quorum, RoundFailed
from .rank_state import describe_tensors, loaded, reseeded
from .round_state import RoundState
from .rounds import Outcome
from .rules import uncompiled
from .standing import Call, Standing, furthest, of_island

# The others wait while an island recovers, so one that cannot must leave.
_MOST_RECOVERIES = 3
_RETRY_SECONDS = 0.1
_MOST_ISLANDS = 1 << 16
_log = logging.getLogger(__name__)


class ManagedRounds:
    """The part of a `DiLoCo` that is different with a manager. It works on that one's state."""

    def __init__(self, diloco: RoundState, quorum: Quorum, seed: int) -> None:
        self._diloco, self._quorum, self._seed = diloco, quorum, int(seed)
        self._seeded_for: int | None = None
        # As they were at the start, since nothing keeps them equal afterwards.
        self._frozen_checksum = fingerprint({n: checksum(t) for n, t in self._frozen().items()})
        # Whether a state was loaded since the islands last compared theirs.
        self.is_in_doubt = False
        # Both last for one call.
        self._recovered = self._diverged = False

    def join(self) -> None:
        """Returns once this island has the others' weights and place."""
        diloco, quorum = self._diloco, self._quorum
        if (ranks := len(set(diloco._island.gather(quorum.island_rank)))) != quorum.island_size:
            raise gw.InputError(
                f"the manager's world_size is {quorum.island_size}, but the model is sharded over "
                f"{ranks}: an island is one rank, or the ranks that shard one model"
            )
        with diloco._island.together():
            diloco._check_codec()
        with torch.no_grad():
            diloco._shared.copy_from_model()
            quorum.offer(self._shared_state)
            self.run("join")

    def run(self, call: Call) -> bool:
        """Holds rounds until the call is done, and returns whether a mean was applied. A step does
        not wait for a round that fails. If any island calls `sync`, all that are present do."""
        diloco, quorum, applied = self._diloco, self._quorum, False
        diloco._give_back()
        reshard(diloco.model)
        self._recovered, self._diverged, diloco._all_equal = False, self._has_diverged(), False
        deadline = time.monotonic() + quorum.timeout
        while True:
            if islands := self._meet(call):
                calls, senders = {one.call for one in islands}, [o for o in islands if o.sends]
                call = "sync" if "sync" in calls else call
                moved = diloco._timetable.moved
                if call != "sync" and senders:
                    part = diloco._timetable.next_part
                    if diloco._overlap:
                        diloco._launch(part)
                        return False
                    if self._exchange(part, with_buffers=part + 1 == len(moved), is_turn=True):
                        return True
                elif any(moved) or any(one.buffers_changed for one in senders):
                    if self._exchange(moved.index(True) if any(moved) else None, with_buffers=True):
                        applied, deadline = True, time.monotonic() + quorum.timeout
                        continue
                # All were seen to hold the same weights, and no vote can now set them apart.
                elif quorum.close(diloco._island):
                    diloco._all_equal = True
                    if call != "join":
                        diloco._make_equal()
                    return applied
            if call == "step":
                with diloco._changing():
                    diloco._timetable.miss_turn()
                return False
            if time.monotonic() > deadline:
                raise gw.GradwireError(
                    f"no round succeeded within the manager's quorum_timeout: {quorum.last_error()}"
                )
            time.sleep(_RETRY_SECONDS)

    def commits(self, outcome: Outcome | BaseException) -> bool:
        """Whether to apply an exchange that ran in the background."""
        if not self._quorum.is_open:  # It came from a checkpoint.
            return all(self._diloco._island.gather(isinstance(outcome, Outcome)))
        error = None if isinstance(outcome, Outcome) else outcome
        return self._quorum.close(self._diloco._island, error)

    def state_dict(self) -> dict[str, Any]:
        return {"manager": self._quorum.manager.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With the manager's count of rounds, an island that loads an old state is known to be
        behind."""
        self._quorum.abandon()
        if "manager" in state:
            self._quorum.manager.load_state_dict(state["manager"])
        self._seeded_for, self.is_in_doubt = None, True

    def _meet(self, call: Call) -> list[Standing]:
        """Opens a round among islands with the same shared weights. It gives none if that fails."""
        quorum, island, recoveries = self._quorum, self._diloco._island, 0
        while True:
            received = quorum.open()
            try:
                islands = self._compare(call, received)
                own, first = islands[quorum.rank], furthest(islands)
                _require_same_settings(own, first)
                if own.diverged and not any(one.sends for one in islands):
                    raise gw.NonFiniteError("the model is NaN or infinite, and no island is sound")
                if all((o.weights, o.settings) == (first.weights, first.settings) for o in islands):
                    self._follow(first, islands)
                    return islands
                if is_apart := own.weights != first.weights:
                    recoveries += 1
                if recoveries > _MOST_RECOVERIES:
                    raise gw.GradwireError(
                        "this island could not recover the others' shared weights: torchft's log "
                        "has the cause"
                    )
            except Exception as error:
                quorum.close(island, error)
                return []
            quorum.close(island, RoundFailed("its shared weights differ") if is_apart else None)

    def _compare(self, call: Call, received: Mapping[str, Any] | None) -> list[Standing]:
        diloco, quorum = self._diloco, self._quorum
        with diloco._island.together():
            if received:
                self._recover(received)
            own = self._standing(call)
        ranks = dict(diloco._island.gather([quorum.island_rank, asdict(own)]))
        own = of_island([Standing(**ranks[rank]) for rank in sorted(ranks)])
        return list(
            map(Standing.from_bytes, quorum.gather_together(diloco._island, own.to_bytes()))
        )

    def _follow(self, first: Standing, islands: list[Standing]) -> None:
        diloco, quorum = self._diloco, self._quorum
        quorum.sending = [rank for rank, one in enumerate(islands) if one.sends]
        moved = [islands[rank].timetable["moved"] for rank in quorum.sending]
        with diloco._changing():
            diloco.steps, self.is_in_doubt = first.steps, False
            diloco._timetable.load_state_dict(first.timetable)
            diloco._timetable.moved = [
                any(one[part] for one in moved) for part in range(len(diloco._parts))
            ]
            if not (own := islands[quorum.rank]).sends:
                self._restart(diloco._encoder.step)
            if own.diverged:
                _log.warning("this island has diverged, and starts again from the shared weights")
                diloco.inner_optimizer.state.clear()
                self._recovered, self._diverged = True, False
            if self._seeded_for != quorum.rank:
                # Islands that drew the same random numbers would make the same errors.
                seed = self._seed * _MOST_ISLANDS + quorum.rank
                diloco._encoder, self._seeded_for = reseeded(diloco._encoder, seed), quorum.rank

    def _exchange(self, part: int | None, with_buffers: bool, is_turn: bool = False) -> bool:
        diloco = self._diloco
        try:
            outcome = diloco._exchange(part, with_buffers)
        except Exception as error:
            return self._quorum.close(diloco._island, error)
        if not self._quorum.close(diloco._island):
            return False
        with diloco._changing():
            diloco._apply(outcome)
            if is_turn:
                diloco._timetable.take_turn()
            elif part is not None:
                diloco._timetable.moved[part] = False
        return True

    def _standing(self, call: Call) -> Standing:
        diloco, manager, shared = self._diloco, self._quorum.manager, self._diloco._shared
        buffers = shared.model_buffers()
        return Standing(
            call,
            self._settings(),
            self._weights(),
            rounds=manager.current_step(),
            batches=manager.batches_committed(),
            steps=diloco.steps,
            timetable=diloco._timetable.state_dict(),
            buffers_changed=any(
                not flat_bytes(buffers[name]).equal(flat_bytes(was))
                for name, was in shared.buffers.items()
            ),
            recovered=self._recovered,
            diverged=self._diverged,
        )

    def _settings(self) -> dict[str, int]:
        """What no recovery can make equal."""
        diloco = self._diloco
        facts = diloco._facts() | {
            "frozen parameters or buffers": describe_tensors(
                self._frozen() | diloco._shared.buffers
            ),
            "values of sync_every or weight_decay": [diloco.sync_every, float(diloco.weight_decay)],
            "outer optimizers": type(diloco._shared.optimizer).__name__,
        }
        return {topic: fingerprint({topic: facts[topic]}) for topic in facts if topic != "steps"}

    def _weights(self) -> int:
        shared = self._diloco._shared
        return fingerprint(shared.facts(shared.anchors) | {"frozen": self._frozen_checksum})

    def _frozen(self) -> dict[str, Tensor]:
        shared = set(map(id, self._diloco._parameters.values()))
        named = dict(self._diloco.model.named_parameters())
        return {
            plain: local_part(named[name]).detach()
            for name, plain in uncompiled(named).items()
            if id(named[name]) not in shared
        }

    def _has_diverged(self) -> bool:
        """A buffer, such as a mask, may have been infinite all along."""
        shared = self._diloco._shared
        own = shared.model_buffers()
        buffers = [own[name] for name, was in shared.buffers.items() if all_finite([was])]
        return not all_finite([*map(local_part, self._diloco._parameters.values()), *buffers])

    def _shared_state(self) -> dict[str, Any]:
        """The manager calls this during `Quorum.open`, when no exchange is under way."""
        diloco = self._diloco
        return diloco._shared.state_dict() | {
            "settings": self._settings(),
            "weights": self._weights(),
            "frozen": {name: one.contiguous() for name, one in self._frozen().items()},
            "frozen_checksum": self._frozen_checksum,
            "steps": diloco.steps,
            "timetable": diloco._timetable.state_dict(),
            "encoder_step": diloco._encoder.step,
        }

    def _recover(self, state: Mapping[str, Any]) -> None:
        """An island that has only missed an empty round keeps its movement."""
        diloco = self._diloco
        if state["settings"] != self._settings():
            self._recovered = True  # So that it is this island that does not fit.
        elif state["weights"] != self._weights():
            with diloco._changing():
                diloco._shared.load_state_dict(state)
                for name, one in self._frozen().items():
                    one.copy_(state["frozen"][name])
                diloco.steps, self._frozen_checksum = state["steps"], state["frozen_checksum"]
                diloco._timetable.load_state_dict(state["timetable"])
                self._restart(state["encoder_step"])
                self._recovered = True

    def _restart(self, encoder_step: int) -> None:
        self._diloco._shared.copy_to_model()
        self._diloco._encoder = loaded(self._diloco._encoder, {"step": encoder_step}, True)


def _require_same_settings(own: Standing, first: Standing) -> None:
    for topic, theirs in first.settings.items():
        if own.settings.get(topic) != theirs:
            raise gw.MismatchError(f"this island and the others have different {topic}")

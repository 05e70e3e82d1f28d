"""`RoundState`: what a DiLoCo holds, and how a round starts from that and changes it."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import gradwire as gw

from .atomic import exclusive
from .background import background_thread, in_this_stream
from .islands import Island, reshard
from .model_state import mean_buffers
from .rank_state import RankState
from .rounds import InFlight, Outcome, exchange
from .shared_weights import SharedWeights
from .timetable import Timetable


class RoundState(RankState):
    """`DiLoCo` fills it in. When a round is held, and among whom, is not decided here."""

    model: torch.nn.Module
    inner_optimizer: Optimizer
    sync_every: int
    weight_decay: float
    _residual: str
    _overlap: int
    _parts: list[list[str]]
    _timetable: Timetable
    _shared: SharedWeights
    _island: Island
    _exact: set[str]
    _owner_encoder: gw.Encoder | None
    _in_flight: InFlight | None
    # What `sync` has taken out of the model, until the next step; and whether that is all.
    _set_aside: dict[str, Tensor]
    _all_equal: bool

    def _mode(self) -> dict[str, Any]:
        return {"residual": self._residual, "overlap": self._overlap, "parts": len(self._parts)}

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"residuals, overlaps or parts": list(self._mode().values())}

    @cached_property
    def _sender(self) -> ThreadPoolExecutor:
        return background_thread(next(iter(self._parameters.values())).device, "gradwire-diloco")

    def _encoders(self) -> list[gw.Encoder]:
        return [self._encoder, *filter(None, [self._owner_encoder])]

    def _anchors_of(self, part: int | None) -> dict[str, Tensor]:
        """Less any that are empty, as a shard may be."""
        anchors, keys = self._shared.anchors, [] if part is None else self._parts[part]
        return {key: anchors[key] for key in keys if anchors[key].numel()}

    def _check_codec(self) -> None:
        for like in map(self._anchors_of, range(len(self._parts))):
            self._reduction(exact=self._exact).check_codec(like, self._shards(like, self._exact))

    def _begin_round(self, part: int | None, late: bool) -> Callable[[], Outcome]:
        """Measures the part's movement now, and gives the rest of its exchange."""
        link, like, deltas = self._link, self._anchors_of(part), {}
        facts = {"parts due": part, "weight decays": float(self.weight_decay)}
        link.begin(self._facts() | facts | self._shared.facts(like))
        with link.guard():
            reshard(self.model)
            deltas = self._shared.pseudo_gradients(like)
        first, *owner = map(copy.copy, self._encoders())
        reduction = self._reduction(first, owner_encoder=next(iter(owner), None), exact=self._exact)
        # A replicated tensor stays whole, so that all its copies are added in the same order.
        shards = self._shards(like, self._exact) if like else None
        in_model = self._residual == "model"
        return partial(exchange, reduction, deltas, like, shards, in_model, late)

    def _exchange(self, part: int | None, with_buffers: bool) -> Outcome:
        link, shared = self._link, self._shared
        with exclusive(link.group, "process group"):
            outcome = self._begin_round(part, late=False)()
            if with_buffers:
                threads = self._encoder.threads
                outcome.buffers = mean_buffers(
                    link, shared.model_buffers, shared.buffers, self._shards, threads
                )
            link.agree()
        return outcome

    def _launch(self, part: int) -> None:
        link, run = self._link, self._begin_round(part, late=True)

        def run_and_agree() -> Outcome:
            with exclusive(link.group, "process group"), torch.no_grad():
                outcome = run()
                link.agree()
            return outcome

        with self._changing():
            task = in_this_stream(run_and_agree, next(iter(self._parameters.values())).device)
            self._in_flight = InFlight(part, self.steps + self._overlap, self._sender.submit(task))
            self._timetable.take_turn()

    def _apply(self, outcome: Outcome) -> None:
        reshard(self.model)
        self._shared.apply(outcome, self.weight_decay)
        self._encoder = outcome.encoders[0]
        self._owner_encoder = outcome.encoders[1] if self._owner_encoder else None

    def _make_equal(self) -> None:
        with self._changing():
            if self._residual == "model":
                self._set_aside = self._shared.take_from_model(self._parameters)
            else:
                self._shared.copy_to_model()
            self._timetable.start_afresh()
            self._all_equal = True

    def _give_back(self) -> None:
        if self._set_aside:
            with self._changing():
                self._shared.give_to_model(self._set_aside)
                self._set_aside = {}

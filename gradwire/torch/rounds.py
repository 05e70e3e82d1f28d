"""One exchange of DiLoCo's, from some parameters' movement to its mean over the ranks.

A round works on copies of the encoders, and changes nothing else. So any thread may run it, and one
that fails leaves no trace.
"""

import copy
import io
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import gradwire as gw

from .reduction import Reduction
from .shards import Shards


@dataclass
class Outcome:
    """`taken` is what this rank has handed over of its movement, or the message that holds that. It
    is None if that was all of it, and no step has been taken since."""

    means: dict[str, Tensor]
    taken: dict[str, Tensor] | bytes | None
    encoders: list[gw.Encoder]
    buffers: dict[str, Tensor] = field(default_factory=dict)

    def each_taken(self) -> Iterable[tuple[str, Tensor]]:
        if isinstance(self.taken, bytes):
            return _dense(self.taken, self.means, self.encoders[0].threads)
        return (self.taken or {}).items()

    def state_dict(self) -> dict[str, Any]:
        return {
            "means": copy.deepcopy(self.means),
            "taken": {key: one.clone() for key, one in self.each_taken()},
            "encoders": [encoder.state_dict() for encoder in self.encoders],
        }

    @classmethod
    def load(
        cls, state: Mapping[str, Any], like: Mapping[str, Tensor], encoders: list[gw.Encoder]
    ) -> "Outcome":
        means, taken = (copies_like(state[name], like) for name in ("means", "taken"))
        loaded = list(map(copy.copy, encoders))
        for encoder, saved in zip(loaded, state["encoders"], strict=True):
            encoder.load_state_dict(saved)
        return cls(means, taken, loaded)


@dataclass
class InFlight:
    """The exchange of a part, whose outcome is applied once `steps` has reached `due`."""

    part: int
    due: int
    outcome: Future[Outcome] | Outcome | BaseException

    def wait(self) -> Outcome | BaseException:
        if isinstance(self.outcome, Future):
            self.outcome = self.outcome.exception() or self.outcome.result()
        return self.outcome


def copies_like(saved: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if any(saved[key].shape != one.shape for key, one in like.items()):
        raise ValueError("one of its tensors has another shape")
    return {key: saved[key].to(one.device, one.dtype, copy=True) for key, one in like.items()}


def exchange(
    reduction: Reduction,
    deltas: dict[str, Tensor],
    like: Mapping[str, Tensor],
    shards: Shards | None,
    in_model: bool,
    late: bool,
) -> Outcome:
    """It takes over the `deltas`. What the codec leaves of them stays `in_model`, or else in the
    encoder. A `late` outcome is applied after further steps, so it is made ready for that now.

    The outcome cannot be trusted until the ranks have agreed.
    """
    link, threads = reduction.link, reduction.encoders[0].threads
    outcome = Outcome({}, deltas if late or in_model else None, reduction.encoders)
    if shards:
        outcome.means = reduction.reduce(deltas, shards)
        with link.guard():
            for message, shard in zip(reduction.sent, shards, strict=True) if in_model else ():
                views = {key: piece.of(deltas[piece.name]) for key, piece in shard.items()}
                for key, sent in _dense(message, views, threads):
                    views[key].copy_(sent)
            reduction.commit()
        return outcome
    message = b""
    with link.guard():
        message = reduction.encode(deltas)
    if in_model or not late:
        # So that the means can have their memory.
        deltas.clear()
        outcome.taken = message if in_model else None
    arrived = link.gather(message)
    with link.guard():
        outcome.means = _mean(arrived, like, threads)
        if late:
            outcome.taken = dict(outcome.each_taken())
        if like:
            reduction.commit()
    return outcome


def _read(
    message: Any, like: Mapping[str, Tensor], threads: int | None, dense: bool
) -> Iterator[Any]:
    """A tensor at a time."""
    return gw.Reader(io.BytesIO(message), like=like, dense=dense, threads=threads)


def _dense(message: bytes, like: Mapping[str, Tensor], threads: int | None) -> Iterable[Any]:
    return _read(message, like, threads, True) if message else ()


def _mean(
    messages: list[memoryview], like: Mapping[str, Tensor], threads: int | None
) -> dict[str, Tensor]:
    """With an `Accumulator`'s arithmetic, but without holding a whole decoded message."""
    means: dict[str, Tensor] = {}
    for message in messages if like else ():
        for key, found in _read(message, like, threads, False):
            values = found.values if isinstance(found, gw.Sparse) else found
            # Weighting before adding keeps a mean of finite values finite.
            (torch.view_as_real(values) if values.is_complex() else values).mul_(1 / len(messages))
            if values is not found:
                if key not in means:
                    means[key] = values.new_zeros(found.shape)
                means[key].view(-1).index_add_(0, found.indices, values)
            else:
                means[key] = means[key].add_(values) if key in means else values
    return means

"""The interface that every peer has, and the one way a peer is measured."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from benchmarks.corpus import Tensors
from benchmarks.timing import best_time, bits_per_value, relative_error


class Peer(ABC):
    """A codec for a whole set: `decode(encode(prepare(tensors)))`."""

    name: str
    modules: ClassVar[tuple[str, ...]] = ()
    # A limit is only a speed to compare with: its size and error mean nothing.
    is_limit: ClassVar[bool] = False

    def missing(self) -> str | None:
        """Return why this peer cannot run here, or None if it can."""
        for module in self.modules:
            try:
                importlib.import_module(module)
            except ImportError as error:
                return str(error)
        return None

    def original(self, tensors: Tensors) -> Tensors:
        """Return the set as this peer takes it, which error and throughput refer to."""
        return tensors

    def prepare(self, tensors: Tensors) -> Any:
        """Return the input for one call to `encode`. Not to be timed."""
        return tensors

    @abstractmethod
    def encode(self, tensors: Any) -> Any:
        """Return a payload in whatever form is natural to the peer."""

    @abstractmethod
    def size(self, payload: Any) -> int:
        """Return the bytes that the payload would take on the wire."""

    @abstractmethod
    def decode(self, payload: Any) -> Tensors:
        """Return dense arrays under the original names."""


Parts = dict[str, tuple[tuple[int, ...], Any]]


class TensorwisePeer(Peer):
    """A peer whose library codes one tensor at a time.

    Names and shapes travel beside the parts uncounted, which errs in the peer's favour.
    """

    def encode(self, tensors: Tensors) -> Parts:
        return {name: (x.shape, self.encode_tensor(x)) for name, x in tensors.items()}

    def size(self, payload: Parts) -> int:
        return sum(self.part_size(part) for _, part in payload.values())

    def decode(self, payload: Parts) -> Tensors:
        return {name: self.decode_tensor(part, shape) for name, (shape, part) in payload.items()}

    def part_size(self, part: Any) -> int:
        return memoryview(part).nbytes

    @abstractmethod
    def encode_tensor(self, tensor: np.ndarray) -> Any: ...

    @abstractmethod
    def decode_tensor(self, part: Any, shape: tuple[int, ...]) -> np.ndarray: ...


@dataclass(frozen=True)
class Measurement:
    """One peer on one set. A limit has only an encoding speed."""

    encode_mb_s: float
    decode_mb_s: float | None = None
    bits: float | None = None
    error: float | None = None


def measure(peer: Peer, tensors: Tensors, repeats: int = 5) -> Measurement:
    """Measure size, error and the best of `repeats` speeds, after one untimed round trip."""
    original = peer.original(tensors)
    megabytes = sum(tensor.nbytes for tensor in original.values()) / 1e6
    payload = peer.encode(peer.prepare(tensors))
    encode_mb_s = megabytes / best_time(peer.encode, repeats, lambda: peer.prepare(tensors))
    if peer.is_limit:
        return Measurement(encode_mb_s)
    error = relative_error(original, peer.decode(payload))
    decode_mb_s = megabytes / best_time(lambda: peer.decode(payload), repeats)
    return Measurement(encode_mb_s, decode_mb_s, bits_per_value(peer.size(payload), tensors), error)

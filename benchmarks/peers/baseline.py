"""What can be had from torch, NumPy and zlib alone: the usual sparse message, and two limits."""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any

import numpy as np

from benchmarks.corpus import Tensors
from benchmarks.peers.base import Peer, TensorwisePeer

_COUNT_AND_SCALE = struct.Struct("<If")


def _largest(tensor: np.ndarray, ratio: float, *, ranked: bool) -> np.ndarray:
    import torch

    count = max(1, int(ratio * tensor.size))
    magnitudes = torch.from_numpy(tensor).reshape(-1).abs()
    return torch.topk(magnitudes, count, sorted=ranked).indices.numpy()


class Baseline(TensorwisePeer):
    """`torch.topk`, int64 indices, int8 values, zlib level 6.

    Indices go in `torch.topk`'s default order, by magnitude. With `sort_indices` they go in
    rising order, which zlib codes in fewer bytes: a harder baseline for size.
    """

    modules = ("torch",)

    def __init__(self, ratio: float, *, sort_indices: bool = False) -> None:
        self.ratio = ratio
        self.sort_indices = sort_indices
        self.name = f"baseline, {100 * ratio:g}%" + (", sorted indices" if sort_indices else "")

    def encode_tensor(self, tensor: np.ndarray) -> bytes:
        indices = _largest(tensor, self.ratio, ranked=not self.sort_indices)
        if self.sort_indices:
            indices.sort()
        values = tensor.reshape(-1)[indices]
        scale = float(np.abs(values).max()) / 127 or 1.0
        codes = np.rint(values / scale).astype(np.int8)
        header = _COUNT_AND_SCALE.pack(indices.size, scale)
        return header + zlib.compress(indices.tobytes() + codes.tobytes(), 6)

    def decode_tensor(self, part: bytes, shape: tuple[int, ...]) -> np.ndarray:
        count, scale = _COUNT_AND_SCALE.unpack_from(part)
        body = zlib.decompress(memoryview(part)[_COUNT_AND_SCALE.size :])
        indices = np.frombuffer(body, np.int64, count)
        dense = np.zeros(math.prod(shape), np.float32)
        dense[indices] = np.frombuffer(body, np.int8, offset=indices.nbytes) * np.float32(scale)
        return dense.reshape(shape)


class CopyLimit(Peer):
    """`np.copyto` into memory that is already mapped."""

    name = "limit: np.copyto"
    is_limit = True

    def prepare(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        # Writing the targets here keeps page faults out of the timing.
        return tensors, {name: np.ones_like(tensor) for name, tensor in tensors.items()}

    def encode(self, tensors: tuple[Tensors, Tensors]) -> Tensors:
        sources, targets = tensors
        for name, source in sources.items():
            np.copyto(targets[name], source)
        return targets

    def size(self, payload: Tensors) -> int:
        return sum(tensor.nbytes for tensor in payload.values())

    def decode(self, payload: Tensors) -> Tensors:
        return payload


class TopkLimit(TensorwisePeer):
    """`abs` and `torch.topk` alone: the ceiling for any encoder that starts with them."""

    modules = ("torch",)
    is_limit = True

    def __init__(self, ratio: float = 0.01) -> None:
        self.ratio = ratio
        self.name = f"limit: abs and torch.topk, {100 * ratio:g}%"

    def encode_tensor(self, tensor: np.ndarray) -> np.ndarray:
        return _largest(tensor, self.ratio, ranked=False)

    def decode_tensor(self, part: Any, shape: tuple[int, ...]) -> np.ndarray:
        raise TypeError(f"{self.name} keeps no values to decode")

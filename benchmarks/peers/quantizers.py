"""Dense lossy peers: SZ3, EDEN, GGUF's Q8_0 and hivemind's blockwise 8-bit codec."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from benchmarks.corpus import Tensors
from benchmarks.peers.base import TensorwisePeer
from benchmarks.timing import bits_per_value


class SZ3(TensorwisePeer):
    """SZ3 with one absolute bound, and no predictor since neighbours hardly correlate."""

    name = "SZ3"
    modules = ("pysz",)

    def __init__(self, bound: float = 1e-3) -> None:
        self.bound = bound

    @classmethod
    def at_rate(cls, tensors: Tensors, bits: float) -> SZ3:
        """Return SZ3 with the bound that comes nearest `bits` a value, found by bisection.

        Its Huffman code makes the rate uneven in the bound, so report the measured size.
        """
        peak = max(float(np.abs(tensor).max()) for tensor in tensors.values())
        # Below this range the codes overflow SZ3's 2^16 bins; above it they are all zero.
        fine, coarse = peak / 2**16, peak
        misses = {}
        for _ in range(16):
            peer = cls(math.sqrt(fine * coarse))
            rate = bits_per_value(peer.size(peer.encode(tensors)), tensors)
            misses[peer] = abs(rate / bits - 1)
            if misses[peer] < 1e-3:
                break
            fine, coarse = (peer.bound, coarse) if rate > bits else (fine, peer.bound)
        return min(misses, key=misses.__getitem__)

    def encode_tensor(self, tensor: np.ndarray) -> np.ndarray:
        import pysz

        config = pysz.szConfig()
        config.cmprAlgo = pysz.szAlgorithm.NOPRED
        config.errorBoundMode = pysz.szErrorBoundMode.ABS
        config.absErrorBound = self.bound
        return pysz.sz.compress(tensor.reshape(-1), config)[0]

    def decode_tensor(self, part: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        import pysz

        return pysz.sz.decompress(part, np.float32, (math.prod(shape),))[0].reshape(shape)


class Eden(TensorwisePeer):
    """EDEN, unbiased, at a whole number of bits a value."""

    name = "EDEN"
    modules = ("srrcomp",)
    # Each slice needs a float32 scale. Its seed and length could be derived, so go uncounted.
    _SLICE_HEADER_BYTES = 4

    def __init__(self, bits: int = 2) -> None:
        self.bits = bits
        self._codec: Any = None

    def _eden(self) -> Any:
        if self._codec is None:
            from srrcomp import Eden

            self._codec = Eden(gpuacctype="torch")
        return self._codec

    def encode_tensor(self, tensor: np.ndarray) -> list[dict[str, Any]]:
        import torch

        return self._eden().compress(torch.from_numpy(tensor).reshape(-1), self.bits, seed=0)

    def part_size(self, part: list[dict[str, Any]]) -> int:
        return sum(piece["packed_bins"].nbytes + self._SLICE_HEADER_BYTES for piece in part)

    def decode_tensor(self, part: list[dict[str, Any]], shape: tuple[int, ...]) -> np.ndarray:
        return self._eden().decompress(part).numpy().reshape(shape)


class GgufQ8(TensorwisePeer):
    """GGUF's Q8_0, in the `gguf` package's NumPy implementation."""

    name = "GGUF Q8_0"
    modules = ("gguf",)
    _BLOCK = 32

    def encode_tensor(self, tensor: np.ndarray) -> np.ndarray:
        import gguf

        flat = tensor.reshape(-1)
        if padding := -flat.size % self._BLOCK:
            flat = np.pad(flat, (0, padding))
        # Rows must be whole blocks, which a convolution's last axis is not. They are kept long
        # because the package loops over them in Python.
        row = math.gcd(flat.size, 4096)
        return gguf.quantize(flat.reshape(-1, row), gguf.GGMLQuantizationType.Q8_0)

    def decode_tensor(self, part: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        import gguf

        flat = gguf.dequantize(part, gguf.GGMLQuantizationType.Q8_0).reshape(-1)
        return flat[: math.prod(shape)].reshape(shape)


class Hivemind8Bit(TensorwisePeer):
    """hivemind's blockwise 8-bit codec, sized as its protobuf message."""

    name = "hivemind blockwise 8-bit"
    modules = ("hivemind.compression", "bitsandbytes")

    def encode_tensor(self, tensor: np.ndarray) -> Any:
        import torch
        from hivemind.compression import BlockwiseQuantization, CompressionInfo

        values = torch.from_numpy(tensor)
        return BlockwiseQuantization().compress(values, CompressionInfo.from_tensor(values))

    def part_size(self, part: Any) -> int:
        return int(part.ByteSize())

    def decode_tensor(self, part: Any, shape: tuple[int, ...]) -> np.ndarray:
        from hivemind.compression import BlockwiseQuantization

        return BlockwiseQuantization().extract(part).numpy()

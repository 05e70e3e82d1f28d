"""ZipNN, the lossless peer, on float32 sets and on the same sets rounded to bfloat16."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from benchmarks.corpus import Tensors
from benchmarks.peers.base import TensorwisePeer


class ZipNN(TensorwisePeer):
    modules = ("zipnn", "ml_dtypes")

    def __init__(self, dtype: Literal["float32", "bfloat16"] = "float32") -> None:
        self.dtype = dtype
        self.name = f"ZipNN, {dtype}"
        self._codec: Any = None

    def _zipnn(self) -> Any:
        if self._codec is None:
            import zipnn

            self._codec = zipnn.ZipNN(input_format="byte", bytearray_dtype=self.dtype, threads=1)
        return self._codec

    def original(self, tensors: Tensors) -> Tensors:
        import ml_dtypes

        dtype = ml_dtypes.bfloat16 if self.dtype == "bfloat16" else np.float32
        return {name: tensor.astype(dtype) for name, tensor in tensors.items()}

    def prepare(self, tensors: Tensors) -> Tensors:
        # ZipNN overwrites its input, and `original` always copies.
        return self.original(tensors)

    def encode_tensor(self, tensor: np.ndarray) -> Any:
        return self._zipnn().compress(tensor.reshape(-1).view(np.uint8).data)

    def decode_tensor(self, part: Any, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self._zipnn().decompress(part), self.dtype).reshape(shape)

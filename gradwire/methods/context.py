"""`Context`: what a method may know about the tensor that it is given."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..tensors.dtypes import DType
from ..tensors.structure import Key


class Context(NamedTuple):
    """A frozen description of one tensor and of its message's options.

    A plug-in may use `name`, `shape`, `size`, `rng()`, and `feedback`, which is true inside an
    `Encoder` that keeps residuals.
    """

    name: Key
    # Differs from `name` if the message has held the same array already.
    first_name: Key
    number: int
    dtype: DType
    shape: tuple[int, ...]
    size: int
    index_encoding: str
    coder: str
    # Whether NaN and infinity travel as they are, or are refused.
    keep_nonfinite: bool
    threads: int
    seed: bytes
    # Numbers the calls of `rng`.
    rng_calls: Iterator[int]
    feedback: bool = False
    # Whether an Encoder will expand the segments after they are written.
    needs_reconstruction: bool = False

    def key(self, *purpose: object) -> int:
        """64 random bits, fixed by the seed, the step, the tensor's name and the purpose."""
        from hashlib import blake2b

        text = ascii((self.first_name, *purpose)).encode()
        return int.from_bytes(blake2b(self.seed + text, digest_size=8).digest(), "little")

    def rng(self) -> "np.random.Generator":
        """A generator that differs for each seed, step, tensor and call.

        A selector and a quantizer that drew the same numbers would be biased together.
        """
        return np.random.default_rng(self.key("rng", next(self.rng_calls)))

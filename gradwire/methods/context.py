"""One tensor on its way into a message."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import native
from ..format.header import Header
from ..format.indices.seeded import Seeded
from ..format.segment import Segment
from ..tensors.arrays import Source
from ..tensors.dtypes import Array, widen
from ..tensors.statistics import finite
from ..tensors.structure import Key


class Context:
    """What a method may know about the tensor: `name`, `shape`, `size`, and `feedback`, which is
    true inside an `Encoder` that keeps residuals. `rng()` gives its randomness."""

    __slots__ = (
        *(
            "base",
            "coder",
            "dtype",
            "feedback",
            "first_name",
            "index",
            "keep",
            "name",
            "number",
            "seed",
            "shape",
            "size",
        ),
        *("generators", "source", "threads", "warm", "watched"),
    )

    def __init__(
        self, name: Key, number: int, source: Source, seed: bytes, keep: bool, threads: int
    ) -> None:
        self.name, self.number, self.source, self.seed = name, number, source, seed
        # Differs from `name` if the message has held the same array already.
        self.first_name = name
        self.dtype, self.shape, self.size = source.dtype, source.shape, source.size
        # Whether non-finite values travel as they are, or are refused.
        self.keep = keep
        self.threads = threads
        self.index = self.coder = "auto"
        self.base: Array | None = None
        self.feedback = False
        # Whether an Encoder will look at the segments' values after they are written.
        self.watched = False
        # What an Encoder remembers of this tensor for a layered method, which may replace items.
        self.warm: dict[str, Any] = {}
        self.generators = 0

    def key(self, *purpose: object) -> int:
        """64 random bits, fixed by the seed, the step, the tensor's name and the purpose."""
        from hashlib import blake2b

        text = ascii((self.first_name, *purpose)).encode()
        return int.from_bytes(blake2b(self.seed + text, digest_size=8).digest(), "little")

    def rng(self) -> "np.random.Generator":
        """A generator that differs for each seed, step, tensor and call.

        A selector and a quantizer that drew the same numbers would be biased together.
        """
        self.generators += 1
        return np.random.default_rng(self.key("rng", self.generators))


class Entries:
    """Values of a tensor: all of them, or those at ascending `positions`.

    They are in the working type, or in the tensor's dtype until something computes with them.
    `draws` are seeded ranges that give exactly those positions.
    """

    __slots__ = ("draws", "positions", "values")

    def __init__(
        self, values: Array, positions: Array | None = None, draws: list[Seeded] | None = None
    ) -> None:
        self.values, self.positions, self.draws = values, positions, draws

    def subset(self, places: Array, values: Array | None = None) -> "Entries":
        """The entries at ascending `places` among these. `values` are theirs, if at hand."""
        positions = places if self.positions is None else self.positions[places]
        return Entries(self.values[places] if values is None else values, positions)

    def times(self, gain: float) -> "Entries":
        """Saturates, and refuses non-finite values unless the gain is 1."""
        if gain == 1:
            return self
        wide = widen(self.values)
        values = np.empty(wide.size, wide.dtype)
        finite(native.amplify(wide, gain, values))
        return Entries(values, self.positions, self.draws)


class Plan:
    """A tensor's header, and a call that makes each segment. The calls may run on any thread."""

    __slots__ = ("header", "makers")

    def __init__(self, header: Header, makers: list[Callable[[], Segment]]) -> None:
        self.header, self.makers = header, makers


def share(ratio: float, size: int) -> int:
    # 0.29 * 100 falls just short of 29 in binary.
    return max(1, math.floor(ratio * size * (1 + 2.0**-50)))

"""A program with a coder, a selector and a quantizer. It checks a message, or first writes it."""

import bz2
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gradwire as gw

from .common import noise


class Bzip2:
    name = "pinned.bz2"

    def compress(self, data):
        return bz2.compress(data)

    def decompress(self, data, size):
        return bz2.BZ2Decompressor().decompress(data, size + 1)


@dataclass(frozen=True, kw_only=True)
class Every(gw.Selector):
    name = "every"
    stride: int = 1

    def select(self, values, context):
        assert (context.name, context.shape, context.size) == ("x", (10, 30), 300)
        assert not context.feedback
        return context.rng().permutation(np.arange(0, values.size, self.stride))

    def kept(self, d):
        return -(-d // self.stride)


@dataclass(frozen=True)
class Positive(gw.Quantizer):
    name = "positive"
    overshoots = False

    def quantize(self, values, context):
        return [-1.0, 2.0], (values > 0).astype(int)


if __name__ == "__main__":
    gw.register_coder(Bzip2())
    gw.register_method(Every)
    gw.register_method(Positive)
    x, path = noise("x", 10, 30), Path(sys.argv[1])
    named = gw.encode({"x": x}, "every(stride=3) + positive + coder(pinned.bz2)")
    if sys.argv[2:] == ["write"]:
        path.write_bytes(named)
    expected = np.zeros_like(x)
    expected[:, ::3] = np.where(x[:, ::3] > 0, 2, -1)
    for data in (path.read_bytes(), named, gw.encode({"x": x}, Every(stride=3) + Positive())):
        assert np.array_equal(gw.decode(data)["x"], expected)
    print("opened")

"""Weights before and after a small step, for the tests of patches."""

import numpy as np
from samples import BF16, F32, normal

SHAPES = {"embedding": (300, 64), "layer": (96, 80), "bias": (80,), "scale": (), "none": (0, 3)}


def stepped(x, seed=1, size=2e-4):
    """As a float32 master would move: small weights change far more often than large ones."""
    wide = x.astype(F32)
    master = wide * (1 + np.random.default_rng(seed).uniform(-1, 1, x.shape) / 512)
    return np.asarray(master + size * normal(x.shape, F32, seed + 100)).astype(x.dtype)


def model(dtype=BF16):
    old = {name: normal(shape, dtype, n) for n, (name, shape) in enumerate(SHAPES.items())}
    return old, {name: stepped(x) for name, x in old.items()}


def copied(tensors):
    return {name: x.copy() for name, x in tensors.items()}


def bits(x):
    return np.ascontiguousarray(x).ravel().view((np.void, x.itemsize))

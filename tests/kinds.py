"""Generated tensors of the kinds that whole models hold, each from a seed."""

import numpy as np
from samples import F32


def _scaled(rng, x):
    rows, columns = x.shape
    return x * np.outer(rng.lognormal(0, 0.7, rows), rng.lognormal(0, 0.4, columns))


def _low_rank(rng, shape):
    rank = rng.integers(1, 7)
    left = rng.standard_normal((shape[0], rank)) * rng.lognormal(0, 1, rank)
    noise = rng.choice([0, 1e-3, 0.1, 1]) * rng.standard_normal(shape)
    return left @ rng.standard_normal((rank, shape[1])) + noise


def _sparse(rng, shape):
    x = rng.standard_normal(shape) * (rng.random(shape) < rng.choice([0.004, 0.02, 0.1, 0.4]))
    x.flat[rng.integers(x.size)] = 1
    return x


def _few_rows(rng, shape):
    live = rng.random((shape[0], 1)) < rng.choice([0.03, 0.3])
    live[rng.integers(shape[0])] = True
    return _scaled(rng, rng.standard_normal(shape)) * live


def _quantized(rng, shape):
    levels = rng.choice([1, 3, 7, 127])
    x = rng.standard_normal(shape)
    if levels == 1 and rng.random() < 0.5:
        return np.sign(x) * rng.lognormal()
    return np.rint(x * levels / 3 + (levels == 1) * x).clip(-levels, levels) * rng.lognormal()


MATRICES = {
    "noise": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "sparse": _sparse,
    "few rows": _few_rows,
    "offset": lambda rng, shape: 1 + rng.choice([0.01, 0.05, 0.3, 1]) * rng.standard_normal(shape),
    "heavy tails": lambda rng, shape: rng.standard_t(rng.choice([1.5, 3]), shape).clip(-300, 300),
    "low rank": _low_rank,
    "quantized": _quantized,
    "scaled lines": lambda rng, shape: _scaled(rng, rng.standard_normal(shape)),
}
KINDS = [*MATRICES, "vector", "stacked", "mixed scales"]


def matrix(rng, kind=None, shape=None):
    kind = kind or rng.choice(list(MATRICES))
    return MATRICES[kind](rng, shape or (rng.integers(24, 130), rng.integers(48, 200)))


def stack(rng):
    """Experts: each has directions and a scale of its own, and some got no token."""
    count, shape = rng.choice([2, 4, 8, 24]), (rng.integers(24, 80), rng.integers(32, 120))
    scales = rng.lognormal(0, 1, count) * (rng.random(count) < 0.85)
    scales[0] = 1
    return np.stack([_low_rank(rng, shape) * scale for scale in scales])


def generated(kind, seed, dtype=F32):
    """A mapping of names to tensors."""
    rng = np.random.default_rng(seed)
    if kind == "stacked":
        tensors = {"experts": stack(rng)}
    elif kind == "vector":
        own = rng.choice([one for one in MATRICES if one != "low rank"])
        tensors = {"v": matrix(rng, own, (rng.integers(20, 130), 64 + rng.integers(2))).ravel()}
    elif kind == "mixed scales":
        tensors = {f"m{n}": matrix(rng) * 10.0 ** rng.uniform(-3, 1) for n in range(3)}
        tensors["bias"] = matrix(rng, "offset", (1, 96)).ravel() * 10.0 ** rng.uniform(-3, 1)
        tensors["scalar"] = np.asarray(rng.standard_normal())
    else:
        tensors = {"m": matrix(rng, kind)}
    return {name: np.asarray(x).astype(dtype) for name, x in tensors.items()}

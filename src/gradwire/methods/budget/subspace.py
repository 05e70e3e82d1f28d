"""A matrix's strongest directions, by subspace iteration through BLAS."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...dtypes import F32, F64, Array

# Directions weaker than this share of the strongest are float32's rounding.
_FAINTEST = 2e-6


class Subspace(NamedTuple):
    """matrix ~ left.T @ diag(strengths) @ right, with unit rows and falling strengths."""

    left: Array
    strengths: Array
    right: Array

    @property
    def basis(self) -> Array:
        """The shorter factor, which is all that a warm start needs."""
        return self.left if self.left.shape[1] <= self.right.shape[1] else self.right


def _gram(rows: Array) -> Array:
    wide = rows.astype(F64)
    return np.asarray(wide @ wide.T)


def _orthonormalizer(gram: Array, tolerance: float) -> Array:
    """What turns rows with this Gram matrix into orthonormal ones, or zeros where they depend."""
    out = np.empty(gram.shape, F32)
    native.orthonormalizer(gram, tolerance, out, np.empty(2 * gram.size))
    return out


def _orthonormal(rows: Array) -> Array:
    return np.asarray(_orthonormalizer(_gram(rows), 1e-11) @ rows)


@lru_cache(maxsize=16)
def _signs(rank: int, length: int) -> Array:
    """From a fixed seed, so that bytes repeat."""
    return np.random.default_rng(0).integers(0, 2, (rank, length), np.int8).astype(F32) - 0.5


def _start(wide: Array, rank: int, warm: Array | None) -> Array:
    """Rows in the shorter space that lean towards the strong directions."""
    short, long = wide.shape
    if warm is not None and warm.shape == (rank, short):
        return warm
    # An iteration on part of the matrix, from random signs.
    signs, part = _signs(rank, short), wide[:, : max(long // 4, min(long, 4 * rank))]
    found = (signs @ part) @ part.T
    # The signs stay in, faintly, for what that part of the matrix does not show.
    found += signs * (float(found.max()) * 1e-4 + 1e-20)
    return _orthonormal(found)


def find_subspace(matrix: Array, rank: int, passes: int, warm: Array | None = None) -> Subspace:
    """`matrix` is float32, with a largest magnitude near enough to 1 that its squares fit."""
    flipped = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if flipped else matrix
    short = _start(wide, rank, warm)
    for done in range(2, passes + 1, 2):
        long = short @ wide
        # Applied to the product, which is smaller than `long`.
        mixer = _orthonormalizer((long @ long.T).astype(F64), 1e-5)
        short = mixer @ (wide @ long.T).T
        if done < passes:
            short = _orthonormal(short)
    squares, turn = np.linalg.eigh(_gram(short))
    count = int(np.count_nonzero(squares > squares[-1] * _FAINTEST**2))
    strengths, turn = np.sqrt(squares[::-1][:count]), turn.T[::-1][:count].astype(F32)
    short, long = (turn / strengths.astype(F32)[:, None]) @ short, (turn @ mixer) @ long
    return Subspace(long, strengths, short) if flipped else Subspace(short, strengths, long)

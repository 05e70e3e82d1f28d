"""A matrix's strongest directions, by subspace iteration through BLAS."""

from typing import NamedTuple

import numpy as np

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


def _orthonormalizer(rows: Array) -> Array:
    """What turns `rows` into orthonormal ones. Rows that add nothing new come out short."""
    gram = _gram(rows)
    lengths = np.sqrt(gram.diagonal()) + 1e-60
    gram /= lengths * lengths[:, None]
    gram.flat[:: len(gram) + 1] = 1 + 1e-11
    return np.asarray(np.clip(np.linalg.inv(np.linalg.cholesky(gram)) / lengths, -1e37, 1e37), F32)


def _orthonormal(rows: Array) -> Array:
    return np.asarray(_orthonormalizer(rows) @ rows)


def _start(wide: Array, rank: int, warm: Array | None) -> Array:
    """Rows in the shorter space that lean towards the strong directions."""
    short, long = wide.shape
    if warm is not None and warm.shape == (rank, short):
        return warm
    # Random signs, from a fixed seed so that bytes repeat; then an iteration on part of the matrix.
    signs = np.random.default_rng(0).integers(0, 2, (rank, short), np.int8).astype(F32) - 0.5
    if warm is not None and warm.ndim == 2 and warm.shape[1] == short:
        signs[: len(warm)] = warm[:rank]
    part = wide[:, : max(long // 4, min(long, 4 * rank))]
    found = (signs @ part) @ part.T
    # The signs stay in, faintly, for what that part of the matrix does not show.
    return _orthonormal(found + signs * (np.abs(found).max(initial=1e-30) * 1e-4))


def find_subspace(matrix: Array, rank: int, passes: int, warm: Array | None = None) -> Subspace:
    """`matrix` is float32, with a largest magnitude near enough to 1 that its cubes fit."""
    flipped = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if flipped else matrix
    short = _start(wide, rank, warm)
    for done in range(2, passes + 1, 2):
        long = _orthonormal(short @ wide)
        short = long @ wide.T
        if done < passes:
            short = _orthonormal(short)
    squares, turn = np.linalg.eigh(_gram(short))
    kept = np.flatnonzero(squares > squares[-1] * _FAINTEST**2)[::-1]
    strengths, turn = np.sqrt(squares[kept]), turn.T[kept]
    short, long = (turn / strengths[:, None]).astype(F32) @ short, turn.astype(F32) @ long
    return Subspace(long, strengths, short) if flipped else Subspace(short, strengths, long)

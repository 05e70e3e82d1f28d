"""A matrix's strongest directions, by subspace iteration."""

from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import F32, F64, U8, Array
from ...threads import run_in_order

# Directions weaker than this share of the strongest are mostly the rounding of rough products.
_FAINTEST = 1e-3
# A large matrix is cut into bands for the threads: of at least so many values, and at most so many.
_BAND_VALUES, _BANDS = 1 << 20, 8
_DEPTH, _SCRATCH = native.MATMUL_RUN, native.matmul_scratch()


class Subspace(NamedTuple):
    """matrix ~ left.T @ diag(strengths) @ right, with unit rows and falling strengths."""

    left: Array
    strengths: Array
    right: Array

    @property
    def basis(self) -> Array:
        """The shorter factor, which is all that a warm start needs."""
        return self.left if self.left.shape[1] <= self.right.shape[1] else self.right


def _stored(matrix: Array) -> tuple[Array, bool]:
    """A contiguous array, and whether it is the matrix's transpose."""
    transposed = matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    return matrix.T if transposed else np.ascontiguousarray(matrix), transposed


def product(p: Array, q: Array, rough: bool = False) -> Array:
    """p @ q, for a short p or a narrow q. `rough` is twice as fast, and good to about 10 bits."""
    out = np.empty((p.shape[0], q.shape[1]), F32)
    if not q.shape[0]:
        return np.zeros_like(out)
    native.matmul(*_stored(p), *_stored(q), q.shape[0], rough, out, np.empty(_SCRATCH, U8))
    return out


def _orthonormalizer(rows: Array) -> Array:
    """What makes the rows orthonormal, as a rough product sees them; or zero, where they depend."""
    gram = product(rows, rows.T, True)
    out = np.empty_like(gram)
    native.orthonormalizer(gram, out, np.empty(native.orthonormalizer_scratch(len(gram))))
    return out


def _orthonormal(rows: Array) -> Array:
    return product(_orthonormalizer(rows), rows)


def _times(rows: Array, matrix: Array, threads: int = 1) -> Array:
    """rows @ matrix, reading the matrix in the order in which it lies."""
    down = matrix.flags.c_contiguous
    stored = matrix if down else matrix.T
    if matrix.size < 2 * _BAND_VALUES:
        return product(rows, stored, True) if down else product(stored, rows.T, True).T
    # The bands do not depend on the threads, so neither does any sum.
    height = -(-len(stored) // min(matrix.size // _BAND_VALUES, _BANDS) // _DEPTH) * _DEPTH
    bands = [slice(top, top + height) for top in range(0, len(stored), height)]
    if down:
        tasks = [partial(product, rows[:, band], stored[band], True) for band in bands]
        return reduce(np.add, run_in_order(tasks, threads))
    tasks = [partial(product, stored[band], rows.T, True) for band in bands]
    return np.concatenate(list(run_in_order(tasks, threads))).T


@lru_cache(maxsize=16)
def _signs(rank: int, length: int) -> Array:
    """From a fixed seed, so that bytes repeat."""
    return np.random.default_rng(0).integers(0, 2, (rank, length), np.int8).astype(F32) - 0.5


def _warm_start(wide: Array, warm: Array, energy: float, threads: int) -> Array | None:
    """The first product, from the last message's basis; None if that sees next to nothing."""
    rank, short = warm.shape
    # Some of the signs stay, or lines that were empty last time would not be seen at all.
    long = _times(np.asarray(warm + _signs(rank, short) * (0.02 / short**0.5), F32), wide, threads)
    # A random basis would see rank / short of the energy.
    return long if native.energy(long.ravel("K")) > 0.02 * energy * rank / short else None


def _cold_start(wide: Array, rank: int, passes: int) -> Array:
    """Rows in the shorter space that lean towards the strong directions."""
    short, long = wide.shape
    signs = _signs(rank, short)
    if passes > 2:
        return signs
    # With only one whole iteration to come, one on a few runs of columns is well worth its time.
    run = max(long // 64, min(long // 8, rank // 2), 1)
    starts = range(0, long - run + 1, max(long // 8, run))
    part = np.concatenate([wide[:, start : start + run] for start in starts], axis=1)
    found = _times(signs, part)
    found = product(_orthonormalizer(found), _times(found, part.T))
    # The signs stay in, faintly, for what that part of the matrix does not show.
    found += signs * (float(found.max()) * 1e-3 + 1e-9)
    return _orthonormal(found)


def find_subspace(
    matrix: Array, energy: float, rank: int, passes: int, warm: Array | None, threads: int
) -> Subspace:
    """`matrix` is float32, with a largest magnitude near enough to 1 that its squares fit."""
    flipped = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if flipped else matrix
    long = None
    if warm is not None and warm.shape == (rank, len(wide)):
        long = _warm_start(wide, warm, energy, threads)
    if long is None:
        long = _times(_cold_start(wide, rank, passes), wide, threads)
    for done in range(2, passes + 1, 2):
        # Applied to the next product, which is smaller than `long`.
        mixer = _orthonormalizer(long)
        short = product(mixer, _times(long, wide.T, threads))
        if done < passes:
            long = _times(_orthonormal(short), wide, threads)
    gram, turn = product(short, short.T), np.empty((rank, rank), F32)
    native.diagonalize(gram, turn)
    order = np.argsort(-gram.diagonal(), kind="stable")
    squares, turn = gram.diagonal()[order].astype(F64), turn[order]
    count = int(np.count_nonzero(squares > max(squares[0], 0) * _FAINTEST**2))
    strengths = np.sqrt(squares[:count])
    short = product(turn[:count] / strengths.astype(F32)[:, None], short)
    long = product(product(turn[:count], mixer), long)
    return Subspace(long, strengths, short) if flipped else Subspace(short, strengths, long)

"""Each method as research code writes it: torch in, dense torch out, no bytes.

These are the speeds to set beside a real encode and decode. They take a non-empty float32
tensor, draw from torch's global generator, and leave ties and extreme values to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

Simulation = Callable[[Tensor], Tensor]

_TINY = torch.finfo(torch.float32).tiny  # Stands in for a zero scale, to avoid 0 / 0.
_AFFINE_BLOCK = 256
_ROTATION_BLOCK = 4096


def _rows(x: Tensor, width: int, fill: float = 0.0) -> Tensor:
    flat = x.reshape(-1)
    if short := -flat.numel() % width:
        flat = pad(flat, (0, short), value=fill)
    return flat.view(-1, width)


def _unrows(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(-1)[: like.numel()].view(like.shape)


def _tiles(x: Tensor, side: int) -> Tensor:
    """Return one row for each square of x seen as a matrix, padded with zeros."""
    if x.ndim < 2:
        return _rows(x, side * side)
    matrix = x.reshape(len(x), -1)
    below, right = (-length % side for length in matrix.shape)
    if below or right:
        matrix = pad(matrix, (0, right, 0, below))
    grid = matrix.reshape(len(matrix) // side, side, -1, side)
    return grid.transpose(1, 2).reshape(-1, side * side)


def _untiles(tiles: Tensor, like: Tensor, side: int) -> Tensor:
    if like.ndim < 2:
        return _unrows(tiles, like)
    height, width = len(like), like[0].numel()
    down = math.ceil(height / side)
    matrix = tiles.reshape(down, -1, side, side).transpose(1, 2).reshape(down * side, -1)
    return matrix[:height, :width].reshape(like.shape)


def _tile_sizes(x: Tensor, side: int) -> Tensor:
    if x.ndim < 2:
        return _run_lengths(x.numel(), side * side)
    return torch.outer(_run_lengths(len(x), side), _run_lengths(x[0].numel(), side)).reshape(-1)


def _run_lengths(total: int, width: int) -> Tensor:
    return (total - torch.arange(0, total, width)).clamp(max=width)


def _keep_largest(rows: Tensor, k: int, sizes: Tensor, quantize: Simulation | None) -> Tensor:
    """Keep k of each row. A row with only `sizes` real values keeps its share, rounded up."""
    width = rows.shape[1]
    ragged = bool((sizes < width).any())
    indices = rows.abs().topk(k, sorted=ragged).indices
    values = rows.gather(1, indices)
    if ragged:
        kept = torch.arange(k) * width < k * sizes[:, None]
        sent = quantize(values[kept]) if quantize else values[kept]
        values = torch.zeros_like(values).masked_scatter_(kept, sent)
    elif quantize:
        values = quantize(values)
    return torch.zeros_like(rows).scatter_(1, indices, values)


def _round_stochastic(x: Tensor) -> Tensor:
    return (x + torch.rand_like(x)).floor_()


def _norm(x: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(x, p).clamp(min=_TINY)


def topk(x: Tensor, ratio: float, quantize: Simulation | None = None) -> Tensor:
    k = max(1, int(ratio * x.numel()))
    return _keep_largest(x.reshape(1, -1), k, torch.tensor([x.numel()]), quantize).view(x.shape)


def topk_chunks(x: Tensor, k: int, chunk: int) -> Tensor:
    return _unrows(_keep_largest(_rows(x, chunk), k, _run_lengths(x.numel(), chunk), None), x)


def topk_tiles(x: Tensor, k: int, tile: int, quantize: Simulation | None = None) -> Tensor:
    return _untiles(_keep_largest(_tiles(x, tile), k, _tile_sizes(x, tile), quantize), x, tile)


def randk(x: Tensor, ratio: float) -> Tensor:
    flat = x.reshape(-1)
    k = max(1, int(ratio * len(flat)))
    indices = torch.randperm(len(flat))[:k]
    return torch.zeros_like(flat).scatter_(0, indices, flat[indices] * (len(flat) / k)).view_as(x)


def bernoulli(x: Tensor, p: float) -> Tensor:
    return x / p if torch.rand(()) < p else torch.zeros_like(x)


def threshold(x: Tensor, value: float) -> Tensor:
    return x * (x.abs() >= value)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


def affine(x: Tensor, bits: int, rounding: Simulation = torch.round) -> Tensor:
    # Padding with the last value leaves the last block's range as it is.
    blocks = _rows(x, _AFFINE_BLOCK, fill=float(x.reshape(-1)[-1]))
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    top = 2**bits - 1
    scale = ((high - low) / top).clamp(min=_TINY)
    return _unrows(rounding((blocks - low) / scale).clamp_(0, top) * scale + low, x)


def symmetric_int8(x: Tensor) -> Tensor:
    scale = (x.abs().max() / 127).clamp(min=_TINY)
    return (x / scale).round_() * scale


def _bin_means(values: Tensor, codes: Tensor, fallback: Tensor) -> Tensor:
    counts = torch.bincount(codes, minlength=len(fallback))
    sums = torch.bincount(codes, values, minlength=len(fallback))
    return torch.where(counts > 0, sums / counts, fallback)


def lloyd_max(x: Tensor, bits: int, iterations: int = 10, sample_size: int = 2**16) -> Tensor:
    flat = x.reshape(-1)
    # Fitting to a sample is the usual shortcut; iterating on every value would be a straw man.
    sample = flat[torch.randint(len(flat), (sample_size,))] if len(flat) > sample_size else flat
    levels = sample.mean() + sample.std(correction=0) * torch.linspace(-1.5, 1.5, 2**bits)
    for _ in range(iterations):
        codes = torch.bucketize(sample, (levels[1:] + levels[:-1]) / 2)
        levels = _bin_means(sample, codes, levels)
    return levels[torch.bucketize(flat, (levels[1:] + levels[:-1]) / 2)].view(x.shape)


def sigma_codebook(x: Tensor, bins: int, sigmas: float) -> Tensor:
    flat = x.reshape(-1)
    step = (sigmas * flat.std(correction=0) / bins).clamp(min=_TINY)
    codes = ((flat - flat.mean()) / step + bins // 2).round_().clamp_(0, bins - 1).long()
    return _bin_means(flat, codes, flat.new_zeros(bins))[codes].view(x.shape)


def dither(x: Tensor, levels: int, norm: float = math.inf) -> Tensor:
    step = _norm(x, norm) / levels
    return _round_stochastic(x / step) * step


def natural(x: Tensor) -> Tensor:
    magnitude = x.abs()
    below = magnitude.log2().floor_().exp2_()
    rounds_up = torch.rand_like(x) * below < magnitude - below
    return torch.where(rounds_up, 2 * below, below).copysign_(x)


def natural_dither(x: Tensor, levels: int, norm: float = math.inf) -> Tensor:
    scale = _norm(x, norm)
    magnitude = x.abs() / scale
    # The gap above a level equals the level, except that the gap above zero is the least level.
    gap = magnitude.clamp(min=2.0 ** (1 - levels)).log2_().floor_().exp2_()
    return (_round_stochastic(magnitude / gap) * gap * scale).copysign_(x)


def sign(x: Tensor, norm: int) -> Tensor:
    scale = x.abs().mean() if norm == 1 else x.norm() / math.sqrt(x.numel())
    return x.sign() * scale


def jointsq(x: Tensor, ratio: float) -> Tensor:
    flat = x.reshape(-1)
    budget = int(32 * ratio * len(flat))
    # Each value that is sent takes two bits or more, so only the largest can be in the running.
    energy, order = flat.square().topk(min(len(flat), budget // 2))
    widths = torch.tensor([0, 2, 4, 8])
    costs = widths.diff()
    gain_per_bit = (1 - 4.0**-widths).diff() / costs
    ranked = torch.outer(gain_per_bit, energy).reshape(-1).argsort(descending=True)
    upgrades = ranked // max(1, len(energy))
    taken = torch.bincount(upgrades[costs[upgrades].cumsum(0) <= budget], minlength=3).tolist()
    result = torch.zeros_like(flat)
    for start, stop, levels in zip([*taken[1:], 0], taken, (2, 8, 128), strict=True):
        if stop > start:
            result[order[start:stop]] = dither(flat[order[start:stop]], levels)
    return result.view(x.shape)


@cache
def _hadamard_matrix(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    butterfly = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    return torch.kron(butterfly, _hadamard_matrix(size // 2))


def _hadamard(flat: Tensor) -> Tensor:
    """Transform power-of-two blocks, the tail in ever smaller ones. It is its own inverse."""
    pieces, size = [], _ROTATION_BLOCK
    while len(flat):
        if whole := len(flat) // size * size:
            # Two small matrix products stand in for log2(size) passes of butterflies.
            height = 1 << (size.bit_length() // 2)
            width = size // height
            blocks = flat[:whole].view(-1, height, width)
            pieces.append((_hadamard_matrix(height) @ blocks @ _hadamard_matrix(width)).flatten())
            flat = flat[whole:]
        size //= 2
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def rotated(x: Tensor, quantize: Simulation) -> Tensor:
    signs = torch.randint(2, (x.numel(),), dtype=x.dtype).mul_(2).sub_(1)
    return (_hadamard(quantize(_hadamard(x.reshape(-1) * signs))) * signs).view(x.shape)


@cache
def _dct_matrix(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi / size * torch.outer(index, index + 0.5))
    return (basis / basis.norm(dim=1, keepdim=True)).float()


def demo(x: Tensor, k: int, tile: int) -> Tensor:
    """Keep the k largest DCT coefficients of each tile, an edge tile being padded with zeros."""
    basis = _dct_matrix(tile)
    spectra = basis @ _tiles(x, tile).view(-1, tile, tile) @ basis.T
    kept = _keep_largest(spectra.flatten(1), k, _tile_sizes(x, tile), None)
    return _untiles(basis.T @ kept.view(-1, tile, tile) @ basis, x, tile)


SIMULATIONS: dict[str, Simulation] = {
    "topk(ratio=0.01)": partial(topk, ratio=0.01),
    "topk(k=41, chunk=4096)": partial(topk_chunks, k=41, chunk=4096),
    "topk(k=64, tile=64)": partial(topk_tiles, k=64, tile=64),
    "randk(ratio=0.01)": partial(randk, ratio=0.01),
    "bernoulli(p=0.5)": partial(bernoulli, p=0.5),
    "threshold(value=0.001)": partial(threshold, value=0.001),
    "cast(dtype=bfloat16)": partial(cast, dtype=torch.bfloat16),
    "affine(bits=8)": partial(affine, bits=8),
    "affine(bits=4, rounding=stochastic)": partial(affine, bits=4, rounding=_round_stochastic),
    "codebook(bits=2)": partial(lloyd_max, bits=2),
    "codebook(bins=4, sigmas=6)": partial(sigma_codebook, bins=4, sigmas=6),
    "dither(levels=4)": partial(dither, levels=4),
    "qsgd(levels=16)": partial(dither, levels=16, norm=2),
    "natural": natural,
    "natural_dither(levels=8)": partial(natural_dither, levels=8),
    "sign(norm=1)": partial(sign, norm=1),
    "sign(norm=2)": partial(sign, norm=2),
    "jointsq(ratio=0.05)": partial(jointsq, ratio=0.05),
    "rotate + sign(norm=1)": partial(rotated, quantize=partial(sign, norm=1)),
    "topk_int8": partial(topk, ratio=0.1, quantize=symmetric_int8),
    "sparseloco": partial(
        topk_tiles, k=64, tile=64, quantize=partial(sigma_codebook, bins=4, sigmas=6)
    ),
    "demo": partial(demo, k=32, tile=64),
}

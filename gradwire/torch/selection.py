"""`topk` as torch operations, choosing exactly the entries that the kernels would."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def select(x: Tensor, topk: Any) -> Tensor:
    """The ascending flat indices that the stage `topk` keeps of a finite, non-empty tensor."""
    size = x.numel()
    # A run of flat values is a tile one row high, and the whole tensor is one run.
    rows, height, width = 1, 1, topk.chunk or (topk.tile**2 if topk.tile else size)
    if topk.tile and x.ndim > 1:
        rows, height, width = len(x), topk.tile, topk.tile
    columns, area = size // rows, height * width
    k = topk.count(area)
    height, width = min(height, rows), min(width, columns)
    most = -(-k * height * width // area)

    # Zeros are never sent, so they can pad the ragged edges.
    padded = pad(x.abs().reshape(rows, columns), (0, -columns % width, 0, -rows % height))
    down, across = len(padded) // height, padded.shape[1] // width
    tiles = padded.view(down, height, across, width).transpose(1, 2).reshape(down * across, -1)
    areas = torch.outer(_lengths(rows, height, x), _lengths(columns, width, x)).view(-1, 1)
    quotas = -(-k * areas // area) if len(tiles) > 1 else torch.full_like(areas, most)

    # torch.topk breaks ties as it likes, so it gives only the threshold.
    least = tiles.topk(most).values.gather(1, quotas - 1)
    above, level = tiles > least, (tiles == least) & (least > 0)
    counter = torch.int32 if size < 1 << 31 else torch.int64
    level &= level.cumsum(1, dtype=counter) <= quotas - above.sum(1, keepdim=True)
    kept = (above | level).view(down, across, height, width).transpose(1, 2)
    return kept.reshape(padded.shape)[:rows, :columns].reshape(-1).nonzero().view(-1)


def _lengths(total: int, side: int, like: Tensor) -> Tensor:
    return (total - torch.arange(0, total, side, device=like.device)).clamp(max=side)

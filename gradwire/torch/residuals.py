"""Residuals of whole tensors, from those that an encoder keeps for their pieces."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gradwire as gw

from .shards import Piece, Shards, place, whole_pieces


class Split(NamedTuple):
    """How a tensor is split. For each name on the wire, `pieces` has the piece and a factor that
    puts its residual on the scale of this rank's input."""

    shape: tuple[int, ...]
    pieces: dict[str, tuple[Piece, int]]

    def join(self, residuals: Mapping[Any, Any]) -> Tensor | None:
        wholes: dict[str, Tensor] = {}
        for key, (piece, factor) in self.pieces.items():
            if (kept := residuals.get(key)) is not None:
                dense = torch.as_tensor(kept.to_dense() if isinstance(kept, gw.Sparse) else kept)
                place(dense * factor, piece, self.shape, wholes)
        return next(iter(wholes.values()), None)


def splits_of(
    shapes: Mapping[str, Sequence[int]], shards: Shards | None, rank: int, average: bool = True
) -> dict[str, Split]:
    splits = {name: Split(tuple(shape), {}) for name, shape in shapes.items()}
    for owner, shard in enumerate(shards or [whole_pieces(shapes)]):
        # An owner's residual is part of a mean already, and the others' are not.
        factor = len(shards) if shards and average and owner == rank else 1
        for key, piece in shard.items():
            splits[piece.name].pieces[key] = piece, factor
    return splits

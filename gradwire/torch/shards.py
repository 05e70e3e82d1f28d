"""Dividing tensors among the ranks that will reduce them.

The tensors are laid end to end and halved again and again. Only a tensor that straddles a boundary
is cut, so there are fewer extra headers than shards. It is cut across its longer side, since a
square piece has the shortest low-rank factors for its area.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from torch import Tensor

import gradwire as gw

# At half a bit a value this is 1 KiB, of which the framing already takes a tenth.
_LEAST_VALUES = 1 << 14
# A boundary moves to the edge of a tensor if that changes a shard by less than this share.
_SLACK = 1 / 16


@dataclass(frozen=True)
class Piece:
    """The block of the tensor `name` that has this `shape` and starts at `corner`."""

    name: str
    corner: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, tensor: Tensor) -> Tensor:
        """A view of the block."""
        if self.shape == tensor.shape:
            return tensor
        spans = zip(self.corner, self.shape, strict=True)
        return tensor[tuple(slice(start, start + length) for start, length in spans)]

    def _cut(self, values: float) -> tuple[list[Self], list[Self]]:
        """About `values` of it, and the rest."""
        axis = 0
        if self.shape[0] ** 2 < self.size:
            axis = next(axis for axis, length in enumerate(self.shape) if axis and length > 1)
        length = self.shape[axis]
        at = round(length * values / self.size)

        def part(start: int, stop: int) -> list[Self]:
            corner, shape = list(self.corner), list(self.shape)
            corner[axis], shape[axis] = corner[axis] + start, stop - start
            return [type(self)(self.name, tuple(corner), tuple(shape))] if stop > start else []

        return part(0, at), part(at, length)


def whole_pieces(shapes: Mapping[str, Sequence[int]]) -> dict[str, Piece]:
    return {name: Piece(name, (0,) * len(shape), tuple(shape)) for name, shape in shapes.items()}


def plan_shards(shapes: Mapping[str, Sequence[int]], ranks: int) -> list[list[Piece]]:
    """The pieces that each rank reduces. The last ranks get none if there are too few values."""
    if not isinstance(ranks, int) or ranks < 1:
        raise gw.InputError(f"ranks must be a positive integer, not {ranks!r}")
    pieces = list(whole_pieces(shapes).values())
    owners = min(max(sum(piece.size for piece in pieces) // _LEAST_VALUES, 1), ranks)
    return _divide(pieces, owners) + [[] for _ in range(ranks - owners)]


def _divide(pieces: list[Piece], owners: int) -> list[list[Piece]]:
    if owners == 1:
        return [pieces]
    half, share = owners // 2, sum(piece.size for piece in pieces) / owners
    room, slack = half * share, _SLACK * share
    first: list[Piece] = []
    second: list[Piece] = []
    for piece in pieces:
        if room <= slack:
            second.append(piece)
        elif piece.size <= room + slack:
            first.append(piece)
        else:
            head, tail = piece._cut(room)
            first += head
            second += tail
        room -= piece.size
    return _divide(first, half) + _divide(second, owners - half)


# Each rank's pieces, by their names on the wire.
Shards: TypeAlias = list[dict[str, Piece]]


def shards_of(shapes: Mapping[str, Sequence[int]], sparse: Collection[str], ranks: int) -> Shards:
    """Sparse tensors are dealt out whole."""
    plan = plan_shards({name: shape for name, shape in shapes.items() if name not in sparse}, ranks)
    whole = whole_pieces({name: shape for name, shape in shapes.items() if name in sparse})
    for turn, piece in enumerate(whole.values()):
        plan[-1 - turn % ranks].append(piece)
    taken = set(shapes)

    def key(piece: Piece, owner: int) -> str:
        if piece.shape == tuple(shapes[piece.name]):
            return piece.name
        numbered = f"{piece.name}#{owner}"
        while numbered in taken:
            numbered += "#"
        taken.add(numbered)
        return numbered

    return [{key(piece, owner): piece for piece in shard} for owner, shard in enumerate(plan)]


def place(values: Tensor, piece: Piece, shape: Sequence[int], wholes: dict[str, Tensor]) -> None:
    """Puts a piece's values into the tensor of that name and shape, which starts as zeros."""
    if piece.shape == tuple(shape):
        wholes[piece.name] = values
        return
    if piece.name not in wholes:
        wholes[piece.name] = values.new_zeros(tuple(shape))
    piece.of(wholes[piece.name]).copy_(values)

"""How a model is cut up: each tensor into a grid of cells, and the cells into parts.

A part is one message. It comes from one rank, and is small enough that a copy of it costs little.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gradwire as gw

from .errors import StoreError

Shape = tuple[int, ...]

# A part is this share of the model, within these bounds.
_PARTS, _MIN_PART_BYTES, _MAX_PART_BYTES = 32, 4 << 20, 512 << 20
_MAX_RANK = 64


class Box(NamedTuple):
    """The elements of a tensor from `start` up to `stop` on each axis."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def shape(self) -> Shape:
        return tuple(b - a for a, b in zip(self.start, self.stop, strict=True))

    def holds(self, other: "Box") -> bool:
        return all(a <= c and d <= b for a, b, c, d in zip(*self, *other, strict=True))

    def of(self, tensor: Any, origin: Shape | None = None) -> Any:
        """A view of this box, in a tensor whose first element is at `origin`."""
        if self.shape == tuple(tensor.shape):
            return tensor
        ranges = zip(*self, origin or (0,) * len(self.start), strict=True)
        return tensor[tuple(slice(a - at, b - at) for a, b, at in ranges)]


@dataclass(frozen=True)
class Tensor:
    """`names` are tied. `cuts` has each axis's boundaries, and `parts` each cell's part."""

    names: tuple[str, ...]
    dtype: str
    cuts: tuple[Shape, ...]
    parts: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return tuple(cuts[-1] for cuts in self.cuts)

    def size(self, box: Box | None = None) -> int:
        return math.prod(box.shape if box else self.shape) * gw.numpy_dtype(self.dtype).itemsize

    def cells(self) -> Iterator[tuple[Box, int]]:
        return zip(_grid(self.cuts), self.parts, strict=True)


class Cell(NamedTuple):
    tensor: Tensor
    box: Box


class Layout:
    """`parts` maps, for each part, a tensor's first name to its one cell there."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        count = max((part + 1 for tensor in tensors for part in tensor.parts), default=0)
        self.parts: list[dict[str, Cell]] = [{} for _ in range(count)]
        for tensor in tensors:
            for box, part in tensor.cells():
                self.parts[part][tensor.name] = Cell(tensor, box)
        self.size = sum(tensor.size() for tensor in tensors)

    def part_size(self, part: int) -> int:
        return sum(tensor.size(box) for tensor, box in self.parts[part].values())

    @cached_property
    def text(self) -> bytes:
        rows = [[t.names, t.dtype, t.cuts, t.parts] for t in self.tensors]
        return json.dumps(rows, separators=(",", ":")).encode()

    @classmethod
    def parse(cls, text: bytes) -> "Layout":
        try:
            rows = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise StoreError(f"the table of tensors is not JSON: {error}") from None
        if not isinstance(rows, list):
            raise StoreError("the table of tensors is not a list")
        tensors = [_parse_tensor(row) for row in rows]
        names = [name for tensor in tensors for name in tensor.names]
        parts = {part for tensor in tensors for part in tensor.parts}
        if len(set(names)) < len(names) or parts != set(range(len(parts))):
            raise StoreError("the table of tensors repeats a name or leaves out a part")
        layout = cls(tensors)
        layout.text = text
        return layout


def digest(checksums: Iterable[Sequence[int]]) -> str:
    """Stands for a revision's values: from the checksum of each cell, part by part."""
    data = b"".join(value.to_bytes(4, "little") for part in checksums for value in part)
    return hashlib.sha256(data).hexdigest()[:32]


def checksums(cells: Mapping[str, Any]) -> list[int]:
    return [gw.checksum(tensor) for tensor in cells.values()]


def _grid(cuts: Sequence[Shape]) -> Iterator[Box]:
    for ranges in itertools.product(*(itertools.pairwise(axis) for axis in cuts)):
        yield Box(tuple(a for a, _ in ranges), tuple(b for _, b in ranges))


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in values)


def _parse_tensor(row: Any) -> Tensor:
    match row:
        case [[_, *_] as names, str(dtype), [*cuts], parts] if (
            all(type(name) is str for name in names)
            and len(cuts) <= _MAX_RANK
            and all(_are_counts(axis) and axis[:1] == [0] for axis in cuts)
            and all(a < b for axis in cuts for a, b in itertools.pairwise(axis))
            and math.prod(axis[-1] or 1 for axis in cuts) < 1 << 58
            and _are_counts(parts)
            and len(parts) == len(set(parts)) == math.prod(len(axis) - 1 for axis in cuts)
        ):
            try:
                gw.numpy_dtype(dtype)
            except gw.GradwireError:
                why = f"the dtype {dtype[:40]!r} needs a newer gradwire"
                raise gw.UnsupportedError(why).at(names[0]) from None
            return Tensor(tuple(names), dtype, tuple(map(tuple, cuts)), tuple(parts))
    raise StoreError("the table of tensors has a malformed row")


class Shard(NamedTuple):
    """What one rank holds of a tensor. Tied names have one `memory`; `box` is None if empty."""

    dtype: str
    shape: Shape
    box: Box | None
    memory: str | None
    distributed: bool = False


def plan_layout(ranks: Sequence[Mapping[str, Shard]]) -> tuple[Layout, list[int]]:
    """The layout for what each rank holds, and the rank that writes each part."""
    groups = _tied_groups(ranks)
    total = sum(_size(shard.dtype, shard.shape) for _, shard, _ in groups)
    most = min(max(total // _PARTS, _MIN_PART_BYTES), _MAX_PART_BYTES)
    tensors, loads = [], [0] * len(ranks)
    owners: list[int] = []
    # Each rank's last part, and its bytes so far.
    filling: dict[int, tuple[int, int]] = {}
    for names, shard, boxes in groups:
        cuts = _cuts(shard, boxes, most)
        parts: list[int] = []
        for cell in _grid(cuts):
            holders = boxes.get(cell) or [r for b in boxes if b.holds(cell) for r in boxes[b]]
            if not holders:
                why = "no rank of the group holds some of this tensor's elements"
                raise gw.InputError(why).at(names[0])
            # Plain tensors, such as buffers, may differ between ranks, so the first one decides.
            rank = min(holders, key=loads.__getitem__) if shard.distributed else min(holders)
            size = _size(shard.dtype, cell.shape)
            part, filled = filling.get(rank, (-1, 0))
            if part < 0 or part in parts or filled + size > most:
                part, filled = len(owners), 0
                owners.append(rank)
            filling[rank] = part, filled + size
            loads[rank] += size
            parts.append(part)
        tensors.append(Tensor(tuple(names), shard.dtype, cuts, tuple(parts)))
    return Layout(tensors), owners


def _size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * int(gw.numpy_dtype(dtype).itemsize)


def _tied_groups(
    ranks: Sequence[Mapping[str, Shard]],
) -> list[tuple[list[str], Shard, dict[Box, list[int]]]]:
    """For each distinct tensor, by name: its names, a shard, and the ranks that hold each box."""
    groups: dict[object, tuple[list[str], Shard, dict[Box, list[int]]]] = {}
    for name in sorted({name for rank in ranks for name in rank}):
        shards = {number: rank[name] for number, rank in enumerate(ranks) if name in rank}
        first = next(iter(shards.values()))
        boxes: dict[Box, list[int]] = {}
        for number, shard in shards.items():
            if (shard.dtype, shard.shape) != (first.dtype, first.shape):
                why = f"ranks disagree: {first.dtype} {first.shape} and {shard.dtype} {shard.shape}"
                raise gw.InputError(why).at(name)
            if shard.box is not None:
                boxes.setdefault(shard.box, []).append(number)
        key = tuple(shards.items()) if boxes else name
        groups.setdefault(key, ([], first, boxes))[0].append(name)
    return list(groups.values())


def _cuts(shard: Shard, boxes: Iterable[Box], most: int) -> tuple[Shape, ...]:
    """Cuts at the edges of the boxes, and then along the first axes until the cells are small."""
    edges = [{0, length} for length in shard.shape]
    for box in boxes:
        for axis, start, stop in zip(edges, *box, strict=True):
            axis |= {start, stop}
    cuts = [sorted(axis) for axis in edges]
    widest = [max((b - a for a, b in itertools.pairwise(axis)), default=0) for axis in cuts]
    for number, along in enumerate(cuts):
        size = _size(shard.dtype, tuple(widest))
        if size > most:
            step = widest[number] = max(widest[number] * most // size, 1)
            starts = [at for a, b in itertools.pairwise(along) for at in range(a, b, step)]
            cuts[number] = [*starts, along[-1]]
    return tuple(map(tuple, cuts))

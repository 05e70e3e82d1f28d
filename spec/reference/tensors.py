"""Sections 5 and 5.2: the fields of a tensor record, from the name to the transform."""

import math
from dataclasses import dataclass

from .dtypes import Dtype, dtype_of
from .fields import Body
from .limits import Limits
from .refusals import Refusal, require
from .transforms import Transform, read_transform

REPLACE, ADD, OFFSET = range(3)


@dataclass(frozen=True)
class Description:
    name: str
    dtype: Dtype
    shape: tuple[int, ...]
    sparse: bool
    based: bool
    layers: tuple[int, ...]
    transform: Transform | None

    @property
    def d(self) -> int:
        return math.prod(self.shape)


def read_description(body: Body, named: bool, limits: Limits, bytes_before: int) -> Description:
    """`bytes_before` is what the earlier tensors have used of `max_bytes`."""
    name = _read_name(body, named, limits)
    dtype = dtype_of(body.u8())
    rank = body.u8()
    require(rank <= limits.max_rank, "limit-rank")
    shape = tuple(body.varint() for _ in range(rank))
    require(math.prod(n for n in shape if n != 0) * dtype.size < 2**63, "shape-size")
    require(bytes_before + math.prod(shape) * dtype.size <= limits.max_bytes, "limit-bytes")

    flags = body.u8()
    require(flags & 8 == 0, "tensor-flags")
    sparse, based, transformed = bool(flags & 1), bool(flags & 2), bool(flags & 4)
    require(not (sparse and (based or transformed)), "sparse-flag")
    require(flags >> 4 <= limits.max_layers, "limit-layers")
    layers = _read_layers(body, flags >> 4, dtype, based)
    require(not transformed or ADD in layers, "layer-use")
    transform = read_transform(body) if transformed else None
    return Description(name, dtype, shape, sparse, based, layers, transform)


def _read_name(body: Body, named: bool, limits: Limits) -> str:
    length = body.varint()
    require(named or length == 0, "name-unexpected")
    require(length <= limits.max_name_bytes, "limit-name")
    try:
        return body.take(length).decode("utf-8")
    except UnicodeDecodeError:
        raise Refusal("name-utf8") from None


def _read_layers(body: Body, count: int, dtype: Dtype, based: bool) -> tuple[int, ...]:
    layers = tuple(body.take(count))
    for index, kind in enumerate(layers):
        require(kind <= OFFSET, "layer-kind")
        if kind == ADD:
            only_add_before = all(earlier == ADD for earlier in layers[:index])
            require(dtype.format is not None and only_add_before, "layer-use")
        elif kind == OFFSET:
            require(based and dtype.name not in ("bool", "complex128"), "layer-use")
    return layers

"""`Coded`: a part's finished segments, what they cost, and what they decode to."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from ...format.builder import plus_base
from ...format.framing import stored_size
from ...format.header import ADD, Header
from ...format.indices import DENSE
from ...format.segment import in_layer, read_segment
from ...format.wire.fields import Cursor
from ...format.wire.limits import DEFAULT_LIMITS
from ...tensors.dtypes import Array, DType, narrow, widen
from ...tensors.statistics import products, safe_unit
from ..plan import Layer, Plan
from ..prepared import Prepared
from ..segments import encode_segment
from .parts import Part
from .views import View

# A part's segments in each `add` layer that a tensor may have: offset, factors, and the rest. Each
# is written as if for the first layer, since those that no part uses are left out.
Layers = tuple[Sequence[bytes], Sequence[bytes], Sequence[bytes]]
NO_LAYERS: Layers = (), (), ()


class Subtracter(Protocol):
    """The `Batch` that has coded some views, and so can subtract them without decoding them."""

    views: Sequence[View]

    def subtract(self, places: list[int]) -> list[float]: ...


class Coded:
    """`size` is the bytes that one copy adds to the message, or a few more. `error` is relative to
    the part's energy. A whole tensor that is coded exactly has a `plan` in place of layers."""

    __slots__ = ("error", "layers", "plan", "size", "source")

    def __init__(self, layers: Layers, size: int, error: float, plan: Plan | None = None) -> None:
        self.layers, self.size, self.error, self.plan = layers, size, error, plan
        # Its batch, and its place there.
        self.source: tuple[Subtracter, int] | None = None

    @classmethod
    def of(cls, part: Part, layers: Layers, error: float) -> "Coded":
        size, record = 0, part.record_bytes
        # Among several parts, the layers' kinds are paid for by the one that needs no record.
        kind = part.count == 1 or part.prepared.patch is not None
        for segments in layers:
            if segments:
                size += kind + sum(map(len, segments)) + record * len(segments)
        return cls(layers, size - part.saved_bytes, error) if size else UNSENT


class _Unsent(Coded):
    """Every message shares the one instance, so none may leave anything on it."""

    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        assert not hasattr(self, name)
        super().__setattr__(name, value)


UNSENT: Coded = _Unsent(NO_LAYERS, 0, 1.0)


def as_bytes(segments: Layer, prepared: Prepared) -> list[bytes]:
    context = prepared.context
    return [
        one if isinstance(one, bytes) else b"".join(encode_segment(one, context).parts)
        for one in segments
    ]


def written(plan: Plan, prepared: Prepared) -> Plan:
    return Plan(plan.header, as_bytes(plan.segments, prepared))


def size_of(plan: Plan, prepared: Prepared) -> int:
    """The bytes of a tensor's records, under all of its names."""
    segments, names = as_bytes(plan.segments, prepared), (prepared.context, *prepared.tied)
    return sum([stored_size(plan.header, one.number, one.name, segments) for one in names])


@lru_cache(maxsize=1024)
def _header(dtype: DType, shape: tuple[int, ...], layers: int, sparse: bool) -> Header:
    return Header(dtype, shape, (ADD,) * layers, sparse)


def plan_of(prepared: Prepared, parts: Sequence[Coded]) -> Plan:
    """A tensor's plan, from its parts'."""
    if len(parts) != 1:
        layers: Sequence[Sequence[bytes]]
        layers = [[one for part in parts for one in part.layers[n]] for n in range(len(NO_LAYERS))]
    elif parts[0].plan:
        return Plan(parts[0].plan.header, parts[0].plan.segments)
    else:
        layers = parts[0].layers
    layers = [layer for layer in layers if layer]
    segments = [in_layer(one, n) for n, layer in enumerate(layers) for one in layer]
    sparse = DENSE not in [one[1] for one in segments]
    if prepared.patch or prepared.base is not None:
        moved = [[in_layer(one, n) for one in layer] for n, layer in enumerate(layers)]
        return written(prepared.plan(moved, sparse), prepared)
    context = prepared.context
    return Plan(_header(context.dtype, context.shape, len(layers), sparse), segments)


def decoded(part: Part, coded: Coded) -> Array:
    """What a decoder gets for each of the part's entries, in the working type."""
    prepared, range_ = part.prepared, slice(part.start, part.start + part.size)
    if coded.plan:
        return widen(prepared.elements())
    dtype, positions = prepared.context.dtype, part.positions
    header = _header(dtype, prepared.context.shape, 1, False)
    sums = np.zeros(part.size, dtype.working)
    for data in (one for layer in coded.layers for one in layer):
        segment = read_segment(Cursor(memoryview(data), 0, DEFAULT_LIMITS), header)
        if not segment.positions:
            start = segment.start - part.start
            segment.block.expand(sums[start : start + segment.span], True)
            continue
        own = segment.positions.array()
        places = own - part.start if positions is None else positions.searchsorted(own)
        segment.block.expand(some := sums[places], True)
        sums[places] = some
    if prepared.base is None:
        return widen(narrow(sums, dtype))
    return widen(plus_base(sums, prepared.base[range_], dtype))


def compared(part: Part, coded: Coded) -> tuple[Array, Array]:
    """For each of the part's entries: what it should decode to, and what it does."""
    prepared, start = part.prepared, part.start
    wanted, found = widen(part.values), decoded(part, coded)
    if prepared.base is not None:
        wanted = widen(prepared.wanted[start : start + part.size])
    if (patched := prepared.patched) is not None:
        wanted, found = wanted.copy(), found.copy()
        own = patched[(patched >= start) & (patched < start + part.size)] - start
        wanted[own] = found[own] = 0
    return wanted, found


def true_energy(part: Part) -> tuple[float, float]:
    """A unit, and the sum of squares in it to float64's precision."""
    unit = safe_unit(part.values)
    return unit, products(part.values, part.values, unit)[1]


def true_error(part: Part, coded: Coded) -> float:
    """By decoding, so that it holds whatever the dtype's rounding and the base do."""
    if coded.plan or coded is UNSENT:
        return coded.error
    part.restore()
    unit, energy = true_energy(part)
    return products(*compared(part, coded), unit)[2] / energy

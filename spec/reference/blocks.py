"""Section 8: value blocks."""

from collections.abc import Sequence

from .arithmetic import FLOAT64, WorkingType, working_type
from .dtypes import Dtype, dtype_of
from .fields import Body, ceil_div, unzigzag
from .limits import MAX_ENTRIES, Limits
from .refusals import Refusal, require
from .streams import read_stream
from .tensors import OFFSET, REPLACE

RAW, AFFINE, TABLE, GRID, LOWRANK, STEPS = range(6)
NEXT = ((0, 2), (7, 5), (1, 3), (6, 4), (2, 0), (5, 7), (3, 1), (4, 6))


def read_values(
    body: Body, block: int, count: int, kind: int, dtype: Dtype, version: int, limits: Limits
) -> Sequence[float]:
    """Read any block but `steps`, of a layer of kind `kind`, in a tensor of `dtype`."""
    working = working_type(dtype)
    if block == RAW:
        return _raw(body, count, kind, dtype, version)
    if block == AFFINE:
        return _affine(body, count, working)
    if block == TABLE:
        return _table(body, count, working)
    if block == GRID:
        return _grid(body, count, working)
    return _lowrank(body, count, working, limits)


def _raw(body: Body, count: int, kind: int, dtype: Dtype, version: int) -> Sequence[float]:
    form = body.u8()
    stored, planes = dtype_of(form & 0x7F, version), bool(form & 0x80)
    if kind == REPLACE:
        require(stored == dtype, "raw-dtype")
        elements = _elements(body, count, stored, planes)
        require(dtype.name != "bool" or max(elements) <= 1, "bool")
        return elements
    if kind == OFFSET:
        require(stored.name == f"uint{8 * dtype.size}", "raw-dtype")
        return _elements(body, count, stored, planes)
    if stored.format is None or (stored.name == "float64" and dtype.name != "float64"):
        raise Refusal("raw-dtype")
    elements = _elements(body, count, stored, planes)
    require(all(map(stored.format.is_finite, elements)), "not-finite")
    return [stored.format.widen(bits) for bits in elements]


def _elements(body: Body, count: int, stored: Dtype, planes: bool) -> list[int]:
    if not planes:
        return body.unsigned(count, stored.size)
    elements = _join_planes(body, count, stored.size)
    if stored.format is not None and stored.size >= 2:
        return [_rotate_top_right(bits, stored.size) for bits in elements]
    return elements


def _join_planes(body: Body, count: int, size: int) -> list[int]:
    """Read one stream for each of `size` bytes, lowest byte first."""
    streams = [read_stream(body, count, 8) for _ in range(size)]
    return [int.from_bytes(bytes(joined), "little") for joined in zip(*streams, strict=True)]


def _rotate_top_right(bits: int, size: int) -> int:
    below = 8 * size - 16
    top, rest = divmod(bits, 1 << below)
    return ((top >> 1) | (top & 1) << 15) << below | rest


def _group(body: Body, count: int) -> int:
    group = body.varint()
    require(group <= MAX_ENTRIES, "group")
    return group or count


def _affine(body: Body, count: int, working: WorkingType) -> list[float]:
    z = 63 if working is FLOAT64 else 31
    group = _group(body, count)
    groups = ceil_div(count, group)
    shared = body.varint()
    require(shared - 1 < 2**z, "zero-point")
    scales = working.read(body, groups)
    symbols = [shared - 1] * groups if shared else read_stream(body, groups, z)
    zero_points = [unzigzag(symbol) for symbol in symbols]
    return [
        working.round(working.real(code - zero_points[i // group]) * scales[i // group])
        for i, code in enumerate(read_stream(body, count, 16))
    ]


def _table(body: Body, count: int, working: WorkingType) -> list[float]:
    group = _group(body, count)
    size = body.varint()
    require(1 <= size <= 65536, "table-size")
    tables = working.read(body, ceil_div(count, group) * size)
    codes = read_stream(body, count, 16)
    require(max(codes) < size, "table-code")
    return [tables[i // group * size + code] for i, code in enumerate(codes)]


def _grid(body: Body, count: int, working: WorkingType) -> list[float]:
    form = body.u8()
    require(form < 8, "grid-form")
    trellis = bool(form & 4)
    step, *centroids = working.read(body, 1 + (form & 3))
    state = [0] * 16
    values = []
    for i, code in enumerate(read_stream(body, count, 30)):
        q = unzigzag(code)
        level, negative = abs(q), q < 0
        if trellis:
            s = state[i % 16]
            level, negative = code, (code + s) % 2 == 1
            state[i % 16] = NEXT[s][(code + 1) // 2 % 2]
        if 1 <= level <= len(centroids):
            magnitude = centroids[level - 1]
        else:
            magnitude = working.round(working.real(level) * step)
        values.append(-magnitude if negative else magnitude)
    return values


def _lowrank(body: Body, span: int, working: WorkingType, limits: Limits) -> list[float]:
    columns = body.varint()
    require(columns >= 1 and span % columns == 0, "lowrank-shape")
    rows = span // columns
    r = body.varint()
    require(1 <= r <= min(rows, columns), "lowrank-shape")
    require(r * max(rows, columns) <= MAX_ENTRIES, "lowrank-shape")
    require(r <= limits.max_factor_rank, "limit-factor-rank")
    (scale,) = working.read(body, 1)
    weights = read_stream(body, r, 15)
    left = read_stream(body, r * rows, 16)
    right = read_stream(body, r * columns, 16)

    a = [
        [_signed(weights[k] * unzigzag(left[k * rows + y]), 16) for y in range(rows)]
        for k in range(r)
    ]
    b = [[unzigzag(right[k * columns + x]) for x in range(columns)] for k in range(r)]
    sums = (sum(a[k][y] * b[k][x] for k in range(r)) for y in range(rows) for x in range(columns))
    return [working.round(working.real(_signed(total, 32)) * scale) for total in sums]


def _signed(value: int, bits: int) -> int:
    """Keep the low bits of an integer, as two's complement."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def read_steps(body: Body, class_counts: list[int], dtype: Dtype) -> list[int]:
    """Read a `steps` block, which is the only one that depends on the index encoding's fields."""
    steps = [s for count in class_counts if count for s in _join_planes(body, count, dtype.size)]
    return [(s + 1) % 256**dtype.size for s in steps]

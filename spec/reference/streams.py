"""Section 9: streams, with the coders `none` and `rice` and the choice of rANS tables."""

from .byte_coders import EXPANDERS
from .fields import BitString, Body, ceil_div
from .rans import read_rans
from .refusals import Refusal, require

NONE, RICE, RANS, CONTEXTS, ZSTD, DEFLATE = range(6)
PLUG_IN = 255
_NAME_BYTES = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789_.-")


def read_stream(body: Body, n: int, w: int, *, classes: bool = False) -> list[int]:
    """Read a `stream(n, w)`. `classes` marks the class streams of 9.4, which may not nest."""
    coder = body.u8()
    require(coder <= DEFLATE or coder == PLUG_IN, "coder")
    require(not (classes and coder == CONTEXTS), "contexts")
    width = body.u8()
    require(width <= w, "width")
    packed_bytes = ceil_div(n * width, 8)
    if coder == NONE:
        return _unpack(body.take(packed_bytes), n, width)
    if coder == RICE:
        return _rice(body, n, width)
    if coder == RANS:
        return read_rans(body, width, 1, [0] * n)
    if coder == CONTEXTS:
        return _rans_with_contexts(body, n, width)
    if coder == PLUG_IN:
        _skip_plug_in(body)
        raise Refusal("coder-missing")
    expand = EXPANDERS["zstd" if coder == ZSTD else "deflate"]
    return _unpack(expand(body.take(body.varint()), packed_bytes), n, width)


def _unpack(data: bytes, n: int, width: int) -> list[int]:
    bits = BitString(data)
    symbols = [bits.read(width) for _ in range(n)]
    bits.finish()
    return symbols


def _rice(body: Body, n: int, width: int) -> list[int]:
    shift = body.u8()
    require(shift <= width, "shift")
    bits = BitString(body.take(body.varint()))
    symbols = []
    for _ in range(n):
        z = bits.zeros(24)
        symbols.append(bits.read(width) if z == 24 else (z << shift) + bits.read(shift))
    require(max(symbols) < 2**width, "symbol")
    bits.finish()
    return symbols


def _rans_with_contexts(body: Body, n: int, width: int) -> list[int]:
    columns = body.varint()
    require(columns >= 1 and n % columns == 0, "contexts")
    tables = body.u8()
    require(1 <= tables <= 32, "contexts")
    floor = body.u8()
    row_classes = read_stream(body, n // columns, 8, classes=True)
    column_classes = read_stream(body, columns, 8, classes=True)
    choices = [min(max(y + x - floor, 0), tables - 1) for y in row_classes for x in column_classes]
    return read_rans(body, width, tables, choices)


def _skip_plug_in(body: Body) -> None:
    """Check a plug-in's fields. This decoder has no plug-in to expand the payload with."""
    length = body.u8()
    require(1 <= length <= 64, "coder-name")
    require(_NAME_BYTES.issuperset(body.take(length)), "coder-name")
    body.take(body.varint())

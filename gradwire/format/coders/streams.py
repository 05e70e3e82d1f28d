"""Reading a stream under any coder, and writing one under the coder asked for or the smallest."""

from ..._kernels import native
from ...tensors.dtypes import Array, Buffer
from ..wire.fields import Cursor, varint
from ..wire.refusals import refuse
from .byte_coded import NAMES, PLUG_IN, ByteCoded, write_byte_coded
from .packed import NONE, Packed, pack, packed_size
from .rans import MAX_TABLES, RANS, RANS_WITH_CONTEXTS, Contexts, Rans, RansPlan
from .rice import RICE, Rice, RicePlan
from .stored import Stored, symbols_of

AUTO = "auto"

# An entropy coder must save a hundredth of the packed size to be worth its time on both sides.
_SAVING = 0.01
# Coding a plane of fractions would double the time, for less than a hundredth of the element.
_SAVING_FOR_SPEED = 0.035
# Beyond this a table costs less than a Rice code's rounding to whole bits.
_RICE_UP_TO = 1 << 13
_SAMPLED_FROM = 1 << 15


def read_stream(cursor: Cursor, count: int, widest: int, nested: bool = False) -> Stored:
    coder = cursor.u8("coder")
    if coder > RANS_WITH_CONTEXTS and coder not in NAMES and coder != PLUG_IN:
        raise cursor.unassigned("coder", "coder", coder)
    width = cursor.u8("width")
    if width > widest:
        raise refuse("width", f"a stream has a width of {width}, where at most {widest} is allowed")
    if coder == NONE:
        return Packed(cursor, count, width)
    if coder == RANS:
        return Rans(cursor, count, width)
    if coder == RICE:
        return Rice(cursor, count, width)
    if coder != RANS_WITH_CONTEXTS:
        return ByteCoded(cursor, count, width, coder)
    if nested:
        raise refuse("contexts", "the classes of a stream have contexts of their own")
    return Rans(cursor, count, width, _read_contexts(cursor, count))


def _read_contexts(cursor: Cursor, count: int) -> Contexts:
    columns = cursor.varint("context columns")
    if not columns or count % columns:
        raise refuse("contexts", f"{count} symbols do not make rows of {columns}")
    tables = cursor.u8("tables")
    if not 1 <= tables <= MAX_TABLES:
        raise refuse("contexts", f"a stream has {tables} tables, not 1 to {MAX_TABLES}")
    floor = cursor.u8("floor")
    row_classes = read_stream(cursor, count // columns, 8, nested=True)
    return Contexts(row_classes, read_stream(cursor, columns, 8, nested=True), tables, floor)


def write_stream(
    symbols: Array,
    widest: int,
    coder: str = AUTO,
    *,
    decaying: bool = False,
    width: int | None = None,
    contexts: Contexts | None = None,
    prefer_speed: bool = False,
) -> list[Buffer]:
    """`decaying` says that small symbols are the common ones. `width` spares a pass, if known.
    `prefer_speed` says that the stream is a small part of its block, so its size matters less."""
    if width is None:
        width = native.symbol_width(symbols)
    if contexts and width and coder in (AUTO, "rans"):
        classes = [symbols_of(contexts.row_classes), symbols_of(contexts.column_classes)]
        fields = [varint(classes[1].size) + bytes((contexts.tables, contexts.floor))]
        fields += [part for side in classes for part in write_stream(side, 8)]
        return RansPlan(symbols, width, decaying, contexts, prefer_speed).write(fields)
    if coder == AUTO:
        plan = _smallest(symbols, width, decaying, prefer_speed)
        if plan:
            return plan.write()
    elif coder == "rans":
        return RansPlan(symbols, width, decaying).write()
    elif coder == "rice":
        return RicePlan(symbols, width).write()
    elif coder != "none":
        # A byte coder finds nothing in symbols that straddle bytes.
        whole = max(8, 1 << (max(width, 1) - 1).bit_length())
        return write_byte_coded(symbols, min(whole, widest), coder)
    return [bytes((NONE, width)), pack(symbols, width)]


def _smallest(
    symbols: Array, width: int, decaying: bool, prefer_speed: bool
) -> RansPlan | RicePlan | None:
    count, saving = symbols.size, _SAVING_FOR_SPEED if prefer_speed else _SAVING
    least = packed_size(count, width) * (1 - saving)
    best: RansPlan | RicePlan | None = None
    if decaying and least > 3 and count <= _RICE_UP_TO:
        rice = RicePlan(symbols, width)
        if rice.size < least:
            best, least = rice, rice.size
    if least > 12 and not _looks_uniform(symbols, width, saving):
        rans = RansPlan(symbols, width, decaying, prefer_speed=prefer_speed)
        if rans.size < least:
            rans.add_lanes()
            best = rans
    return best


def _looks_uniform(symbols: Array, width: int, saving: float) -> bool:
    """Whether a sample shows that a coder would fall well short of the saving."""
    if symbols.itemsize > 1 or symbols.size < _SAMPLED_FROM:
        return False
    return native.sampled_entropy(symbols) > 1000 * width * (1 - 0.75 * saving)

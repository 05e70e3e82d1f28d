"""Safetensors: a length, a JSON header, and the tensors' bytes end to end.

The safetensors package writes only tensors that are all in memory, and reads float8 only with
torch. So the format is read and written here, and the tests hold it to that package.
"""

import json
from typing import Any

from ..failures import Failure, damaged
from ..files import File, length_of
from .checkpoint import Array, Checkpoint, Form
from .elements import read_elements, write_elements

_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_NOTES = "__metadata__"
# The format's own cap.
_MAX_HEADER_BYTES = 100_000_000


def read(file: File) -> Checkpoint:
    length = int.from_bytes(file.read(8), "little")
    if length > min(_MAX_HEADER_BYTES, length_of(file) - 8):
        raise damaged(f"the safetensors header claims {length:,} bytes: the file is cut or damaged")
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(f"the safetensors header is not valid JSON: {error}") from None
    notes = header.pop(_NOTES, None)
    if notes is not None and not _is_text_map(notes):
        raise damaged(f"the safetensors header's {_NOTES} is not a map of text to text")
    forms, starts = {}, {}
    for name, entry in header.items():
        forms[name], starts[name] = _entry(name, entry)
    _check_cover(forms, starts, length_of(file) - 8 - length)

    def fetch(name: str) -> Array:
        file.seek(8 + length + starts[name])
        return read_elements(file, forms[name])

    return Checkpoint(forms, fetch, metadata={"safetensors": notes} if notes else {})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise damaged(f"the safetensors header has {key!r} twice")
        found[key] = value
    return found


def _is_text_map(notes: object) -> bool:
    return isinstance(notes, dict) and all(type(x) is str for x in (*notes, *notes.values()))


def _entry(name: str, entry: object) -> tuple[Form, int]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)
        ):
            if code not in _DTYPES:
                raise Failure(f"tensor {name!r} has the dtype {code!r}, which gradwire lacks")
            form = Form.named(_DTYPES[code], tuple(shape))
            if len(shape) > 64 or form.nbytes != end - start:
                raise damaged(f"the shape of tensor {name!r} does not fit its {end - start} bytes")
            return form, start
    raise damaged(f"the safetensors header's entry for {name!r} is malformed")


def _check_cover(forms: dict[str, Form], starts: dict[str, int], available: int) -> None:
    end = 0
    for name in sorted(forms, key=lambda name: (starts[name], forms[name].nbytes)):
        if starts[name] != end:
            raise damaged(f"tensor {name!r} overlaps another, or follows a gap")
        end += forms[name].nbytes
    if end != available:
        raise damaged(f"the header describes {end:,} bytes of tensors, and {available:,} follow it")


def write(file: File, tensors: Checkpoint) -> None:
    forms = tensors.forms
    if _NOTES in forms:
        raise Failure(f"safetensors reserves the name {_NOTES!r}: write .npz or .pt")
    # Wider elements lie first, so that each tensor is aligned for readers that map the file.
    starts, end = {}, 0
    for name in sorted(forms, key=lambda name: -forms[name].dtype.itemsize):
        starts[name], end = end, end + forms[name].nbytes
    notes = tensors.metadata.get("safetensors")
    header: dict[str, Any] = {_NOTES: notes} if _is_text_map(notes) else {}
    for name, form in forms.items():
        if form.dtype.name not in _CODES:
            raise Failure(f"safetensors has no {form.dtype} for {name!r}: write .npz or .pt")
        span = starts[name], starts[name] + form.nbytes
        header[name] = {"dtype": _CODES[form.dtype.name], "shape": form.shape, "data_offsets": span}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in forms:
        file.seek(8 + len(text) + starts[name])
        write_elements(file, tensors[name])

"""A tensor's elements as they lie in a file."""

from typing import Any

import numpy as np

from ..failures import damaged
from .checkpoint import Array, Form

# A zip member makes a copy of all that one call asks for.
_CHUNK_BYTES = 1 << 22


def read_elements(file: Any, form: Form, fortran: bool = False) -> Array:
    """The caller has checked that the file claims to be long enough."""
    memory = np.empty(form.nbytes, np.uint8)
    rest = memory.data
    while rest:
        taken = file.readinto(rest[:_CHUNK_BYTES])
        if not taken:
            raise damaged("the file ends in the middle of a tensor")
        rest = rest[taken:]
    try:
        return memory.view(form.dtype).reshape(form.shape, order="F" if fortran else "C")
    except ValueError:
        raise damaged(f"no array has the shape {form.shape}") from None


def write_elements(file: Any, array: Array) -> None:
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

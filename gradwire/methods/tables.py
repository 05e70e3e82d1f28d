"""Rounding to a table of levels, which several quantizers share."""

from typing import Any, NamedTuple

import numpy as np

from .._kernels import native
from ..format.values import Block, TableBlock
from ..tensors.dtypes import U8, U16, Array, widen
from .context import Context


def code_type(levels: int) -> np.dtype[Any]:
    return U8 if levels <= 256 else U16


class GivenCodes(NamedTuple):
    """A table, and the code of each of the layer's values."""

    table: Array
    codes: Array

    def round(self, values: Array, offset: int, context: Context) -> Block:
        return TableBlock.single(self.table, self.codes[offset : offset + values.size])


class Buckets(NamedTuple):
    """A table, in which a value's code is the number of edges at or below it."""

    table: Array
    edges: Array

    def round(self, values: Array, offset: int, context: Context) -> Block:
        codes = np.empty(values.size, code_type(self.edges.size + 1))
        native.bucket(widen(values), self.edges, codes)
        return TableBlock.single(self.table, codes)

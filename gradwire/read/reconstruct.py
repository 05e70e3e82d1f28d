"""From a stored tensor to the array, or the `Sparse`, that a caller gets."""

from typing import Any

import numpy as np

from ..errors import DecodeError
from ..format.base import Base, base_elements
from ..format.builder import TensorBuilder, build_entries
from ..format.header import ADD
from ..format.parser import StoredTensor
from ..format.segment import LAST
from ..format.wire.refusals import out_of_memory, refuse
from ..tensors.dtypes import Array, to_fill
from ..tensors.frameworks import Converter
from ..tensors.sparse import Sparse

# NumPy's own limit, which a reader who raises max_rank can meet.
_NUMPY_MAX_RANK = 64 if int(np.__version__.split(".")[0]) >= 2 else 32


class TensorDecoder:
    """The decoder of one stored tensor. `advance` uses up the segments that have been read."""

    __slots__ = ("_builder", "_tensor", "_threads", "elements")

    def __init__(
        self,
        tensor: StoredTensor,
        base: Base | None,
        dense: bool,
        threads: int,
        memory: Array | None = None,
    ) -> None:
        self._tensor, self._threads = tensor, threads
        self._builder: TensorBuilder | None = None
        header = tensor.header
        if header.sparse and not dense:
            return
        if len(header.shape) > _NUMPY_MAX_RANK:
            why = f"NumPy has no arrays of rank {len(header.shape)}"
            raise refuse("limit-rank", why).at(tensor.key)
        base_values = base_elements(base, tensor.key, header) if header.based else None
        if base_values is not None:
            check_base(tensor, base_values)
        # Fresh pages are zero already, and the system need never touch those that stay so.
        zeroed = header.sparse and memory is None
        try:
            unfinished = tensor.parsed and not tensor.parsed[-1][0][LAST]
            if base_values is not None and unfinished and ADD in header.kinds:
                # The caller gets control back before the last segment, and may change the base.
                base_values = base_values.copy()
            if memory is None:
                memory = (np.zeros if zeroed else to_fill)(header.size, header.dtype.numpy)
            self._builder = TensorBuilder(header, memory, base_values, zeroed, threads)
        except MemoryError:
            raise out_of_memory().at(tensor.key, tensor.offset) from None
        self.elements = memory

    def advance(self, last: bool = False, has_gaps: bool = False) -> None:
        """The result of a tensor that `has_gaps`, where segments are lost, cannot be checked."""
        if self._builder:
            results = self._tensor.results
            if results and "dense" in results:
                (self.elements[:],) = results["dense"]
                return
            try:
                self._builder.build(self._tensor.segments(), last)
                if results is not None:
                    results["dense"] = (self.elements.copy(),)
                if last and (checks := self._tensor.header.checks) and not has_gaps:
                    checks.check_result(self.elements)
            except (DecodeError, MemoryError) as error:
                raise located(error, self._tensor) from error.__cause__
            self._tensor.parsed = []

    def wait(self) -> None:
        """Afterwards no thread is at work on the tensor, so it can be copied."""
        if self._builder:
            self._builder.wait()

    def finish(self, convert: Converter = np.asarray, has_gaps: bool = False) -> Any:
        header = self._tensor.header
        if self._builder:
            self.advance(True, has_gaps)
            return convert(self.elements.reshape(header.shape))
        results = self._tensor.results
        try:
            if not (entries := results and results.get("entries")):
                entries = build_entries(header, list(self._tensor.segments()), self._threads)
            if results is not None:
                results["entries"], entries = entries, tuple(one.copy() for one in entries)
            positions, values = entries
        except (DecodeError, MemoryError) as error:
            raise located(error, self._tensor) from error.__cause__
        return Sparse(convert(positions), convert(values), header.shape)


def check_base(tensor: StoredTensor, base: Array) -> None:
    if checks := tensor.header.checks:
        try:
            checks.check_base(base)
        except DecodeError as error:
            raise located(error, tensor) from None


def check_values(tensor: StoredTensor) -> None:
    """Decodes the segments read so far, one at a time, and keeps nothing."""
    header = tensor.header
    if tensor.results:
        return
    for segment in tensor.segments():
        try:
            if segment.positions:
                segment.positions.array()
            if header.kinds[segment.layer] == ADD:
                segment.block.check(header.dtype.working)
            else:
                segment.block.elements()
        except (DecodeError, MemoryError) as error:
            raise located(error, tensor, segment.offset) from error.__cause__
    if tensor.results is not None:
        tensor.results["checked"] = ()


def located(
    error: DecodeError | MemoryError, tensor: StoredTensor, offset: int | None = None
) -> DecodeError:
    refusal = out_of_memory() if isinstance(error, MemoryError) else error
    return refusal.at(tensor.key, offset or tensor.offset)

"""`Accumulator`: the weighted sum of messages, straight from their bytes.

A message is decoded and checked in full before any sum changes, and its sparse tensors stay sparse
throughout. Arithmetic is one rounded product and one rounded sum a value, in the order of arrival.
Threads decode side by side, and take turns only to change or read the sums.
"""

import copy
import math
import sys
import threading
from numbers import Real
from typing import Any, Self

import numpy as np

from .._kernels import NOTHING, ieee, native
from ..errors import InputError, MismatchError, NonFiniteError
from ..format.parser import StoredTensor
from ..format.values.block import saturated
from ..format.wire.limits import Limits, limits_or_default
from ..format.wire.refusals import refuse
from ..tensors.dtypes import F32, F64, Array, Buffer, DType, narrow, widen
from ..tensors.expected import Expected
from ..tensors.frameworks import converter_for
from ..tensors.sparse import Sparse
from ..tensors.statistics import largest, moments
from ..tensors.structure import Key, pack
from ..threads import thread_count
from .decode import parse
from .reconstruct import TensorDecoder

_AS_ARRAYS = converter_for("numpy")


class _Sum:
    """A float or complex tensor. Each real value is paired with the weight of those who sent it."""

    def __init__(self, dtype: DType, size: int) -> None:
        self.parts = 2 if dtype.numpy.kind == "c" else 1
        self.pairs = np.zeros((size * self.parts, 2), F64 if dtype.size == 8 * self.parts else F32)
        # No sum can exceed this, so overflow is foreseen without looking at the sums.
        self.bound = 0.0


def _spread_over_entries(tensor: StoredTensor) -> bool:
    low_rank = any(segment.block.is_factored for segment in tensor.segments)
    return low_rank or tensor.header.transform is not None


def _checked_weight(weight: Any) -> float:
    number: Any = weight.item() if getattr(weight, "ndim", None) == 0 else weight
    if not isinstance(number, float | Real) or number < 0 or not number <= sys.float_info.max:
        raise InputError(f"weight must be a finite number of at least 0, not {weight!r}")
    return float(number)


class Accumulator:
    """Adds messages of any codecs that hold the tensors of `like`.

    Floats are summed in float32, or float64 for float64 tensors and wherever float32 lacks
    the range. Integer and bool tensors are counters and flags, which no average suits: the result
    is their elementwise maximum over the messages, whatever the weights. With `max_norm`, a message
    whose floats have a greater 2-norm is scaled down to it first.

    Any threads may share one. A copy or a pickle has sums of its own.
    """

    def __init__(
        self,
        like: Any,
        *,
        max_norm: float | None = None,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        if max_norm is not None and not (isinstance(max_norm, float | Real) and max_norm > 0):
            raise InputError(f"max_norm must be above 0, not {max_norm!r}")
        self._expected, self._max_norm = Expected(like), max_norm
        self._limits, self._threads = limits_or_default(limits, True), thread_count(threads)
        self._converters = self._expected.converters()
        self._lock = threading.RLock()
        self.reset()

    @property
    def count(self) -> int:
        """How many messages have been added."""
        with self._lock:
            self._check_whole()
            return self._count

    @property
    def weight(self) -> float:
        """Their total weight."""
        with self._lock:
            self._check_whole()
            return self._weight

    def reset(self) -> None:
        """Empties the accumulator."""
        sums = {
            key: _Sum(dtype, math.prod(shape))
            for key, (dtype, shape) in self._expected.forms.items()
            if dtype.is_float or dtype.numpy.kind == "c"
        }
        with self._lock:
            self._changing = True
            self._sums, self._count, self._weight = sums, 0, 0.0
            self._maxima: dict[Key, Array] = {}
            self._spread: Key | None = None
            self._changing = False

    @ieee
    def add(self, data: Buffer, weight: float = 1.0) -> None:
        """Raises, and changes nothing, if the message is damaged, mismatched or not finite.

        An interrupted call adds all of the message or none, as `count` then shows, or else leaves
        the accumulator refusing every use until `reset()`.
        """
        weight = _checked_weight(weight)
        floats: list[tuple[Key, Array, Array, float]] = []
        others, spread = {}, None
        for tensor in self._parsed(data):
            key = tensor.key
            if spread is None and _spread_over_entries(tensor):
                spread = key
            decoded = TensorDecoder(tensor, None, key not in self._sums, self._threads).finish(
                _AS_ARRAYS
            )
            if key in self._sums:
                floats.append((key, *self._reals(key, decoded)))
            else:
                others[key] = decoded
        factor = weight * self._clipping([values for _, _, values, _ in floats])
        with self._lock:
            self._check_whole()
            staged = [self._stage(*one, factor, weight) for one in floats]
            maxima = {
                key: np.asarray(np.maximum(self._maxima.get(key, values), values))
                for key, values in others.items()
            }
            # Only an interrupt can stop what follows. Undoing it would take a copy of every sum.
            self._changing = True
            for own, pairs, positions, values, bound in staged:
                if values.size and own.parts == 1:
                    native.accumulate(values, positions, factor, weight, pairs)
                elif values.size:
                    native.accumulate(values, positions, factor, 0.0, pairs)
                    # The values have been used, so their memory can say if either part was sent.
                    real, imaginary = values[::2], values[1::2]
                    np.copyto(real, imaginary, where=real == 0)
                    native.accumulate(values, positions, 0.0, weight, pairs)
                own.pairs, own.bound = pairs, bound
            self._maxima, self._count, self._weight = maxima, self._count + 1, self._weight + weight
            self._spread = spread if self._spread is None else self._spread
            self._changing = False

    def sum(self) -> Any:
        """The weighted sum, in float32 or wider so that it does not overflow a narrow dtype."""
        with self._lock:
            self._check_whole()
            sums = {key: own.pairs[:, 0].copy() for key, own in self._sums.items()}
            return self._results(sums, False)

    @ieee
    def mean(self, over: str = "all") -> Any:
        """The sum over the total weight, in the dtypes of `like`.

        With `over="senders"`, each entry is divided by the weight of the messages in which it is
        not zero. Transformed and low-rank layers touch every entry, so they are refused.
        """
        if over not in ("all", "senders"):
            raise InputError(f"over must be 'all' or 'senders', not {over!r}")
        with self._lock:
            self._check_whole()
            if not self._weight:
                raise InputError("there is no mean yet: no message with any weight has been added")
            if over == "senders" and self._spread is not None:
                why = "a transformed or low-rank layer has no senders for single entries"
                raise InputError(f"mean(over='senders') cannot be taken: {why}").at(self._spread)
            means = {key: self._mean(own, over) for key, own in self._sums.items()}
            return self._results(means, True)

    def __getstate__(self) -> dict[str, Any]:
        # Sums change in place, so even a shallow copy needs its own.
        with self._lock:
            self._check_whole()
            return vars(self) | {"_sums": copy.deepcopy(self._sums), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def _check_whole(self) -> None:
        if self._changing:
            why = "a call was interrupted while it changed the sums"
            raise InputError(f"the accumulator may hold part of a message, since {why}: reset() it")

    def _mean(self, own: _Sum, over: str) -> Array:
        sums, weights = own.pairs.T
        mean: Array
        with np.errstate(over="ignore"):
            if over == "all":
                mean = sums / self._weight
            else:
                senders: Array = np.repeat(weights[:: own.parts], own.parts)
                mean = np.divide(sums, senders, out=np.zeros_like(sums), where=senders > 0)
        # Rounding can lift a mean of the very largest values past them.
        native.clamp(mean)
        return mean

    def _parsed(self, data: Buffer) -> list[StoredTensor]:
        try:
            return parse(data, self._limits, "entries", self._expected)[1]
        except MismatchError as error:
            if error.refusal != "base-digest":
                raise
            why = "the message is a difference from a base, which an Accumulator cannot add"
            raise refuse("base-digest", why) from None

    def _reals(self, key: Key, decoded: Any) -> tuple[Array, Array, float]:
        """A tensor's positions, its values as reals, and the largest of their magnitudes."""
        sparse = isinstance(decoded, Sparse)
        positions, values = (
            (decoded.indices, decoded.values) if sparse else (NOTHING, decoded.ravel())
        )
        if values.dtype.kind == "c":
            values = values.view(values.real.dtype)
            positions = (2 * positions[:, None] + np.arange(2)).ravel()
        values = widen(values)
        try:
            return positions, values, largest(values)
        except NonFiniteError:
            raise NonFiniteError("the message holds NaN or infinity, and was not added").at(
                key
            ) from None

    def _clipping(self, tensors: list[Array]) -> float:
        if self._max_norm is None:
            return 1.0
        found = [moments(values) for values in tensors]
        unit = max((one.unit for one in found), default=1.0)
        norm = math.sqrt(
            math.fsum(one.squares * (one.unit / unit) * (one.unit / unit) for one in found)
        )
        return min(1.0, self._max_norm / unit / norm) if norm else 1.0

    def _stage(
        self, key: Key, positions: Array, values: Array, top: float, factor: float, weight: float
    ) -> tuple[_Sum, Array, Array, Array, float]:
        own = self._sums[key]
        pairs, bound = own.pairs, own.bound + factor * top
        if not max(bound, self._weight + weight) < math.inf:
            raise NonFiniteError("the sum could overflow float64, so nothing was added").at(key)
        # float32 would lose a small factor itself, or its product with small values.
        tiny = 0 < factor < 2.0**-60 or 0 < weight < 2.0**-60
        tiny = tiny or (0 < factor < 1 and 0 < factor * top < 2.0**-100)
        if pairs.dtype == F32 and (tiny or max(bound, self._weight + weight) > 2.0**127):
            pairs = pairs.astype(F64)
        return own, pairs, positions, values.astype(pairs.dtype, copy=False), bound

    def _results(self, reals: dict[Key, Array], as_like: bool) -> Any:
        results = {}
        for key, (dtype, shape) in self._expected.forms.items():
            if key not in reals:
                values = self._maxima[key].copy() if self._count else np.zeros(shape, dtype.numpy)
            else:
                values, parts = reals[key], self._sums[key].parts
                if as_like:
                    wide = F64 if dtype.size == 8 * parts else F32
                    values = saturated(values, wide) if values.dtype != wide else values
                    values = narrow(values, dtype)
                values = values.view(f"c{2 * values.itemsize}") if parts == 2 else values
            results[key] = self._converters[key](values.reshape(shape))
        return pack(self._expected.structure, results)

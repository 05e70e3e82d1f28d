"""What an `Encoder` remembers, and its saved form, which every later release must still load."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...errors import GradwireError, InputError
from ...format.wire.limits import Limits
from ...methods.plan import MethodState
from ...read.decode import decode
from ...tensors.dtypes import BY_NAME, Array
from ...tensors.inputs import read_tensor
from ...tensors.sparse import Sparse
from ...tensors.structure import Key
from ..encode import encode
from .residual import Residual

STATE_VERSION = 1


@dataclass(frozen=True)
class Totals:
    """`bytes_in` counts tensors dense. The squares are over the floats, residual included."""

    messages: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    squared_input: float = 0.0
    squared_error: float = 0.0

    @property
    def ratio(self) -> float:
        """Bytes in for each byte out."""
        return self.bytes_in / self.bytes_out if self.bytes_out else 0.0

    @property
    def error(self) -> float:
        """|x - decoded|^2 / |x|^2."""
        return self.squared_error / self.squared_input if self.squared_input else 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.messages + other.messages,
            self.bytes_in + other.bytes_in,
            self.bytes_out + other.bytes_out,
            self.squared_input + other.squared_input,
            self.squared_error + other.squared_error,
        )


@dataclass(frozen=True)
class Stats:
    """For the `last` step, and in `total`."""

    last: Totals
    total: Totals


def new_epoch() -> bytes:
    return os.urandom(16)


@dataclass(frozen=True, eq=False)
class EncoderState:
    """An encoder changes by replacing its whole state, which no interrupt can leave half done."""

    seed: int
    step: int = 0
    residuals: dict[Key, Residual] = field(default_factory=dict)
    warm: dict[Key, MethodState] = field(default_factory=dict)
    last: Totals = Totals()
    total: Totals = Totals()

    # The rest is not saved.
    # What a `Pending` was prepared against. A value, so that it lasts through copying.
    epoch: bytes = field(default_factory=new_epoch)
    # The globs that some step has had the chance to match.
    checked_globs: frozenset[str] = frozenset()
    # Former residuals' memory, so that a step need not ask the system for fresh pages. Whoever
    # wants one pops it.
    spares: dict[Key, Array] = field(default_factory=dict)
    # The residuals that no other encoder can see. Only these may become spares.
    private: frozenset[Key] = frozenset()
    # Whether another encoder has this epoch too, and so may commit the same `Pending`.
    shared: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Arrays become gradwire messages: plain bytes, exact, and checksummed."""
        residuals = {}
        for key, (dtype, shape, values, positions) in self.residuals.items():
            tensor = (
                values.reshape(shape) if positions is None else Sparse(positions, values, shape)
            )
            residuals[key] = {"dtype": dtype.name, "values": encode(tensor, "raw")}
        return {
            "version": STATE_VERSION,
            "seed": str(self.seed),
            "step": self.step,
            "residuals": residuals,
            "warm": {
                key: encode({name: np.asarray(x) for name, x in state.to_arrays().items()}, "raw")
                for key, state in self.warm.items()
            },
            "last": asdict(self.last),
            "total": asdict(self.total),
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "EncoderState":
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if version != STATE_VERSION:
            raise InputError(
                f"expected an Encoder's state of version {STATE_VERSION}, not {version!r}"
            )
        try:
            state = cls(
                int(saved["seed"]),
                saved["step"],
                {key: _residual(key, one) for key, one in saved["residuals"].items()},
                {key: _warm(message) for key, message in saved["warm"].items()},
                Totals(**saved["last"]),
                Totals(**saved["total"]),
            )
            if not isinstance(state.step, int) or state.step < 0:
                raise ValueError(f"its step is {state.step!r}")
            math.fsum(astuple(state.last) + astuple(state.total))
        except (GradwireError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"the Encoder's state is damaged: {error!r}") from error
        return state


def _load(message: bytes) -> Any:
    # Raw values take a byte each, and a sparse entry counts eight more for its position.
    limits = Limits(max_bytes=4 * len(message), max_rank=64)
    return decode(message, dense=False, limits=limits)


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    return values


def _residual(key: Key, saved: Mapping[str, Any]) -> Residual:
    dtype, source = BY_NAME[saved["dtype"]], read_tensor(key, _load(saved["values"]))
    if not dtype.is_float or source.values.dtype != dtype.working:
        raise ValueError(f"a residual for {dtype.name} is {source.dtype.name}")
    return Residual(dtype, source.shape, _finite(source.values), source.positions)


class SavedState(NamedTuple):
    """A method's state as it was loaded, until that method next takes it up."""

    arrays: dict[str, Any]

    def to_arrays(self) -> dict[str, Any]:
        return self.arrays


def _warm(message: bytes) -> SavedState:
    arrays = _load(message).items()
    return SavedState({name: _finite(x) if x.ndim else float(x) for name, x in arrays})

"""What `budget` and `lowrank` remember of a tensor between an `Encoder`'s messages."""

from typing import Any, NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from ..plan import MethodState
from .forecast import NOTCHES


class PastForecast(NamedTuple):
    """Sizes and errors as coding corrected them, for this `energy`, and reused `age` times."""

    curves: Array
    age: float
    energy: float
    flatness: float


class WarmStart(NamedTuple):
    """`basis` starts the next subspace iteration."""

    basis: Array | None = None
    forecast: PastForecast | None = None

    @classmethod
    def of(cls, state: MethodState | None) -> "WarmStart":
        if state is None or isinstance(state, cls):
            return state or cls()
        arrays = state.to_arrays()
        basis, past = arrays.get("basis"), [arrays.get(name) for name in PastForecast._fields]
        usable = np.shape(arrays.get("curves", ())) == (2, NOTCHES.size)
        usable = usable and all(isinstance(number, float) for number in past[1:])
        forecast = PastForecast._make(past) if usable else None
        return cls(basis if isinstance(basis, np.ndarray) else None, forecast)

    def to_arrays(self) -> dict[str, Any]:
        basis = {} if self.basis is None else {"basis": self.basis}
        return basis | (self.forecast._asdict() if self.forecast else {})

"""What `budget` and `lowrank` remember of a tensor between an `Encoder`'s messages."""

from typing import Any, NamedTuple

import numpy as np

from ...tensors.dtypes import F32, Array
from ..plan import MethodState

# A part's history: the logarithms of its true size and error over their forecasts, and for how many
# messages it has had something to send and sent nothing.
SIZE_BIAS, ERROR_BIAS, WAITED = range(HISTORY_FIELDS := 3)


class WarmStart(NamedTuple):
    """`basis` has each part's directions on its shorter side, to start the next search from.
    `history` has a row for each part."""

    basis: Array | None = None
    history: Array | None = None

    @classmethod
    def of(cls, state: MethodState | None) -> "WarmStart":
        if isinstance(state, cls):
            return state
        arrays = state.to_arrays() if state else {}
        basis, history = arrays.get("basis"), arrays.get("history")
        return cls(
            basis.astype(F32).ravel() if isinstance(basis, np.ndarray) else None,
            history if getattr(history, "shape", ())[1:] == (HISTORY_FIELDS,) else None,
        )

    def to_arrays(self) -> dict[str, Any]:
        return {name: one for name, one in zip(self._fields, self, strict=True) if one is not None}


def stacked(bases: list[Array | None]) -> Array | None:
    """The bases of a stack's matrices, with zeros for those that have none."""
    if len(bases) == 1:
        return bases[0]
    if not (size := max([0 if one is None else one.size for one in bases])):
        return None
    return np.concatenate([np.zeros(size, F32) if one is None else one for one in bases])

"""What a lossy method is given: the values to approximate, apart from those that travel exactly."""

from collections.abc import Sequence

import numpy as np

from ..errors import NonFiniteError
from ..format.header import ADD, REPLACE, Header
from ..format.transforms import StoredTransform
from ..tensors.arrays import Source
from ..tensors.dtypes import Array, narrow, widen
from ..tensors.statistics import require_finite
from .context import Context
from .entries import Entries
from .exact import plan_exact
from .plan import Layer, MethodState, NoRounding, Plan
from .segments import cut


class Prepared:
    """A tensor that is ready for a lossy method.

    `entries` are its values, or `with_residual` if an `Encoder` has added one, less the `base`.
    Any that are not finite are zero there, and go in `patch` as they are. `state` is what the
    method left for this tensor in the last message.
    """

    __slots__ = (
        *("base", "context", "entries", "patch", "patched", "source", "state", "tied", "wanted"),
    )

    def __init__(
        self,
        context: Context,
        source: Source,
        base: Array | None,
        with_residual: Entries | None,
        state: MethodState | None,
    ) -> None:
        self.context, self.source, self.base, self.state = context, source, base, state
        self.entries = with_residual or Entries(source.values, source.positions)
        # The array's further names under the same budget. Each repeats its segments.
        self.tied: list[Context] = []
        self.patch: Entries | None = None
        # Where the patch lies among the entries.
        self.patched: Array | None = None
        if not context.dtype.is_float or (self.base is None and not context.keep_nonfinite):
            return
        if self.base is not None:
            if not context.keep_nonfinite:
                require_finite(source.values)
            # What a difference should decode to.
            self.wanted = with_residual.values if with_residual else source.dense()
            with np.errstate(all="ignore"):
                self.entries = Entries(widen(self.wanted) - widen(self.base))
        try:
            require_finite(self.entries.values)
        except NonFiniteError:
            self._set_aside()

    @property
    def copies(self) -> int:
        return 1 + len(self.tied)

    def _set_aside(self) -> None:
        source, values = self.source, widen(self.entries.values).copy()
        self.patched = np.flatnonzero(~np.isfinite(values))
        positions = self.entries.subset(self.patched).positions
        assert positions is not None
        if source.positions is None:
            self.patch = Entries(source.values[positions], positions)
        else:
            elements = np.zeros(positions.size, source.dtype.numpy)
            _, here, there = np.intersect1d(positions, source.positions, True, True)
            elements[here] = source.values[there]
            self.patch = Entries(elements, positions)
        values[self.patched] = 0
        self.entries = Entries(values, self.entries.positions)

    def without_patched(self) -> Entries:
        """For methods that a zero in place of a patched value would mislead."""
        if self.patched is None:
            return self.entries
        return self.entries.subset(np.delete(np.arange(self.entries.values.size), self.patched))

    def elements(self) -> Array:
        """For each entry, the element that an exact method would send."""
        context = self.context
        values = self.entries.values if self.base is None else self.wanted
        if values.dtype == context.dtype.numpy and self.patch is None:
            return values
        elements = narrow(widen(values), context.dtype).copy()
        if self.patch:
            elements[self.patched] = self.patch.values
        return elements

    def exact(self) -> Plan:
        context, source = self.context, self.source
        if context.dtype.is_float:
            source = Source(context.dtype, context.shape, self.elements(), self.entries.positions)
        return plan_exact(context, source, self.base)

    def plan(
        self, layers: Sequence[Layer], sparse: bool, transform: StoredTransform | None = None
    ) -> Plan:
        """From `add` layers, none of them empty. `sparse` says that none has a dense segment."""
        context, kinds = self.context, (ADD,) * len(layers)
        segments = [segment for layer in layers for segment in layer]
        if self.patch:
            segments += cut(len(kinds), self.patch, NoRounding(), context)
            kinds += (REPLACE,)
        transform, based = transform if layers else None, self.base is not None
        sparse = sparse and not based and not transform
        return Plan(Header(context.dtype, context.shape, kinds, sparse, based, transform), segments)

"""What a lossy method is given: the values to approximate, apart from those that travel exactly."""

from collections.abc import Callable
from copy import copy

import numpy as np

from ..errors import NonFiniteError
from ..format.header import ADD, REPLACE, Header
from ..format.segment import Segment
from ..format.transforms import StoredTransform
from ..format.values import RawBlock
from ..tensors.arrays import Source
from ..tensors.dtypes import Array, narrow, widen
from ..tensors.statistics import require_finite
from .context import Context, Entries, Plan
from .exact import plan_exact
from .layout import cut
from .stage import SEGMENT_VALUES

Layer = list[Callable[[], Segment]]


class Prepared:
    """`entries` are the tensor's values, less the base; or `carried`, which are those plus a
    residual. Any that arithmetic cannot carry are zero there, and go in `patch` as they are."""

    __slots__ = ("context", "entries", "patch", "patched", "tied")

    def __init__(self, context: Context, carried: Entries | None = None) -> None:
        source = context.source
        self.context = context
        self.entries = carried or Entries(source.values, source.positions)
        # The array's further names under the same budget. Each repeats its segments.
        self.tied: list[Context] = []
        self.patch: Entries | None = None
        # Where the patch lies among the entries.
        self.patched: Array | None = None
        if not context.dtype.is_float or (context.base is None and not context.keep):
            return
        if context.base is not None:
            if not context.keep:
                require_finite(source.values)
            with np.errstate(all="ignore"):
                self.entries = Entries(widen(source.dense()) - widen(context.base))
        try:
            require_finite(self.entries.values)
        except NonFiniteError:
            self._set_aside()

    @property
    def copies(self) -> int:
        return 1 + len(self.tied)

    def _set_aside(self) -> None:
        source, values = self.context.source, widen(self.entries.values).copy()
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
        if context.base is not None:
            return context.source.dense()
        if self.entries.values.dtype == context.dtype.numpy and self.patch is None:
            return self.entries.values
        elements = narrow(widen(self.entries.values), context.dtype).copy()
        if self.patch:
            elements[self.patched] = self.patch.values
        return elements

    def exact(self) -> Plan:
        context = copy(self.context)
        if context.dtype.is_float and context.base is None:
            context.source = Source(
                context.dtype, context.shape, self.elements(), self.entries.positions
            )
        return plan_exact(context)

    def plan(
        self, layers: list[Layer], sparse: bool, transform: StoredTransform | None = None
    ) -> Plan:
        """From `add` layers, none of them empty. `sparse` says that none has a dense segment."""
        context, kinds = self.context, (ADD,) * len(layers)
        makers = [maker for layer in layers for maker in layer]
        if self.patch:
            makers += cut(
                len(kinds), self.patch, lambda x, _: RawBlock(x, True), context, SEGMENT_VALUES
            )
            kinds += (REPLACE,)
        transform, based = transform if layers else None, context.base is not None
        sparse = sparse and not based and not transform
        return Plan(Header(context.dtype, context.shape, kinds, sparse, based, transform), makers)

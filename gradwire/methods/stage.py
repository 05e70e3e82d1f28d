"""The kinds of stage that a codec is made of."""

import dataclasses
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..errors import CodecError
from ..format.transforms import StoredTransform
from ..format.values import Block, TableBlock
from ..format.values.block import saturated
from ..format.values.table import MAX_SIZE
from ..tensors.dtypes import F64, I64, U8, U16, Array, widen
from ..tensors.statistics import largest, require_finite
from .context import Context, Entries, Plan

if TYPE_CHECKING:
    from .codec import Codec
    from .prepared import Prepared

# Long enough to hide a segment's framing and tables, short enough for its codes to stay in cache.
SEGMENT_VALUES = 1 << 18

# Makes the block for some values, given where they start among those that were prepared for.
Rounder = Callable[[Array, int], Block]


def options_of(method: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(method) if dataclasses.is_dataclass(method) else ()


class Stage:
    name: ClassVar[str]

    def __add__(self, other: "Stage | Codec | str") -> "Codec":
        from .codec import Codec

        return Codec.of(self) + other

    def __str__(self) -> str:
        fields = options_of(self)
        given = [
            (f.name, getattr(self, f.name)) for f in fields if getattr(self, f.name) != f.default
        ]
        options = ", ".join(f"{name}={str(value).lower()}" for name, value in given)
        name = getattr(self, "name", type(self).__name__.lower())
        return f"{name}({options})" if options else name

    def _one_of(self, *options: str) -> None:
        if sum(getattr(self, option) is not None for option in options) != 1:
            raise CodecError(
                f"{self.name} takes exactly one of {', '.join(f'{o}=' for o in options)}"
            )

    def _integer(self, option: str, least: int, most: int = (1 << 63) - 1) -> None:
        """Checks an option that may be None, and stores it as a plain int."""
        value = getattr(self, option)
        whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if value is not None:
            if isinstance(value, bool) or not whole or not least <= value <= most:
                reach = f"from {least} to {most}" if most >> 62 == 0 else f"of at least {least}"
                raise self._wrong(option, f"an integer {reach}")
            object.__setattr__(self, option, int(value))

    def _number(self, option: str, allowed: Callable[[Any], bool], what: str) -> None:
        value = getattr(self, option)
        if value is not None:
            if isinstance(value, bool) or not isinstance(value, Real) or not allowed(value):
                raise self._wrong(option, what)
            # An integer can be too large for a float.
            object.__setattr__(self, option, float(value) if value < 1e308 else np.inf)

    def _fraction(self, option: str) -> None:
        self._number(option, lambda value: 0 < value <= 1, "above 0 and at most 1")

    def _positive(self, option: str) -> None:
        self._number(option, lambda value: 0 < value < 1e308, "a finite number above 0")

    def _choice(self, option: str, *choices: object) -> None:
        value = getattr(self, option)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self._wrong(option, " or ".join(str(choice).lower() for choice in choices))

    def _wrong(self, option: str, what: str) -> CodecError:
        return CodecError(f"{self.name}: {option} must be {what}, not {getattr(self, option)!r}")


class Transform(Stage):
    def stored(self, context: Context) -> StoredTransform:
        raise NotImplementedError

    def forward(self, values: Array, context: Context, limit: float) -> Array | None:
        """The coefficients, or None if a magnitude is above `limit`. Refuses non-finite values."""
        if largest(values) > limit:
            return None
        wide = widen(values)
        wide = wide.copy() if wide is values else wide
        self.stored(context).apply(wide, context.shape, inverse=False)
        return wide


class Selector(Stage):
    """Chooses which values to send. A selector from outside the package defines `select`."""

    def select(self, values: Array, context: Context) -> Any:
        """Distinct indices into `values`, a flat, finite, read-only array, in any order."""
        raise NotImplementedError

    def omega(self, d: int) -> float | None:
        """The variance bound on `d` values, or None if the method is biased."""
        return None

    def kept(self, d: int) -> int:
        """The most values that may be chosen out of `d`."""
        return d

    def choose(self, entries: Entries, context: Context) -> Entries:
        """Refuses non-finite values among all the entries, chosen or not."""
        chosen = np.asarray(self.select(_guarded(entries.values), context)).ravel()
        if chosen.size and chosen.dtype.kind not in "iu":
            raise CodecError(f"{self} must select integer indices, not {chosen.dtype}")
        places = np.unique(chosen)
        inside = not places.size or 0 <= places[0] <= places[-1] < entries.values.size
        if places.size != chosen.size or not inside:
            raise CodecError(f"{self} selected an index twice, or one that is out of range")
        return entries.subset(places.astype(I64))


class Quantizer(Stage):
    """Rounds values. A quantizer from outside the package defines `quantize`."""

    def quantize(self, values: Array, context: Context) -> tuple[Any, Any]:
        """(levels, codes) for `values`, a flat, finite, read-only array that is not empty: at most
        65,536 finite levels, and for each value the index of the level that it decodes to."""
        raise NotImplementedError

    def omega(self, d: int) -> float | None:
        """The variance bound on `d` values, or None if the method is biased."""
        return None

    @property
    def overshoots(self) -> bool:
        """Whether its error can exceed its input, so that feedback must scale its output down."""
        return True

    @property
    def segment_values(self) -> int:
        return SEGMENT_VALUES

    def layers(self, entries: Entries, context: Context) -> list[tuple[Entries, Rounder]]:
        return [(entries, self.prepare(entries.values, context))]

    def prepare(self, values: Array, context: Context) -> Rounder:
        """Looks at all the values. It, or the rounder, refuses non-finite ones."""
        levels, codes = self.quantize(_guarded(values), context)
        levels, codes = np.asarray(levels, F64), np.asarray(codes).ravel()
        if levels.ndim != 1 or not 1 <= levels.size <= MAX_SIZE or not np.isfinite(levels).all():
            raise CodecError(f"{self} must give from 1 to {MAX_SIZE} finite levels")
        if codes.size != values.size or codes.dtype.kind not in "iub":
            raise CodecError(f"{self} must give an integer code for each of {values.size} values")
        if codes.min() < 0 or codes.max() >= levels.size:
            raise CodecError(f"{self} gave a code that is not one of its {levels.size} levels")
        table, codes = (
            saturated(levels, context.dtype.working),
            codes.astype(code_type(levels.size)),
        )
        return lambda part, start: TableBlock.single(table, codes[start : start + part.size])


class Layered(Stage):
    """Does the work of selector and quantizer both, and so stands alone."""

    # Whether one allowance covers all the tensors that a rule matches.
    spans: ClassVar[bool] = False

    def plan(self, tensors: "list[Prepared]", framing: int) -> list[Plan]:
        """`framing` is the bytes of the message that belong to no tensor."""
        raise NotImplementedError

    def safest(self, plans: "dict[Prepared, Plan]") -> Plan | None:
        """Of one array's plans under several allowances, one that keeps within them all."""
        raise NotImplementedError


def code_type(levels: int) -> np.dtype[Any]:
    return U8 if levels <= 256 else U16


def _guarded(values: Array) -> Array:
    require_finite(values)
    view = widen(values).view()
    view.flags.writeable = False
    return view

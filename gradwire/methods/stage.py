"""The four kinds of stage, and the `Codec` that `+` makes of them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from ..errors import CodecError, InputError
from ..format.coders.registry import DEFINED_IN_FULL, coder_names, find_coder
from ..format.transforms import StoredTransform
from ..format.values.block import saturated
from ..format.values.table import MAX_SIZE
from ..tensors.dtypes import F64, I64, Array, widen
from ..tensors.statistics import largest, require_finite
from .batch import Batch, Blocks
from .context import Context
from .entries import Entries
from .options import Method
from .parsing import parse_stages, unknown
from .plan import SEGMENT_VALUES, Plan, Rounding
from .prepared import Prepared
from .segments import ENCODINGS
from .tables import GivenCodes, code_type

_ORDER = ("transform", "selector", "quantizer", "index", "coder")


class Stage(Method):
    @property
    def takes_batches(self) -> bool:
        """Whether it can take many small tensors at once, with the result that each has alone."""
        return False

    def __add__(self, other: "Stage | Codec | str") -> "Codec":
        return Codec.of(self) + other


class Transform(Stage):
    """An orthonormal change of basis, which the decoder undoes."""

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

    # Whether its positions can travel as seeds.
    is_seeded: ClassVar[bool] = False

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
        chosen = np.asarray(self.select(_read_only(entries.values), context)).ravel()
        if chosen.size and chosen.dtype.kind not in "iu":
            raise CodecError(f"{self} must select integer indices, not {chosen.dtype}")
        places = np.unique(chosen)
        inside = not places.size or 0 <= places[0] <= places[-1] < entries.values.size
        if places.size != chosen.size or not inside:
            raise CodecError(f"{self} selected an index twice, or one that is out of range")
        return entries.subset(places.astype(I64))

    def choose_batch(self, batch: Batch) -> Batch:
        """`choose` for whole tensors in the working type, if it `takes_batches`."""
        raise NotImplementedError


class Quantizer(Stage):
    """Rounds values. A quantizer from outside the package defines `quantize`."""

    # Whether it keeps every bit; and if so, whether it tries to save bytes all the same.
    is_exact: ClassVar[bool] = False
    shrinks: ClassVar[bool] = True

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

    def layers(self, entries: Entries, context: Context) -> list[tuple[Entries, Rounding]]:
        return [(entries, self.prepare(entries.values, context))]

    def prepare(self, values: Array, context: Context) -> Rounding:
        """Looks at all the values. It, or its rounding, refuses non-finite ones."""
        levels, codes = self.quantize(_read_only(values), context)
        levels, codes = np.asarray(levels, F64), np.asarray(codes).ravel()
        if levels.ndim != 1 or not 1 <= levels.size <= MAX_SIZE or not np.isfinite(levels).all():
            raise CodecError(f"{self} must give from 1 to {MAX_SIZE} finite levels")
        if codes.size != values.size or codes.dtype.kind not in "iub":
            raise CodecError(f"{self} must give an integer code for each of {values.size} values")
        if codes.min() < 0 or codes.max() >= levels.size:
            raise CodecError(f"{self} gave a code that is not one of its {levels.size} levels")
        table = saturated(levels, context.dtype.working)
        return GivenCodes(table, codes.astype(code_type(levels.size)))

    def write_batch(self, batch: Batch, decode: bool) -> Blocks:
        """One block for each tensor, none of them empty, if it `takes_batches`. It refuses
        non-finite values. The blocks need their `values` only with `decode`."""
        raise NotImplementedError


class Layered(Stage):
    """Does the work of selector and quantizer both, and so stands alone."""

    # Whether one allowance covers all the tensors that a rule matches.
    spans_tensors: ClassVar[bool] = False

    @property
    def total_bytes(self) -> int | None:
        """That allowance, if it is a fixed size."""
        return None

    def plan(self, tensors: list[Prepared], framing: int) -> list[Plan]:
        """`framing` is the bytes of the message that belong to no tensor."""
        raise NotImplementedError

    def safest(self, plans: dict[Prepared, Plan]) -> Plan | None:
        """Of one array's plans under several allowances, one that keeps within them all."""
        raise NotImplementedError


def _read_only(values: Array) -> Array:
    require_finite(values)
    view = widen(values).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class Codec:
    """At most one stage of each kind. `str(codec)` parses back, and `+` joins codecs and stages."""

    transform: Transform | None = None
    selector: Selector | None = None
    quantizer: Quantizer | Layered | None = None
    index: str = "auto"
    coder: str = "auto"

    def __post_init__(self) -> None:
        for slot, kind in zip(_ORDER, (Transform, Selector, Quantizer | Layered), strict=False):
            if not isinstance(getattr(self, slot), kind | None):
                raise CodecError(f"{getattr(self, slot)!r} is not a {slot}")
        if self.index not in ENCODINGS:
            raise unknown("index encoding", self.index, ENCODINGS)
        if self.coder not in ("auto", *DEFINED_IN_FULL) and not find_coder(self.coder):
            raise unknown("coder", self.coder, coder_names())
        if isinstance(self.quantizer, Layered) and (self.transform or self.selector):
            raise CodecError(
                f"{self.quantizer.name} chooses its own layers: no stage may precede it"
            )

    @classmethod
    def parse(cls, text: str) -> "Codec":
        if not isinstance(text, str):
            raise CodecError(f"expected a codec string, not {type(text).__name__}")
        return parse_codec(text).checked()

    @classmethod
    def of(cls, codec: "Codec | Stage | str") -> "Codec":
        if isinstance(codec, Codec):
            return codec
        if isinstance(codec, str):
            return parse_codec(codec)
        if isinstance(codec, Transform):
            return cls(transform=codec)
        if isinstance(codec, Selector):
            return cls(selector=codec)
        if isinstance(codec, Quantizer | Layered):
            return cls(quantizer=codec)
        raise CodecError(f"expected a codec string, a Codec or a stage, not {type(codec).__name__}")

    def checked(self) -> Self:
        """The rule that only a whole codec can be held to."""
        if self.index == "seeded" and not (self.selector and self.selector.is_seeded):
            raise CodecError("index(seeded) can give only the positions that randk draws")
        return self

    def _stages(self) -> dict[str, Stage | str]:
        found = {slot: getattr(self, slot) for slot in _ORDER}
        return {slot: stage for slot, stage in found.items() if stage not in (None, "auto")}

    def __add__(self, other: "Codec | Stage | str") -> "Codec":
        left, right = self._stages(), Codec.of(other)._stages()
        # Nothing depends on which of index and coder comes first.
        rank = {slot: min(place, 3) for place, slot in enumerate(_ORDER)}
        if left.keys() & right.keys() or any(rank[a] > rank[b] for a in left for b in right):
            raise CodecError(
                f"{other} cannot follow {self}: a codec has at most one each of "
                f"{', '.join(_ORDER)}, in that order"
            )
        return Codec(**left, **right)  # type: ignore[arg-type]

    def __str__(self) -> str:
        stages = self._stages().items()
        texts = [
            f"{slot}({stage})" if isinstance(stage, str) else str(stage) for slot, stage in stages
        ]
        return " + ".join(texts) or "coder(auto)"

    @cached_property
    def is_exact(self) -> bool:
        """Whether it keeps every bit. A codec of only `index` and `coder` is `lossless`."""
        last = self.quantizer
        exact = last is None or (isinstance(last, Quantizer) and last.is_exact)
        return exact and not (self.transform or self.selector)

    @cached_property
    def shrinks(self) -> bool:
        """Whether it tries to save bytes on the tensors that it keeps exactly."""
        last = self.quantizer
        return last.shrinks if self.is_exact and isinstance(last, Quantizer) else True

    @cached_property
    def takes_batches(self) -> bool:
        """Whether small tensors can go through it together."""
        return all(isinstance(one, Stage) and one.takes_batches for one in self._stages().values())

    @cached_property
    def spans_tensors(self) -> bool:
        """Whether one allowance covers all the tensors of a rule, as under `budget`."""
        return isinstance(self.quantizer, Layered) and self.quantizer.spans_tensors

    @property
    def total_bytes(self) -> int | None:
        """The size that those tensors share, if the codec fixes one: a budget's `bytes=`."""
        return self.quantizer.total_bytes if isinstance(self.quantizer, Layered) else None

    def omega(self, d: int) -> float | None:
        """The bound in E|C(x) - x|^2 <= omega |x|^2 for `d` values; None if biased or unknown."""
        if not isinstance(d, Integral) or d < 0:
            raise InputError(f"d must be a number of values, not {d!r}")
        if isinstance(self.quantizer, Layered):
            return None
        # Transforms are orthonormal, so they change no norm.
        d = max(int(d), 1)
        first = self.selector.omega(d) if self.selector else 0.0
        kept = self.selector.kept(d) if self.selector else d
        second = self.quantizer.omega(kept) if self.quantizer else 0.0
        return None if first is None or second is None else first + second + first * second


@lru_cache(maxsize=256)
def parse_codec(text: str) -> Codec:
    codec = Codec()
    for stage in parse_stages(text):
        codec += Codec(**stage) if isinstance(stage, dict) else stage
    return codec

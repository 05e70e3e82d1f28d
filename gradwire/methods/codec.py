"""`Codec`: the stages that a codec string stands for."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Self

from ..errors import CodecError, InputError
from ..format.coders.registry import DEFINED_IN_FULL, coder_names, find_coder
from .exact import Lossless
from .layout import ENCODINGS
from .selectors.randk import RandK
from .spelling import unknown
from .stage import Layered, Quantizer, Selector, Stage, Transform

_ORDER = ("transform", "selector", "quantizer", "index", "coder")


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
        from .parsing import parse

        if not isinstance(text, str):
            raise CodecError(f"expected a codec string, not {type(text).__name__}")
        return parse(text).checked()

    @classmethod
    def of(cls, codec: "Codec | Stage | str") -> "Codec":
        if isinstance(codec, Codec):
            return codec
        if isinstance(codec, str):
            from .parsing import parse

            return parse(codec)
        if isinstance(codec, Transform):
            return cls(transform=codec)
        if isinstance(codec, Selector):
            return cls(selector=codec)
        if isinstance(codec, Quantizer | Layered):
            return cls(quantizer=codec)
        raise CodecError(f"expected a codec string, a Codec or a stage, not {type(codec).__name__}")

    def checked(self) -> Self:
        """The rule that only a whole codec can be held to."""
        if self.index == "seeded" and not isinstance(self.selector, RandK):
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
        return not (self.transform or self.selector) and isinstance(self.quantizer, Lossless | None)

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

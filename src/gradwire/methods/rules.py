"""Which codec each tensor gets: one for all, globs by name, or a function."""

from collections.abc import Callable, Hashable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from ..errors import CodecError
from ..layers.header import Key
from .codec import Codec
from .stage import Layered, Stage

OneCodec: TypeAlias = str | Codec | Stage
CodecLike: TypeAlias = (
    OneCodec | Mapping[str, OneCodec] | Callable[[str, tuple[int, ...], np.dtype[Any]], OneCodec]
)


def spans(codec: Codec) -> bool:
    return isinstance(codec.quantizer, Layered) and codec.quantizer.spans


class Rules:
    """Outside a mapping, a tensor's name is its number as text."""

    def __init__(self, given: CodecLike, check: Callable[[Codec], object] = id) -> None:
        """`check` may refuse a codec, as soon as the codec is known."""
        self._check = check
        self._function = given if callable(given) and not isinstance(given, type) else None
        self._globs: dict[str, Codec] = {}
        self.only: Codec | None = None
        if isinstance(given, Mapping):
            if not all(isinstance(glob, str) for glob in given):
                raise CodecError("the keys of a mapping of rules are globs, such as '*.bias'")
            self._globs = {glob: Codec.of(codec).checked() for glob, codec in given.items()}
        elif not self._function:
            self.only = Codec.of(given).checked()  # type: ignore[arg-type]
        known = [self.only] if self.only else list(self._globs.values())
        for codec in known:
            check(codec)
        # Whether some tensors may have to be planned together.
        self.may_span = bool(self._function) or any(map(spans, known))

    def find(
        self, key: Key, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> tuple[Hashable, Codec]:
        """What identifies the rule, and its codec."""
        if self.only:
            return None, self.only
        if self._function:
            codec = Codec.of(self._function(str(key), shape, dtype)).checked()
            self._check(codec)
            return str(codec), codec
        for glob, codec in self._globs.items():
            if glob == key or fnmatchcase(str(key), glob):
                return glob, codec
        raise CodecError("no rule matches this tensor; a last rule for '*' would").at(key)


def codec_for(rules: CodecLike, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Codec:
    """The codec that `encode` would give a tensor of this name, shape and dtype."""
    return Rules(rules).find(name, shape, dtype)[1]

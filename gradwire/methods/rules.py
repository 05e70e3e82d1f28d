"""Which codec each tensor gets: one for all, globs by name, or a function."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from ..errors import CodecError, quoted, warn_caller
from ..tensors.structure import Key
from .schedules import HOW_TO_CHOOSE, check_rule
from .stage import Codec, Stage


@dataclass(frozen=True)
class Rule:
    """A tensor's codec. The tensors of a message that have equal rules share one `budget`."""

    codec: Codec
    group: str

    def __post_init__(self) -> None:
        if not isinstance(self.group, str):
            raise CodecError(f"a rule's group is text, not {quoted(self.group)}")
        object.__setattr__(self, "codec", Codec.of(self.codec).checked())

    def __hash__(self) -> int:
        # A plug-in's stage need not be hashable.
        return hash(self.group)


OneCodec: TypeAlias = str | Codec | Stage | Rule
CodecLike: TypeAlias = (
    OneCodec | Mapping[str, OneCodec] | Callable[[str, tuple[int, ...], np.dtype[Any]], OneCodec]
)


def _as_rule(given: Any, group: str | None = None) -> Rule:
    if isinstance(given, Rule):
        return given
    codec = Codec.of(given)
    return Rule(codec, str(codec) if group is None else group)


class Rules:
    """The rules of one message. Outside a mapping, a tensor's name is its number as text."""

    def __init__(self, given: CodecLike, check: Callable[[Codec], object] = id) -> None:
        """`check` may refuse a codec, as soon as the codec is known."""
        self._check = check
        self._function = given if callable(given) and not isinstance(given, type) else None
        self.globs: dict[str, Rule] = {}
        # The globs that have given some tensor its codec.
        self.used: set[str] = set()
        self.only: Rule | None = None
        if isinstance(given, Mapping):
            if not all(isinstance(glob, str) for glob in given):
                raise CodecError("the keys of a mapping of rules are globs, such as '*.bias'")
            self.globs = {glob: _as_rule(codec, glob) for glob, codec in given.items()}
        elif self._function:
            check_rule(self._function)
        else:
            self.only = _as_rule(given, "")
        known = [rule.codec for rule in ([self.only] if self.only else self.globs.values())]
        for codec in known:
            check(codec)
        # Whether some tensors may have to be planned together.
        self.may_span = bool(self._function) or any(codec.spans_tensors for codec in known)

    def find(self, key: Key, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Rule:
        if self.only:
            return self.only
        if self._function:
            try:
                given = self._function(str(key), shape, dtype)
            except TypeError as error:
                # With a frame below this one, the call was accepted and the fault lies within.
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                raise CodecError(f"{error}: {HOW_TO_CHOOSE}") from None
            rule = _as_rule(given)
            self._check(rule.codec)
            return rule
        for glob, rule in self.globs.items():
            if glob == key or fnmatchcase(str(key), glob):
                self.used.add(glob)
                return rule
        raise CodecError("no rule matches this tensor; a last rule for '*' would").at(key)

    def warn_unused(self) -> None:
        """For when every tensor has been through `find`."""
        warn_unused(self.globs, self.used)


def warn_unused(globs: Iterable[str], used: Collection[str]) -> None:
    # With no tensors there is nothing to judge by, and "*" is there for whatever may be left.
    unused = [quoted(glob) for glob in globs if glob not in used and glob != "*"] if used else []
    if unused:
        warn_caller(
            f"no tensor gets the codec given for {', '.join(unused)}: a glob must match a whole "
            "name, and the first glob that matches wins"
        )


def codec_for(rules: CodecLike, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Codec:
    """The codec that `encode` would give a tensor of this name, shape and dtype."""
    return Rules(rules).find(name, shape, dtype).codec


def match_rules(
    rules: CodecLike,
    forms: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]],
    *,
    warn: bool = True,
) -> dict[str, Rule]:
    """The `Rule` that `encode` would give each tensor, from its name and `(shape, dtype)`.

    With `warn`, globs that no tensor falls to get a `GradwireWarning`.
    """
    checked = Rules(rules)
    found = {
        name: checked.find(name, tuple(shape), dtype) for name, (shape, dtype) in forms.items()
    }
    if warn:
        checked.warn_unused()
    return found

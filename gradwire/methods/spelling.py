"""Errors that offer the nearest valid spelling."""

from collections.abc import Iterable

from ..errors import CodecError, quoted


def unknown(kind: str, word: object, known: Iterable[str]) -> CodecError:
    from difflib import get_close_matches

    choices = list(known)
    near = get_close_matches(str(word)[:100], choices, 1, 0.5)
    hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(choices) or 'none'}"
    return CodecError(f"unknown {kind} {quoted(word)}: {hint}")

"""Codec strings. Nothing is evaluated: a value is a number, percentage, truth value or word."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import CodecError, quoted
from .options import Method, options_of

# `catalog` fills this in, since the methods depend on this module.
METHODS: dict[str, type[Method]] = {}
PRESETS = {
    "topk_int8": "topk(ratio=0.1) + affine(bits=8, symmetric=true, block=tensor)",
    "sparseloco": "topk(k=64, tile=64) + codebook(bins=4, sigmas=6)",
    "demo": "dct(tile=64) + topk(k=32, tile=64)",
}

_STAGE = re.compile(r"([a-z_][a-z0-9_]*)(?:\(([^()]*)\))?(?:\+(?=.)|\Z)")
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_NUMBER = re.compile(r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))(?:e([+-]?[0-9]{1,4}))?(%?)")
_WORDS = {"true": True, "false": False, "inf": float("inf")}
_LONGEST = 1024


def parse_stages(text: str) -> Iterator[Any]:
    """Each method in turn; or, for `index(...)` and `coder(...)`, a dict of that one choice."""
    if len(text) > _LONGEST:
        raise CodecError(f"a codec string has at most {_LONGEST} characters")
    if split := re.search(r"[0-9.]\s+[0-9.]", text):
        raise CodecError(f"a number in {quoted(text)} has a space in it, at {split.group()!r}")
    squeezed, at = "".join(text.lower().split()), 0
    while at < len(squeezed) or not at:
        match = _STAGE.match(squeezed, at)
        if not match:
            raise CodecError(
                f"cannot read the codec {quoted(text)} from {quoted(squeezed[at:])} on: expected "
                "stages such as topk(ratio=0.01), joined by +"
            )
        name, arguments, at = match[1], match[2] or "", match.end()
        if name not in PRESETS:
            yield {name: arguments} if name in ("index", "coder") else _method(name, arguments)
        elif arguments:
            raise CodecError(f"the preset {name} takes no options; it stands for {PRESETS[name]}")
        else:
            yield from parse_stages(PRESETS[name])


def _method(name: str, arguments: str) -> object:
    if name not in METHODS:
        raise unknown("method", name, [*METHODS, *PRESETS, "index", "coder"])
    method = METHODS[name]
    fields = options_of(method)
    known, options = [field.name for field in fields], {}
    for argument in arguments.removesuffix(",").split(",") if arguments else ():
        option, equals, value = argument.partition("=")
        if not equals or not value:
            example = f"{name}({known[0]}=...)" if known else f"{name}, which has none"
            raise CodecError(f"{quoted(argument)} is not an option with a value, as in {example}")
        if option not in known:
            raise unknown(f"option of {name}", option, known)
        if option in options:
            raise CodecError(f"{name} is given {option} twice")
        options[option] = _value(value)
    for field in fields:
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in options:
            raise CodecError(f"{name} needs {field.name}=")
    return method(**options)


def _value(text: str) -> object:
    if _INTEGER.fullmatch(text):
        return int(text)
    if number := _NUMBER.fullmatch(text):
        # Moving the exponent rounds once, so that 7% is the same float as 0.07.
        return float(f"{number[1]}e{int(number[2] or 0) - 2 * len(number[3])}")
    return _WORDS.get(text, text)


def unknown(kind: str, word: object, known: Iterable[str]) -> CodecError:
    """An error that offers the nearest valid spelling."""
    from difflib import get_close_matches

    choices = list(known)
    near = get_close_matches(str(word)[:100], choices, 1, 0.5)
    hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(choices) or 'none'}"
    return CodecError(f"unknown {kind} {quoted(word)}: {hint}")

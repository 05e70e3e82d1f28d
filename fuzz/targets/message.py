"""Whole messages: every way to read one must agree with `decode`."""

import zlib
from typing import Any

import numpy as np

import gradwire as gw

from ..seeds import messages as seeds
from .common import arguments_for, attempt, bits, prepare, refused

__all__ = ["check", "prepare", "seeds"]


def blank(decoded: Any) -> Any:
    if isinstance(decoded, dict):
        return {key: blank(tensor) for key, tensor in decoded.items()}
    if isinstance(decoded, list):
        return [blank(tensor) for tensor in decoded]
    # Not zeros, so that an element left unwritten shows.
    return (
        np.full(decoded.size * decoded.itemsize, 1, np.uint8)
        .view(decoded.dtype)
        .reshape(decoded.shape)
    )


def check(data: bytes) -> None:
    options, choice = arguments_for(data), zlib.crc32(data)
    decoded = attempt(gw.decode, data, threads=1 + choice % 2, **options)
    assert type(attempt(gw.verify, data, **options)) is (
        type(decoded) if refused(decoded) else type(None)
    )
    entries = attempt(gw.decode, data, dense=False, **options)
    assert refused(entries) == refused(attempt(gw.verify, data, dense=False, **options))
    info = attempt(gw.inspect, data)
    if refused(info):
        assert refused(decoded) and refused(entries)
        return
    attempt(lambda: info.metadata)
    assert sum(field.size for field in gw.annotate(data)) == len(data)
    if refused(decoded):
        assert refused(entries) or isinstance(decoded, gw.LimitError)
        return
    expected = bits(decoded)
    assert isinstance(entries, gw.LimitError) or bits(entries) == expected
    if choice & 2:
        assert bits(gw.decode(data, like=decoded, **options)) == expected
    else:
        assert bits(gw.decode(data, out=blank(decoded), threads=2, **options)) == expected

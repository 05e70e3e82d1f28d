"""Codec strings: each is refused as a `CodecError`, or parses to a codec that prints back."""

from collections.abc import Iterator

import gradwire as gw


def prepare() -> None:
    from . import common

    common.prepare()


def seeds() -> Iterator[bytes]:
    for listing in gw.catalog():
        if listing.kind in ("index", "coder"):
            yield f"topk(ratio=1%) + {listing.kind}({listing.name})".encode()
            continue
        yield listing.name.encode()
        options = [option + "4" if option.endswith("=") else option for option in listing.options]
        for chosen in (*options, ", ".join(options)):
            yield f"{listing.name}({chosen})".encode()
            yield f"rotate + {listing.name}({chosen}) + affine(bits=4)".encode()


def check(data: bytes) -> None:
    try:
        codec = gw.Codec.parse(data.decode("utf-8", "surrogateescape"))
    except gw.CodecError as error:
        str(error)
        return
    assert gw.Codec.parse(str(codec)) == codec

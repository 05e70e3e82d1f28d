"""Section 9.5: expanding the payloads of `zstd` and `deflate`."""

import zlib

from .refusals import Refusal, require

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_STEP = 256
_ZSTD_MAX_WINDOW = 2**27


def expand_deflate(payload: bytes, length: int) -> bytes:
    inflater = zlib.decompressobj(wbits=-15)
    try:
        # The spare byte shows a surplus, and avoids a cap of 0, which zlib takes as no cap.
        data = inflater.decompress(payload, length + 1)
    except zlib.error:
        raise Refusal("payload") from None
    require(len(data) == length and inflater.eof and not inflater.unused_data, "payload")
    return data


def expand_zstd(payload: bytes, length: int) -> bytes:
    try:
        import zstandard
    except ImportError:
        raise Refusal("coder-missing") from None
    # The library also knows skippable and pre-RFC frames, which have other magic numbers.
    require(payload.startswith(_ZSTD_MAGIC), "payload")
    try:
        # The library allocates whatever size a frame declares, so that is checked first.
        frame = zstandard.get_frame_parameters(payload)
        require(frame.content_size == length and frame.dict_id == 0, "payload")
        require(frame.window_size <= _ZSTD_MAX_WINDOW, "payload")
        # Its one-shot call would accept a frame that declares size 0 without reading it.
        expander = zstandard.ZstdDecompressor(max_window_size=_ZSTD_MAX_WINDOW).decompressobj()
        # The expander has no cap on its output, so it is fed a little at a time.
        data = bytearray()
        for at in range(0, len(payload), _ZSTD_STEP):
            require(not expander.eof and len(data) <= length, "payload")
            data += expander.decompress(payload[at : at + _ZSTD_STEP])
    except zstandard.ZstdError:
        raise Refusal("payload") from None
    require(len(data) == length and expander.eof and not expander.unused_data, "payload")
    return bytes(data)


EXPANDERS = {"zstd": expand_zstd, "deflate": expand_deflate}

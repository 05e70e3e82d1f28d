"""zstd and deflate, with the bounds on output that their libraries do not apply by themselves."""


class Zstd:
    name = "zstd"

    def compress(self, data: bytes) -> bytes:
        import zstandard

        return zstandard.ZstdCompressor(level=3).compress(data)

    def decompress(self, data: bytes, size: int) -> bytes:
        import zstandard

        # The library allocates whatever a frame declares, and ignores max_output_size if it does.
        frame = zstandard.get_frame_parameters(data)
        if not data.startswith(zstandard.FRAME_HEADER) or frame.content_size != size:
            raise ValueError(f"expected a frame that declares {size} bytes")
        if frame.window_size > 1 << 27:
            raise ValueError("the frame's window is beyond the format's 2^27 bytes")
        if size:
            return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
        # The one-shot call does not read a frame that declares no content.
        with zstandard.ZstdDecompressor().stream_reader(data) as reader:
            if reader.read(1):
                raise ValueError("the frame holds more than it declares")
        stream = zstandard.ZstdDecompressor().decompressobj()
        if stream.decompress(data) or not stream.eof or stream.unused_data:
            raise ValueError("the frame is incomplete, or followed by more")
        return b""


class Deflate:
    name = "deflate"

    def compress(self, data: bytes) -> bytes:
        import zlib

        return zlib.compress(data, 6, wbits=-15)

    def decompress(self, data: bytes, size: int) -> bytes:
        import zlib

        stream = zlib.decompressobj(wbits=-15)
        # One more than is due shows an excess, and keeps the cap from being 0, which means none.
        out = stream.decompress(data, size + 1)
        if not stream.eof or stream.unused_data:
            raise ValueError("the stream is too long, incomplete, or followed by more")
        return out

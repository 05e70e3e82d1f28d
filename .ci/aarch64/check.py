"""Checks the portable kernels on aarch64, with Debian's cross compiler and qemu-user.

The package runs here, with every kernel call sent to an emulated process. It must decode the
conformance vectors, and encode the same bytes as this machine's own kernels do, both with
the CRC instruction and without.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import gradwire as gw  # noqa: E402
from fuzz.decoders import ask_package  # noqa: E402
from gradwire._kernels import native  # noqa: E402
from gradwire.format.wire import records  # noqa: E402
from spec.vectors import run  # noqa: E402
from tools import bind_kernels  # noqa: E402

FLAGS = "-O3 -static -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Werror"
HEADERS = bind_kernels.read_headers()
# Every scalar travels as 64 bits. Other types than these are unsigned.
FORMATS = {"double": "d", "int64_t": "q", "bool": "?7x"}
CODECS = (
    *("lossless", "cast(dtype=float16)", "affine(bits=5, rounding=stochastic)", "affine(bits=1)"),
    *("topk(ratio=0.3) + affine(bits=12)", "randk(ratio=0.1) + natural", "sparseloco", "demo"),
    *("rotate + sign", "codebook(bits=6)", "natural_dither(levels=5)", "jointsq(ratio=0.03)"),
    *("lowrank(rank=3)", "budget(bits=2)", "budget(bits=0.5)"),
)


def build(program: Path) -> None:
    folders = bind_kernels.SOURCE, program.parent
    bind_kernels.write_c(program.parent, HEADERS)
    sources = [path for one in folders for path in one.glob("*.c") if path.name != "binding.c"]
    command = ["aarch64-linux-gnu-gcc", *FLAGS.split(), "-DGW_LEVEL=portable"]
    command += ["-Wl,--wrap=getauxval"]
    command += [f"-I{folder}" for folder in folders]
    server = Path(__file__).with_name("server.c")
    subprocess.run([*command, *sources, server, "-lm", "-o", program], check=True)


def redirect(to_server: IO[bytes], from_server: IO[bytes]) -> None:
    def send(type: str, value: Any) -> np.ndarray | None:
        """Gives an array's bytes."""
        if type == "double":
            to_server.write(struct.pack("<d", value))
        elif type in bind_kernels.SCALARS:
            to_server.write(
                struct.pack("<Q", bool(value) if type == "bool" else int(value) % 2**64)
            )
        else:
            array = value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
            flat = array.reshape(-1).view(np.uint8)
            to_server.write(struct.pack("<QQ", flat.size, array.itemsize) + flat.tobytes())
            return flat
        return None

    def remote(number: int, kernel: bind_kernels.Kernel, header: bind_kernels.Header) -> Any:
        fields = bind_kernels.results_of(kernel, header)
        reply = struct.Struct("<q" + "".join(FORMATS.get(type, "Q") for type, _ in fields))

        def call(*positional: Any, **named: Any) -> Any:
            to_server.write(struct.pack("<Q", number))
            arguments = zip(kernel.parameters, kernel.in_order(positional, named), strict=True)
            sent = [(type, send(type, value)) for (type, _), value in arguments]
            to_server.flush()
            status, *results = reply.unpack(from_server.read(reply.size))
            for type, flat in sent:
                if type.endswith("_out"):
                    flat[:] = np.frombuffer(from_server.read(flat.size), np.uint8)
            if status:
                raise ValueError(f"{kernel.name} refused its arguments")
            if kernel.result in header.structs:
                return getattr(native, bind_kernels.class_name(kernel.result))(results)
            return results[0] if results else None

        return call

    declared = [(kernel, header) for header in HEADERS for kernel in header.kernels]
    for number, (kernel, header) in enumerate(declared):
        setattr(native, kernel.name, remote(number, kernel, header))
    records.crc32c, records.link_of = native.crc32c, native.link


def round_trips() -> dict[str, tuple[bytes, bytes]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 3)) @ rng.standard_normal((3, 333)) + rng.laplace(size=(200, 333))
    found = {}
    for codec in CODECS:
        for dtype in "float64", "float32", "float16":
            data = gw.encode(x.astype(dtype), codec, seed=0, threads=1)
            found[f"{codec} on {dtype}"] = data, gw.decode(data, threads=1).tobytes()
    for dtype in "float64", "float32", "float16", "uint8":
        base = (abs(x) * 8).astype(dtype)
        changed = np.where(rng.random(x.shape) < 0.05, abs(x) * 8 + 1, base).astype(dtype)
        data = gw.encode(changed, base=base, version=2, threads=1)
        found[f"a patch on {dtype}"] = data, gw.decode(data, base=base, threads=1).tobytes()
    return found


def main() -> int:
    here, vectors, failures = round_trips(), run.load(large=False), []
    with tempfile.TemporaryDirectory() as folder:
        build(program := Path(folder, "server"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        for mode, uses_crc in ("crc", b"\1"), ("no-crc", b"\0"):
            with subprocess.Popen(["qemu-aarch64", program, mode], **pipes) as server:
                wrong = [] if server.stdout.read(1) == uses_crc else ["the choice of CRC"]
                redirect(server.stdin, server.stdout)
                wrong += run.check(ask_package, vectors, refusals=True)
                wrong += [name for name, found in round_trips().items() if found != here[name]]
            failures += [f"{mode}: {name}" for name in wrong]
    print(*failures, sep="\n")
    print(f"aarch64: {len(vectors)} vectors and {len(here)} encodings, {len(failures)} wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

"""Checks the portable kernels on aarch64, with Debian's cross compiler and qemu-user.

The package runs here, with every kernel call sent to an emulated process. It must decode the
conformance vectors, and encode the same bytes as this machine's own kernels do.
"""

import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "gradwire/_kernels/c"
sys.path.insert(0, str(ROOT))

import gradwire as gw  # noqa: E402
from fuzz.decoders import ask_package  # noqa: E402
from gradwire._kernels import native  # noqa: E402
from gradwire.format.wire import records  # noqa: E402
from spec.vectors import run  # noqa: E402

FLAGS = "-O3 -static -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Werror"
CODECS = (
    *("lossless", "cast(dtype=float16)", "affine(bits=5, rounding=stochastic)", "affine(bits=1)"),
    *("topk(ratio=0.3) + affine(bits=12)", "randk(ratio=0.1) + natural", "sparseloco", "demo"),
    *("rotate + sign", "codebook(bits=6)", "natural_dither(levels=5)", "jointsq(ratio=0.03)"),
    *("lowrank(rank=3)", "budget(bits=2)"),
)


def build(program: Path) -> None:
    sources = [path for path in SOURCE.glob("*.c") if path.name != "binding.c"]
    command = ["aarch64-linux-gnu-gcc", *FLAGS.split(), "-DGW_LEVEL=portable", f"-I{SOURCE}"]
    server = Path(__file__).with_name("server.c")
    subprocess.run([*command, *sources, server, "-lm", "-o", program], check=True)


def redirect(to_server: IO[bytes], from_server: IO[bytes]) -> None:
    def remote(number: int, kinds: str) -> Any:
        def call(*arguments: Any) -> int:
            to_server.write(struct.pack("<Q", number))
            written = []
            for kind, value in zip(kinds, arguments, strict=True):
                if kind in "if":
                    to_server.write(
                        struct.pack("<d", value)
                        if kind == "f"
                        else struct.pack("<Q", value % 2**64)
                    )
                    continue
                array = value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
                flat = array.reshape(-1).view(np.uint8)
                to_server.write(struct.pack("<QQ", flat.size, array.itemsize) + flat.tobytes())
                written += [flat] if kind == "w" else []
            to_server.flush()
            (result,) = struct.unpack("<q", from_server.read(8))
            for flat in written:
                flat[:] = np.frombuffer(from_server.read(flat.size), np.uint8)
            if result == -1:
                raise ValueError(f"kernel {number} refused its buffers")
            return result

        return call

    listed = re.findall(r'^X\((\w+), "(\w+)"\)', (SOURCE / "kernels.def").read_text(), re.M)
    for number, (name, kinds) in enumerate(listed):
        setattr(native, name, remote(number, kinds))
    records.crc32c, records.link_of = native.crc32c, native.link


def round_trips() -> dict[str, tuple[bytes, bytes]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 3)) @ rng.standard_normal((3, 333)) + rng.laplace(size=(200, 333))
    found = {}
    for codec in CODECS:
        for dtype in "float64", "float32", "float16":
            data = gw.encode(x.astype(dtype), codec, seed=0, threads=1)
            found[f"{codec} on {dtype}"] = data, gw.decode(data, threads=1).tobytes()
    return found


def main() -> int:
    here, vectors = round_trips(), run.load()
    with tempfile.TemporaryDirectory() as folder:
        build(program := Path(folder, "server"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["qemu-aarch64", program], **pipes) as server:
            redirect(server.stdin, server.stdout)
            failures = run.check(ask_package, vectors, refusals=True)
            failures += [name for name, found in round_trips().items() if found != here[name]]
    print(*failures, sep="\n")
    print(f"aarch64: {len(vectors)} vectors and {len(here)} encodings, {len(failures)} wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

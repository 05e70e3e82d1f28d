"""The package and the Rust crate behind the line protocol of spec/vectors/README.md."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradwire as gw
from spec.vectors.run import BYTE_CODERS, Decoder, Reply

ROOT = Path(__file__).resolve().parents[1]
RUST_BINARIES = ROOT / "spec/rust/target/release"
NO_CARGO = "cargo is not installed, so the Rust implementation cannot be built"
# A paused process must not look like a hung one, so whoever asks bounds CPU time instead.
_NO_TIMEOUT = 1e6


def keyed(decoded: Any) -> dict[Any, Any]:
    """A result of any structure as a dict, by name or by number."""
    if isinstance(decoded, dict):
        return decoded
    return dict(enumerate(decoded if isinstance(decoded, list) else [decoded]))


def dtype_name(dtype: Any) -> str:
    """A dtype that NumPy lacks comes as a record with one field of its name."""
    return dtype.names[0] if dtype.names else dtype.name


def ask_package(line: str, decode: Callable[..., Any] = gw.decode) -> Reply:
    """`decode` stands in for `gradwire.decode`, and takes `base`, `follows` and `limits`."""
    words = dict(word.split("=") for word in line.split())
    message, base = bytes.fromhex(words.pop("message")), words.pop("base", None)
    state = bytes.fromhex(words.pop("state")) if "state" in words else None
    limits = gw.Limits(**{name: int(value) for name, value in words.items()})
    try:
        held = None if base is None else gw.decode(bytes.fromhex(base))
        tensors = keyed(decode(message, base=held, follows=state, limits=limits))
    except gw.DecodeError as error:
        name = type(error).__name__.removesuffix("Error").lower()
        return {"error": name, "refusal": error.refusal}
    info = gw.inspect(message, limits=limits)
    return {
        "structure": ("tensor", "list", "mapping").index(info.structure),
        "metadata": None if info.raw_metadata is None else info.raw_metadata.hex(),
        "tensors": [
            {
                "name": key.encode().hex() if isinstance(key, str) else "",
                "dtype": dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "data": tensor.tobytes().hex(),
            }
            for key, tensor in tensors.items()
        ],
    }


def build_rust() -> bool:
    """Brings the binaries up to date, or gives False where there is no cargo."""
    cargo = shutil.which("cargo")
    if cargo:
        command = [cargo, "build", "--release", "--quiet", "--target-dir", RUST_BINARIES.parent]
        subprocess.run(command, cwd=ROOT / "spec/rust", check=True)
    return bool(cargo)


def rust_decoder(byte_coders: bool = True) -> Decoder:
    """The crate has no byte coders. It borrows them at the cost of a process a stream."""
    command = [str(RUST_BINARIES / "gradwire-conform")]
    for name in BYTE_CODERS if byte_coders else ():
        command += ["--coder", f"{name}={sys.executable} {ROOT / 'spec/vectors/expand.py'} {name}"]
    return Decoder(command, timeout=_NO_TIMEOUT)

"""Inputs that are the same on every machine, and the reading and writing of `data/`."""

import hashlib
import json
import lzma
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgpack
import numpy as np

import gradwire as gw

DATA = Path(__file__).with_name("data")
TOPK = "topk(ratio=0.1) + affine(bits=8)"


def random_bytes(label, count):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count), np.uint8).copy()


def noise(label, *shape):
    """Bell-shaped multiples of 1/256 within 2 of zero, so that their sums are exact in float32."""
    draws = random_bytes(label, 4 * math.prod(shape)).reshape(*shape, 4)
    return np.asarray((draws.sum(-1, dtype=np.int64) - 510) / 256, np.float32)


def gradient(label, rows=32, columns=48):
    """Two strong directions over a little noise, which gives low-rank methods something to find."""
    left, right = noise("left", rows, 1, 2), noise("right", columns, 2)
    return (left * right).sum(-1) + noise(label, rows, columns) / 16


def dense(tensor):
    return tensor.to_dense() if isinstance(tensor, gw.Sparse) else np.asarray(tensor)


def digest(value):
    """Structure, order, names, dtypes, shapes and every bit, in a form that JSON keeps."""
    if isinstance(value, Mapping):
        return {"mapping": [[name, digest(one)] for name, one in value.items()]}
    if isinstance(value, list):
        return [digest(one) for one in value]
    if isinstance(value, gw.Sparse):
        return f"sparse {tuple(value.shape)} at {digest(value.indices)}: {digest(value.values)}"
    return f"{value.dtype.name} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"


def squared_error(found, expected):
    """Relative, over two mappings of tensors."""
    pairs = [(dense(found[k]).astype(float), dense(expected[k]).astype(float)) for k in expected]
    return sum(np.square(a - b).sum() for a, b in pairs) / sum(np.square(b).sum() for _, b in pairs)


def read_json(name):
    return json.loads((DATA / name).read_text())


def read_packed(name):
    return msgpack.unpackb(lzma.decompress((DATA / name).read_bytes()), strict_map_key=False)


def write(name, data):
    (DATA / name).parent.mkdir(parents=True, exist_ok=True)
    (DATA / name).write_bytes(lzma.compress(data) if name.endswith(".xz") else data)


def write_json(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(one)}" for key, one in entries.items())
    write(name, f"{{\n{lines}\n}}\n".encode())


def write_packed(name, value):
    write(name, msgpack.packb(value))


def python(module, *arguments):
    """The command that runs `module`, with this folder importable as `release` and no other."""
    folder = str(Path(__file__).parent)
    script = (
        "import runpy, sys, types\n"
        "package = sys.modules['release'] = types.ModuleType('release')\n"
        f"package.__path__ = [{folder!r}]\n"
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-P", "-c", script, *map(str, arguments)]


def run(command, folder=None):
    # A wide terminal keeps each usage on one line.
    environment = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command_line(*arguments, folder=None):
    return run([sys.executable, "-P", "-m", "gradwire", *map(str, arguments)], folder)

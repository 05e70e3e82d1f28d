"""The implementations agree on generated messages, and read what each other writes."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

import gradwire as gw
from fuzz.agree import disagreements, package_at
from fuzz.decoders import RUST_BINARIES, ask_package
from gradwire._kernels import LEVELS
from spec.reference import answer
from spec.vectors.run import compare, request

CODECS = [
    "lossless",
    "affine(bits=4)",
    "topk(ratio=0.05) + affine(bits=8)",
    "topk(ratio=0.3) + index(bitmap)",
    "randk(ratio=0.1)",
    "sign",
    "rotate + affine(bits=3)",
    "dct + topk(ratio=0.1)",
    "budget(bits=1)",
]


def gradient(*shape):
    return np.random.default_rng(0).laplace(size=shape).astype(np.float32)


def test_generated_messages_in_the_package():
    assert list(disagreements(range(600), {level: package_at(level) for level in LEVELS})) == []


def test_generated_messages_in_rust(rust):
    assert list(disagreements(range(600, 1200), {"rust": rust.ask})) == []


@pytest.mark.parametrize("codec", CODECS)
def test_rust_reads_what_the_package_writes(rust, codec):
    tensors = {
        "weight": gradient(200, 300),
        "half": gradient(40, 50).astype(ml_dtypes.bfloat16),
        "double": gradient(500).astype(np.float64),
        "steps": np.arange(5),
    }
    line = request(gw.encode(tensors, codec, seed=1, metadata={"step": 1}))
    expected = ask_package(line)
    assert "error" not in expected and compare(expected, rust.ask(line)) is None


@pytest.mark.parametrize("codec", ["lossless", "affine(bits=4)"])
def test_rust_reads_a_difference(rust, codec):
    base = gradient(30, 40)
    line = request(gw.encode(base * 1.01, codec, base=base), gw.encode(base))
    expected = ask_package(line)
    assert "error" not in expected and compare(expected, rust.ask(line)) is None


@pytest.mark.parametrize("shape", [(30, 40), (600, 500)], ids=["one-segment", "two-segments"])
@pytest.mark.parametrize("mode", ["raw", "affine", "topk"])
def test_the_package_reads_what_rust_writes(rust, mode, shape):
    sent, kept = gradient(*shape), 100
    command = [RUST_BINARIES / "gradwire-encode", mode, "x".join(map(str, shape))]
    command += [str(kept)] * (mode == "topk")
    data = subprocess.run(command, input=sent.tobytes(), capture_output=True, check=True).stdout
    if mode == "topk":
        sent = np.where(abs(sent) >= np.sort(abs(sent), axis=None)[-kept], sent, 0)
    tolerance = 0 if mode == "raw" else np.ptp(sent) / 255
    np.testing.assert_allclose(gw.decode(data)["x"], sent, rtol=0, atol=tolerance)
    line = request(data)
    assert compare(rust.ask(line), ask_package(line)) is None
    if sent.size < 2000:
        assert compare(answer(line), ask_package(line)) is None

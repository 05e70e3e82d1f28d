"""Coders, selectors and quantizers from outside the package."""

import lzma
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from samples import BF16, F32, F64, assert_same, each, normal, through

import gradwire as gw

pytestmark = pytest.mark.usefixtures("registries")


class Xz:
    name = "test.xz"

    def compress(self, data):
        return lzma.compress(data, preset=0)

    def decompress(self, data, size):
        return lzma.LZMADecompressor().decompress(data, size + 1)


@dataclass(frozen=True)
class Every(gw.Selector):
    """Every nth value, from a random start."""

    name = "every"
    nth: int = 2

    def select(self, values, context):
        return np.arange(context.rng().integers(self.nth), values.size, self.nth)[::-1]


class Thirds(gw.Quantizer):
    name = "thirds"

    def quantize(self, values, context):
        return np.array([-1, 0, 1]) * np.abs(values).max(), np.sign(values).astype(int) + 1


def test_a_registered_coder_is_named_in_the_message():
    with pytest.raises(gw.CodecError):
        gw.Codec.parse("coder(test.xz)")
    gw.register_coder(Xz())
    for codec in "lossless", "topk_int8":
        data = gw.encode(normal(500), f"{codec} + coder(test.xz)")
        assert gw.inspect(data).tensors[0].layers[0].coders == ("test.xz",)
        assert_same(gw.decode(data), through(normal(500), codec))


def test_a_reader_without_the_coder_can_inspect_but_not_decode(registries):
    gw.register_coder(Xz)
    data = gw.encode({"w": normal(50)}, "sign + coder(test.xz)")
    del registries.coders["test.xz"]
    assert gw.inspect(data).tensors[0].shape == (50,)
    for read in gw.decode, gw.verify:
        with pytest.raises(gw.UnsupportedError, match=r"test\.xz.*'w'"):
            read(data)


@each("fault", ["long", "short", "raises", "text"])
def test_what_a_coder_gives_back_is_checked(fault):
    class Faulty(Xz):
        def decompress(self, data, size):
            return {"long": bytes(size + 1), "short": bytes(size - 1), "text": "a" * size}[fault]

    gw.register_coder(Faulty())
    like = [normal(50), normal(50)]
    data, total = gw.encode(like, {"0": "raw", "1": "sign + coder(test.xz)"}), gw.Accumulator(like)
    for read in gw.decode, gw.verify, total.add:
        with pytest.raises(gw.CorruptError, match=r"test\.xz"):
            read(data)
    assert not total.sum()[0].any()


@each("name", ["rans", "zstd", "auto", "", "Upper", "x" * 65, None])
def test_a_coder_cannot_take_a_reserved_or_malformed_name(name):
    with pytest.raises(gw.CodecError):
        gw.register_coder(type("Named", (Xz,), {"name": name}))


def test_an_installed_coder_is_found_by_its_entry_point(tmp_path):
    (tmp_path / "backwards.py").write_text(
        "class Backwards:\n"
        "    name = 'backwards'\n"
        "    def compress(self, data): return data[::-1]\n"
        "    def decompress(self, data, size): return data[::-1]\n"
    )
    info = tmp_path / "backwards-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: backwards\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[gradwire.coders]\nbackwards = backwards:Backwards\nbroken = backwards:Absent\n"
    )

    def run(code, given=b""):
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-c", f"import sys, numpy, gradwire as gw; {code}"]
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, input=given, env=environment, capture_output=True)

    data = run("sys.stdout.buffer.write(gw.encode(numpy.arange(3), 'coder(backwards)'))").stdout
    read = run("print(gw.decode(sys.stdin.buffer.read())); gw.Codec.parse('coder(broken)')", data)
    assert read.stdout.strip() == b"[0 1 2]"
    assert b"CodecError: the installed coder 'broken' failed to load" in read.stderr


@each("dtype", [F64, F32, BF16])
def test_a_selector_and_a_quantizer_of_ones_own(dtype):
    x = normal((10, 30), dtype)
    data = gw.encode(x, Every(3) + Thirds(), seed=0)
    back = gw.decode(data, dense=False)
    assert back.indices.tolist() == list(range(back.indices[0], 300, 3))
    kept = x.ravel()[back.indices]
    assert_same(back.values, np.sign(kept) * np.abs(kept).max())
    assert gw.register_method(Every) is Every
    gw.register_method(Thirds)
    assert gw.encode(x, "every(nth=3) + thirds", seed=0) == data
    assert str(gw.Codec.parse("every(nth=3) + thirds")) == "every(nth=3) + thirds"
    assert ("selector", "every", ("nth=2",)) in [one[:3] for one in gw.catalog()]


def test_two_stages_draw_independently_and_repeatably():
    drawn = []

    class Selecting(gw.Selector):
        def select(self, values, context):
            drawn.append(context.rng().random())
            return [0]

    class Rounding(gw.Quantizer):
        def quantize(self, values, context):
            drawn.append(context.rng().random())
            return [1], [0]

    for _ in range(2):
        gw.encode([normal(3), normal(3)], Selecting() + Rounding(), seed=0)
    assert len(set(drawn)) == 4
    assert drawn[:4] == drawn[4:]


def test_a_quantizer_of_ones_own_is_kept_stable_under_feedback():
    encoder = gw.Encoder(Thirds())
    for step in range(100):
        encoder.encode(normal(100, seed=step))
    assert np.linalg.norm(encoder.residuals[0]) < 30


def test_methods_of_ones_own_never_see_nonfinite_values():
    for own in Every(), Thirds():
        with pytest.raises(gw.NonFiniteError):
            gw.encode(np.array([1, np.nan, 2]), own)


def test_a_method_cannot_change_its_input():
    class Meddler(gw.Selector):
        def select(self, values, context):
            values[:] = 0

    with pytest.raises(ValueError, match="read-only"):
        gw.encode(normal(5), Meddler())


@each("chosen", [[1, 1], [-1], [5], [0.5], [True] * 5, None])
def test_a_bad_selection_is_a_codec_error(chosen):
    stage = type("Bad", (gw.Selector,), {"select": lambda *_: chosen})()
    with pytest.raises(gw.CodecError, match="'w'"):
        gw.encode({"w": normal(5)}, stage)


@each("result", [([], [0, 0]), ([np.nan], [0, 0]), ([1], [0]), ([1], [0, 1]), ([1, 2], [0, -1])])
def test_a_bad_quantization_is_a_codec_error(result):
    stage = type("Bad", (gw.Quantizer,), {"quantize": lambda *_: result})()
    with pytest.raises(gw.CodecError, match="'w'"):
        gw.encode({"w": normal(2)}, stage)


@each("name", ["topk", "demo", "coder", "Two words"])
def test_a_method_cannot_take_a_built_in_or_malformed_name(name):
    with pytest.raises(gw.CodecError):
        gw.register_method(type("Named", (Thirds,), {"name": name}))

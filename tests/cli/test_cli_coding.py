"""`encode`, `decode` and `verify`: codecs, bases, damage and limits."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gradwire as gw

ENCODE = ("encode", "model.npz", "-o", "m.gw")
DECODE = ("decode", "m.gw", "-o", "back.safetensors")


def decoded():
    return sorted(safetensors.numpy.load_file("back.safetensors").items())


def flip(at):
    data = bytearray(Path("m.gw").read_bytes())
    data[at] ^= 1
    Path("m.gw").write_bytes(data)


def test_the_bytes_are_the_librarys(cli, tensors):
    codec = "randk(ratio=0.1) + affine(bits=4)"
    ran = cli(*ENCODE, "--codec", codec, "--rule", "*.bias=lossless", "--seed", 5)
    expected = gw.encode(tensors, {"*.bias": "lossless", "*": codec}, seed=5)
    assert Path("m.gw").read_bytes() == expected
    assert (ran.out, ran.err[:18]) == ("", "m.gw: 3 tensors, 2")


def test_a_budget_spans_the_file_so_a_tiny_tensor_is_no_obstacle(cli, tensors):
    cli(*ENCODE, "-c", "budget(bits=1)")
    assert os.path.getsize("m.gw") <= sum(tensor.size for tensor in tensors.values()) / 8


def test_a_tensor_too_small_for_its_own_budget_goes_exactly(cli, tensors):
    assert "lossless" in cli(*ENCODE, "-c", "budget(bits=1)", "--per-tensor").err
    assert np.array_equal(gw.load("m.gw")["fc.bias"], tensors["fc.bias"])
    assert os.path.getsize("m.gw") < 1000


def test_a_budget_beyond_memory_points_to_the_way_out(cli, tensors, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    cli.refuses(4, "--per-tensor", *ENCODE, "-c", "budget(bits=1)")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-c", "afine(bits=8)"], "affine"),
        (["-c", "budget(bytes=20)"], "larger budget"),
        (["-c", "budget(bytes=999)", "--per-tensor"], "not bytes="),
        (["--rule", "*.bais=lossless"], "no tensor's name matches"),
        (["--rule", "fc.*=sign", "--rule", "*.bias=lossless"], "put it first"),
        (["--rule", "affine(bits=8)"], "*.bias=lossless"),
        (["--threads", "0"], "above 0"),
        (["--base", "absent"], "absent: No such file"),
        (["-c", "topk(k=1)", "+", "sign"], "in quotes"),
        (["--colour"], "--colour"),
    ],
)
def test_mistakes(cli, tensors, arguments, words):
    cli.refuses(2, words, *ENCODE, *arguments)


@pytest.mark.filterwarnings("error")
def test_a_rule_that_repeats_an_earlier_one_is_no_mistake(cli, tensors):
    cli(*ENCODE, "--rule", "fc.*=raw", "--rule", "*.bias=raw")


def test_nan_under_a_lossy_codec(cli):
    np.savez("model.npz", good=np.ones(3), bad=[1, np.nan])
    cli.refuses(2, "'bad'", *ENCODE, "-c", "affine(bits=8)")
    cli.refuses(2, "--nonfinite keep", *ENCODE, "-c", "affine(bits=8)")
    cli(*ENCODE, "-c", "affine(bits=8)", "--nonfinite", "keep")
    assert np.isnan(gw.load("m.gw")["bad"][1])


def test_a_difference_needs_its_own_base_in_any_format(cli, tensors, same):
    base = tensors | {"fc.bias": np.zeros(3, "f")}
    np.savez("base.npz", **base)
    safetensors.numpy.save_file(base, "base.safetensors")
    gw.save("base.gw", base)
    cli(*ENCODE, "--base", "base.npz")
    assert os.path.getsize("m.gw") < 300
    for command in DECODE, (*DECODE, "--salvage"), ("verify", "m.gw"):
        cli.refuses(2, "with --base", *command)
        cli.refuses(2, "another base", *command, "--base", "model.npz")
    for name in "base.npz", "base.safetensors", "base.gw":
        cli("verify", "m.gw", "--base", name)
        cli(*DECODE, "--base", name, "--force")
        same(decoded(), sorted(tensors.items()))


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "gw"])
@pytest.mark.parametrize("count", [None, 12])
def test_a_base_without_names_may_be_in_any_format(cli, suffix, count):
    def series(start):
        arrays = [np.full(4, start + number, "f") for number in range(count or 1)]
        return arrays if count else arrays[0]

    gw.save("base.gw", series(0))
    gw.save("new.gw", series(1))
    base = f"base.{suffix}"
    if suffix != "gw":
        cli("decode", "base.gw", "-o", base)
    cli("encode", "new.gw", "-o", "m.gw", "--base", base)
    assert Path("m.gw").read_bytes() == gw.encode(series(1), base=series(0))
    cli("verify", "m.gw", "--base", base)
    cli("compare", "new.gw", "-c", "sign", "--base", base)
    cli("decode", "m.gw", "-o", "back.npz", "--base", base)
    with np.load("back.npz") as back:
        assert np.array_equal(list(back.values()), np.atleast_2d(series(1)))


def test_a_base_can_be_updated_in_place(cli, tensors, same):
    safetensors.numpy.save_file({k: np.asarray(v * 2) for k, v in tensors.items()}, DECODE[-1])
    cli(*ENCODE, "--base", DECODE[-1])
    cli(*DECODE, "--base", DECODE[-1], "--force")
    same(decoded(), sorted(tensors.items()))


def test_a_base_of_other_tensors(cli, tensors):
    np.savez("base.npz", other=np.ones(1))
    cli.refuses(2, "no such tensor", *ENCODE, "--base", "base.npz")


@pytest.mark.parametrize("command", [DECODE, ("verify", "m.gw"), ("inspect", "m.gw")])
def test_exit_codes_tell_damage_from_usage(cli, tensors, command):
    data = gw.encode(tensors)
    for code, words, content in (
        (1, "ends before", data[:-1]),
        (1, "ends before", b""),
        (1, "follow the end", data + b"\n"),
        (1, "checksum", data[:999] + bytes([data[999] ^ 1]) + data[1000:]),
        (2, "gradwire encode", Path("model.npz").read_bytes()),
        (2, "gzip -dc", gzip.compress(data)),
        (2, "git lfs pull", b"version https://git-lfs.github.com/spec/v1\n"),
        (2, f"another message starts at byte {len(data)}", data + data),
        (3, "version", data[:4] + b"\x09" + data[5:]),
    ):
        Path("m.gw").write_bytes(content)
        cli.refuses(code, words, *command)


def test_the_first_of_a_series_never_passes_for_the_whole_file(cli, tensors):
    Path("m.gw").write_bytes(2 * gw.encode(tensors))
    cli.refuses(2, "gradwire.Reader", *DECODE, "--salvage")
    cli.refuses(2, "gradwire.Reader", "encode", "m.gw", "-o", "again.gw")


def test_a_small_message_that_describes_terabytes(cli):
    gw.save("m.gw", gw.Sparse([0], [1.0], (1 << 40,)), "raw")
    cli.refuses(3, "--no-limits", *DECODE)
    cli.refuses(3, "--no-limits", "verify", "m.gw")
    cli("verify", "m.gw", "--no-limits")
    assert str(1 << 40) in cli("inspect", "m.gw").out


def test_verify_goes_on_past_a_bad_file(cli, tensors):
    gw.save("good.gw", tensors)
    Path("cut.gw").write_bytes(gw.encode(tensors)[:50])
    ran = cli.run("verify", "absent.gw", "cut.gw", "good.gw")
    assert (ran.code, ran.out, ran.err.count("\n")) == (1, "good.gw: ok\n", 2)


def test_salvage_writes_what_is_whole_and_names_the_rest(cli, tensors, same):
    cli(*ENCODE)
    flip(5000)
    ran = cli.run(*DECODE, "--salvage")
    assert ran.code == 1
    assert "lost: tensor" in ran.err
    assert "recovered 2 whole tensors of 3" in ran.err
    same(decoded(), {name: tensors[name] for name in ("fc.bias", "steps")})


@pytest.mark.parametrize("suffix", [b"", b"junk"])
def test_salvage_succeeds_when_no_tensor_is_lost(cli, tensors, same, suffix):
    Path("m.gw").write_bytes(gw.encode(tensors) + suffix)
    cli(*DECODE, "--salvage")
    same(decoded(), sorted(tensors.items()))


def test_salvage_names_the_option_that_lifts_a_limit(cli):
    data = gw.encode({"small": np.ones(1), "vast": gw.Sparse([0], [1.0], (1 << 40,))}, "raw")
    Path("m.gw").write_bytes(data)
    flip(30)
    assert "pass --no-limits" in cli.run(*DECODE, "--salvage").err


def test_salvage_keeps_a_lists_numbers(cli):
    gw.save("m.gw", [np.ones(100), np.zeros(2)], "raw")
    flip(100)
    assert cli.run(*DECODE, "--salvage").code == 1
    assert [name for name, _ in decoded()] == ["1"]


def test_zeros_stand_for_lost_values_only_on_request(cli):
    gw.save("m.gw", np.ones(1 << 21, "f"), "raw")
    flip(-100)
    ran = cli.run("decode", "m.gw", "-o", "back.npy", "--salvage")
    assert (ran.code, os.path.exists("back.npy"), "--partial" in ran.err) == (1, False, True)
    assert cli.run("decode", "m.gw", "-o", "back.npy", "--salvage", "--partial").code == 1
    assert np.load("back.npy")[[0, -1]].tolist() == [1, 0]


def test_salvage_of_a_lone_tensor_that_is_two(cli):
    vector = Path(__file__).parents[2] / "spec/vectors/bad/single--two.gw"
    assert "damage" in cli.run("decode", vector, "-o", "back.npz", "--salvage").err

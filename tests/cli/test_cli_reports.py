"""`inspect`, `codecs`, `compare` and `demo`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import gradwire as gw
from gradwire.cli.options import bits_per_second


def compared(cli, *arguments):
    return json.loads(cli("compare", "model.npz", "--json", *arguments).out)


def test_the_table_accounts_for_every_byte(cli, tensors):
    size = gw.save("m.gw", tensors, "topk(ratio=0.1) + affine(bits=8)", metadata={"step": 4})
    lines = cli("inspect", "m.gw").out.splitlines()
    assert lines[1] == 'metadata: {"step": 4}'
    rows = [line.replace(",", "").split() for line in lines[5:]]
    assert [row[0] for row in rows] == [*tensors, "(framing)", "(total)"]
    assert sum(int(row[6]) for row in rows[:3]) + int(rows[3][4]) == int(rows[4][4]) == size


def test_json_is_strict_whatever_the_metadata(cli, tensors):
    size = gw.save("m.gw", tensors, metadata={"loss": np.nan, "id": b"\xff", "k": {b"a": [1]}})
    found = json.loads(cli("inspect", "m.gw", "--json").out, parse_constant=pytest.fail)
    assert (found["size"], found["metadata"]["loss"]) == (size, "nan")
    assert [(t["name"], t["shape"]) for t in found["tensors"]][1] == ("fc.bias", [3])


def test_hex_shows_every_field(cli):
    data = gw.encode({"w": np.arange(2, dtype="f")}, "raw")
    lines = [line for line in cli("inspect", "-", "--hex", stdin=data).out.splitlines() if line]
    assert [int(line.split()[0]) for line in lines[2:]] == [f.offset for f in gw.annotate(data)]
    assert lines[2].split()[1:6] == ["89", "47", "57", "46", "magic"]


@pytest.mark.parametrize("style", [[], ["--hex"], ["--json"]])
def test_names_are_shown_and_never_obeyed(cli, style):
    name = "\x1b[2J\r\n\x7f\x9b\u202e[bold]x[/bold]"
    gw.save("m.gw", {name: np.ones(1)}, metadata={name: name})
    out = cli("inspect", "m.gw", *style).out
    assert out.replace("\n", "").isprintable()
    assert "[bold]x[/bold]" in out
    assert cli.run("verify", name).err[:-1].isprintable()


def test_codecs_lists_the_whole_catalog(cli):
    out = cli("codecs").out
    assert all(one.name in out for one in gw.catalog())
    assert len(json.loads(cli("codecs", "--json").out)) == len(gw.catalog())


def test_compare_reports_true_sizes_errors_and_totals(cli, tensors):
    exact, lossy = compared(cli, "-c", "raw", "-c", "affine(bits=4)", "--link", "1Mbit")
    data = gw.encode(tensors, "affine(bits=4)")
    x, y = (
        np.concatenate([t["fc.weight"].ravel(), t["fc.bias"]]) for t in (tensors, gw.decode(data))
    )
    assert (exact["error"], lossy["bytes"]) == (0, len(data))
    assert lossy["error"] == pytest.approx(np.square(x - y).sum() / np.square(x).sum(), rel=1e-4)
    coding = lossy["encode_seconds"] + lossy["decode_seconds"]
    assert lossy["total_seconds"] == pytest.approx(coding + len(data) * 8e-6)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_the_error_holds_at_any_scale_and_beside_nan(cli, scale):
    np.savez("model.npz", w=np.array([4, 3]) * scale, mask=[np.nan, np.inf])
    assert compared(cli, "-c", "topk(k=1)")[0]["error"] == pytest.approx(9 / 25)


def test_with_a_base_the_error_is_relative_to_the_difference(cli):
    np.savez("model.npz", w=[104.0, 103.0])
    np.savez("base.npz", w=[100.0, 100.0])
    (found,) = compared(cli, "-c", "topk(k=1)", "--base", "base.npz")
    assert found["error"] == pytest.approx(9 / 25)


def test_compare_leaves_out_budgets_that_a_tiny_file_cannot_meet(cli):
    np.save("tiny.npy", np.arange(5.0))
    ran = cli("compare", "tiny.npy", "--link", "100Mbit")
    assert "budget(bits=1) is left out" in ran.err
    assert ran.out.splitlines()[2].split()[-2:] == ["send", "total"]


def test_the_plot(cli, tensors):
    Path("model.npz").rename("$\\bad{$.npz")
    command = ("compare", "$\\bad{$.npz", "-c", "raw", "-c", "sign", "--plot")
    cli(*command, "plot.png")
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    cli.refuses(2, "--force", *command, "plot.png")
    cli.refuses(2, ".svg", *command, "plot.doc")


def test_the_plot_says_what_to_install(cli, tensors, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    cli.refuses(2, "pip install matplotlib", "compare", "model.npz", "--plot", "p.png")


@pytest.mark.parametrize(
    "text", ["100Mbit", "100mbit", "100 Mbit/s", "100Mbps", "100mbps", "0.1Gb/s", "12.5MB/s"]
)
def test_link_speeds(text):
    assert bits_per_second(text) == pytest.approx(1e8)


@pytest.mark.parametrize("text", ["100", "100M", "100mb/s", "100MBPS", "0Mbit", "1,5Gbit", "fast"])
def test_a_link_speed_is_never_guessed(cli, text):
    cli.refuses(2, repr(text), "compare", "model.npz", "--link", text)

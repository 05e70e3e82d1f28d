"""Every message that the release wrote opens whole, and its codec strings keep their meaning."""

import io

import pytest

import gradwire as gw

from . import messages
from .common import DATA, digest, python, read_json, run, squared_error
from .messages import CALLS, CODECS, MATRIX, by_name

EXPECTED = read_json("messages.json")


def pinned(name):
    return (DATA / "messages" / f"{name}.gw").read_bytes()


@pytest.mark.parametrize("name", CALLS)
def test_a_message_opens_whole_by_every_route(name):
    data, (_, _, options) = pinned(name), CALLS[name]
    base = options.get("base")
    assert messages.describe(data, base) == EXPECTED[name]
    assert (gw.inspect(data).metadata or {}) == options.get("metadata", {})
    gw.verify(data, base=base)
    assert sum(field.size for field in gw.annotate(data)) == len(data)

    whole = gw.load(io.BytesIO(data), base=base)
    assert digest(whole) == EXPECTED[name]["tensors"]
    decoder, fed = gw.Decoder(base=base), {}
    for start in range(0, len(data), 97):
        fed |= decoder.feed(data[start : start + 97])
    decoder.close()
    read = dict(iter(gw.Reader(io.BytesIO(data), base=base)))
    for found in (fed, read, gw.salvage(data, base=base).intact):
        assert digest(list(found.values())) == digest(list(by_name(whole).values()))


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name][1] in ("raw", "lossless")])
def test_an_exact_message_holds_its_input(name):
    tensors, _, options = CALLS[name]
    found = gw.decode(pinned(name), base=options.get("base"))
    assert digest(by_name(found)) == digest(by_name(tensors))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_wrote_format_1_still_does(name):
    assert gw.inspect(messages.encode(name)).version == 1


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_string_keeps_its_meaning(codec):
    name, parsed = f"codec-{CODECS.index(codec):02}", gw.Codec.parse(codec)
    assert gw.Codec.parse(str(parsed)) == parsed
    data, released = messages.encode(name), pinned(name)
    error, was = (squared_error(gw.decode(one), MATRIX) for one in (data, released))
    if not codec.startswith("budget"):
        # The margins leave room for other random draws and other choices of coder.
        assert error <= 1.5 * was
        assert len(data) <= 1.25 * len(released)
    elif "error=" in codec:
        assert error <= 0.001
    else:
        # 1,536 values at 2 and at 4 bits.
        assert len(data) <= (600 if "bytes=" in codec else 384 if "bits=2" in codec else 768)
        assert error < 0.05


def test_a_series_of_messages_from_a_writer_opens():
    with open(DATA / "series.gw", "rb") as file:
        found = []
        while not (reader := gw.Reader(file)).at_end():
            found.append([reader.metadata["step"], digest(reader.read())])
    assert found == EXPECTED["series"]


def test_plug_ins_written_for_the_release_work():
    # In a process of their own, since nothing can be unregistered.
    assert run(python("release.plug_ins", DATA / "plug-ins.gw")) == "opened\n"

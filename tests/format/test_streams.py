"""`save`, `load`, `Writer`, `Reader` and `Decoder`, on files, pipes and sockets."""

import gzip
import io
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import BF16, F32, METHODS, assert_same, each, gradient, normal, traced_memory

import gradwire as gw

SMALL = {"w": gradient(20, 30), "none": normal((0,)), "b": normal(30, BF16), "n": np.array(7)}
# Several segments, and more than a pipe or a socket will buffer.
LARGE = SMALL | {"big": normal(600_000)}


def pipe(buffering):
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb", buffering), os.fdopen(writing, "wb", buffering)


CHANNELS = {"pipe": lambda: pipe(-1), "raw pipe": lambda: pipe(0), "socket": socket.socketpair}


@each("codec", METHODS)
def test_save_and_a_writer_give_the_bytes_of_encode(codec):
    options = {"seed": 0, "metadata": {"step": 1}}
    data, saved, written = gw.encode(SMALL, codec, **options), io.BytesIO(), io.BytesIO()
    assert gw.save(saved, SMALL, codec, **options) == len(data)
    assert saved.getvalue() == data
    if not codec.startswith("budget"):
        with gw.Writer(written, codec, **options) as writer:
            for name, x in SMALL.items():
                writer.write(name, x)
        assert written.getvalue() == data
    assert_same(gw.load(io.BytesIO(data)), gw.decode(data))


@each("channel", CHANNELS)
def test_messages_follow_one_another(channel):
    messages = [LARGE, [normal(3), normal(4)], normal((2, 2)), {}]

    def send(end):
        with end:
            for step, tensors in enumerate(messages):
                gw.save(end, tensors, metadata={"step": step})

    receiving, sending = CHANNELS[channel]()
    found = []
    with ThreadPoolExecutor(1) as pool, receiving:
        sent = pool.submit(send, sending)
        while not (reader := gw.Reader(receiving)).at_end():
            assert reader.metadata == {"step": len(found)}
            found.append(reader.read())
        sent.result()
    assert_same(found, messages)


@each("channel", CHANNELS)
def test_a_tensor_arrives_before_the_next_is_written(channel):
    receiving, sending = CHANNELS[channel]()
    with receiving:
        with sending:
            writer, reader = gw.Writer(sending), gw.Reader(receiving)
            for name, x in SMALL.items():
                writer.write(name, x)
                assert_same(dict([next(reader)]), {name: x})
            writer.abandon()
        with pytest.raises(gw.TruncatedError):
            next(reader)


def test_streams_that_move_a_few_bytes_at_a_time():
    class Trickle(io.BytesIO):
        def write(self, data):
            return super().write(data[:7])

        def read(self, size):
            return super().read(min(size, 5))

    stream = Trickle()
    gw.save(stream, SMALL)
    stream.write(b"after")
    stream.seek(0)
    assert_same(gw.load(stream), SMALL)
    assert stream.read(5) == b"after"


def test_paths_and_wrapped_files(tmp_path):
    for path in tmp_path / "a.gw", str(tmp_path / "b.gw"):
        assert gw.save(path, LARGE) == os.path.getsize(path)
        assert_same(gw.load(path), LARGE)
        with gw.Reader(path) as reader:
            assert reader.structure == "mapping"
            assert_same(dict(reader), LARGE)
    with gzip.open(tmp_path / "c.gz", "wb", 1) as file:
        gw.save(file, SMALL)
    with gzip.open(tmp_path / "c.gz") as file:
        assert_same(gw.load(file), SMALL)


def test_a_path_holds_one_message(tmp_path):
    (tmp_path / "two.gw").write_bytes(gw.encode(SMALL) * 2)
    with pytest.raises(gw.CorruptError, match="open file"):
        gw.load(tmp_path / "two.gw")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.gw"
    gw.save(path, SMALL)
    with pytest.raises(gw.NonFiniteError):
        gw.save(path, LARGE | {"bad": np.array([np.nan])}, "affine(bits=8)")
    with pytest.raises(KeyboardInterrupt), gw.Writer(path) as writer:
        writer.write("big", LARGE["big"])
        assert_same(gw.load(path), SMALL)
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["model.gw"]
    assert_same(gw.load(path), SMALL)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
def test_save_keeps_links_modes_and_named_pipes(tmp_path):
    target, link, fifo = (tmp_path / name for name in ("target", "link", "fifo"))
    target.touch(0o600)
    link.symlink_to(target)
    gw.save(link, SMALL)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert_same(gw.load(target), SMALL)
    os.mkfifo(fifo)
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(gw.save, fifo, LARGE)
        assert_same(gw.load(fifo), LARGE)
        sent.result()
    assert fifo.is_fifo()


def test_load_picks_names_and_counts_only_those_against_the_limit():
    data = gw.encode(LARGE)
    found = gw.load(io.BytesIO(data), names=["n", "w"], limits=gw.Limits(max_bytes=2408))
    assert_same(found, {"w": SMALL["w"], "n": SMALL["n"]})
    with pytest.raises(gw.MismatchError, match="'absent'"):
        gw.load(io.BytesIO(data), names=["w", "absent"])
    with pytest.raises(gw.InputError):
        gw.load(io.BytesIO(data), names="w")


def test_load_takes_the_options_of_decode(torch):
    stream = io.BytesIO()
    gw.save(stream, SMALL, base=SMALL)
    gw.save(stream, SMALL, "topk(k=2)")
    gw.save(stream, SMALL)
    stream.seek(0)
    assert_same(gw.load(stream, base=SMALL, like=SMALL), SMALL)
    assert isinstance(gw.load(stream, dense=False, framework="torch")["w"].values, torch.Tensor)
    with pytest.raises(gw.MismatchError):
        gw.load(stream, like=LARGE)


def test_a_writer_goes_on_after_refusing_a_tensor():
    stream, late_nan = io.BytesIO(), np.append(LARGE["big"], F32.type(np.nan))
    with gw.Writer(stream, "affine(bits=8)") as writer:
        writer.write("w", SMALL["w"], "raw")
        for name, x in ("w", normal(1)), ("nan", late_nan), (None, normal(1)), ("text", "a"):
            with pytest.raises(gw.InputError):
                writer.write(name, x)
        writer.write("n", SMALL["n"])
    assert_same(gw.decode(stream.getvalue()), {"w": SMALL["w"], "n": SMALL["n"]})
    with pytest.raises(gw.InputError, match="closed"):
        writer.write("late", normal(1))


def test_a_writer_makes_lists_and_single_tensors():
    x = normal(3)
    for structure, expected in ("list", [x]), ("tensor", x):
        stream = io.BytesIO()
        with gw.Writer(stream, structure=structure) as writer:
            writer.write(None, x)
        assert stream.getvalue() == gw.encode(expected)
    with pytest.raises(gw.InputError), gw.Writer(io.BytesIO(), structure="tensor"):
        pass


def test_a_writer_whose_stream_failed_cannot_be_finished():
    stream = io.BytesIO()
    with pytest.raises(gw.InputError, match="abandoned"), gw.Writer(stream) as writer:
        stream.close()
        with pytest.raises(ValueError, match="closed file"):
            writer.write("w", normal(3))


def test_what_is_no_binary_stream_is_refused():
    for wrong in io.StringIO("text"), gw.encode(SMALL), 3:
        with pytest.raises(gw.InputError):
            gw.load(wrong)
        with pytest.raises(gw.InputError):
            gw.save(wrong, SMALL)


@pytest.mark.parametrize(("tensors", "size"), [(SMALL, 1), (SMALL, 13), (LARGE, 70_001)])
def test_a_decoder_takes_chunks_of_any_size_from_a_reused_buffer(tensors, size):
    data, decoder, found = gw.encode(tensors, "raw", metadata={"a": 1}), gw.Decoder(), {}
    buffer = bytearray(size)
    for at in range(0, len(data), size):
        assert not decoder.done and 0 < decoder.needed <= len(data) - at
        chunk = data[at : at + size]
        buffer[: len(chunk)] = chunk
        found |= decoder.feed(memoryview(buffer)[: len(chunk)])
    decoder.close()
    assert (decoder.done, decoder.needed, decoder.metadata) == (True, 0, {"a": 1})
    assert_same(found, tensors)


def test_a_decoder_that_has_refused_keeps_refusing():
    data = gw.encode(SMALL)
    unfinished, overfed, foreign = gw.Decoder(), gw.Decoder(), gw.Decoder()
    assert list(unfinished.feed(data[:-1])) == list(SMALL)
    for decoder, fail, error in (
        (unfinished, unfinished.close, gw.TruncatedError),
        (overfed, lambda: overfed.feed(data + b"\x89"), gw.CorruptError),
        (foreign, lambda: foreign.feed(b"P"), gw.CorruptError),
    ):
        for call in fail, decoder.close, lambda decoder=decoder: decoder.feed(data[-1:]):
            with pytest.raises(error):
                call()
        assert not decoder.done


def test_a_stream_longer_than_2_to_the_31_bytes_needs_little_memory():
    x, count = np.arange(1 << 20, dtype=np.int32), 513

    class Loopback:
        decoder, size, arrived = gw.Decoder(threads=1), 0, 0

        def write(self, data):
            self.size += len(data)
            for found in self.decoder.feed(data).values():
                self.arrived += found[-1] == x[-1]

    stream = Loopback()
    with traced_memory() as memory, gw.Writer(stream, "raw", structure="list", threads=1) as writer:
        for _ in range(count):
            writer.write(None, x)
    assert (stream.size > 2**31, stream.arrived, stream.decoder.done) == (True, count, True)
    assert memory.peak < 4 * x.nbytes


@each("codec", ["lossless", "affine(bits=8)"])
def test_a_base_that_changes_under_a_stream_is_refused(codec):
    tied = normal(50)
    model, newer = {"emb": tied, "head": tied}, dict.fromkeys(("emb", "head"), tied + 1)
    reader = gw.Reader(io.BytesIO(gw.encode(newer, codec, base=model)), base=model)
    writer = gw.Writer(io.BytesIO(), codec, base=model)
    name, tensor = next(reader)
    model[name][...] = tensor
    with pytest.raises(gw.MismatchError, match=r"changed.*head|head.*changed"):
        next(reader)
    with pytest.raises(gw.InputError, match="changed"):
        writer.write("head", newer["head"])


def test_a_base_may_change_once_its_tensor_has_begun():
    base = normal(600_000)
    data = gw.encode(base + normal(600_000, seed=1), "affine(bits=8)", base=base)
    expected, decoder = gw.decode(data, base=base), gw.Decoder(base=base)
    assert decoder.feed(data[:-1000]) == {}
    base += 1
    assert_same(decoder.feed(data[-1000:])[0], expected)


def test_mistaken_sources_targets_and_names(tmp_path):
    gw.save(tmp_path / "a.gw", SMALL)
    with open(tmp_path / "a.gw") as file, pytest.raises(gw.InputError, match="open for text"):
        gw.load(file)
    with pytest.raises(gw.InputError, match="collection"):
        gw.load(tmp_path / "a.gw", names=5)
    with pytest.raises(gw.InputError, match="folder"):
        gw.save(f"{tmp_path}/absent/", SMALL)
    assert os.listdir(tmp_path) == ["a.gw"]


@each("megabytes", [3, 20, 45])
def test_a_long_message_is_the_same_in_memory_as_on_a_stream(megabytes):
    x, file = np.arange(megabytes << 18, dtype=np.uint32), io.BytesIO()
    gw.save(file, x, "raw")
    assert gw.encode(x, "raw") == file.getvalue()

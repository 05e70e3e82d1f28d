"""Copies and pickles of the objects that take messages, and of what they give."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from samples import BF16, METHODS, assert_same, each, gradient, normal, roomy

import gradwire as gw

WAYS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}
TENSORS = {"w": gradient(20, 30), "b": normal(30, BF16), "n": np.array(7)}


@each("way", WAYS)
@each("framework", ["numpy", "torch"])
def test_a_copy_of_an_accumulator_has_its_own_sums(way, framework):
    pytest.importorskip(framework)
    first, second = gw.encode(TENSORS), gw.encode(TENSORS | {"n": np.array(9)}, "sign")
    like = gw.decode(first, framework=framework)
    if framework == "torch":
        # torch itself refuses to copy a tensor that is no leaf.
        like["w"] = like["w"].requires_grad_() * 2
    total, expected = gw.Accumulator(like), gw.Accumulator(like)
    for one in total, expected:
        one.add(first, 2)
    before, other = gw.encode(total.sum()), WAYS[way](total)
    for one in other, expected:
        one.add(second)
    assert (gw.encode(total.sum()), total.count, other.count) == (before, 1, 2)
    assert gw.encode(other.mean()) == gw.encode(expected.mean())
    assert type(other.mean()["b"]) is type(like["b"])


def test_pickles_with_a_torch_like_open_in_a_fresh_process(torch):
    like = torch.ones(3, dtype=torch.bfloat16)
    program = """
import pickle, sys
total, decoder, data = pickle.load(sys.stdin.buffer)
total.add(data)
print(total.mean(), decoder.feed(data)[0])
"""
    given = pickle.dumps((gw.Accumulator(like), gw.Decoder(like=like), gw.encode(like)))
    run = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True)
    assert run.stdout.decode().strip() == f"{like} {like}", run.stderr


def check_copies_go_on(data, cuts, way, **options):
    expected = gw.encode(gw.decode(data, **options), "raw")
    for cut in cuts:
        decoder = gw.Decoder(threads=2, **options)
        early = decoder.feed(data[:cut])
        other = WAYS[way](decoder)
        for one in decoder, WAYS[way](other), other:
            assert gw.encode(early | one.feed(data[cut:]), "raw") == expected
            one.close()


@each("way", WAYS)
@each("framework", ["numpy", "torch"])
def test_a_decoder_is_copied_at_any_byte(way, framework):
    pytest.importorskip(framework)
    data = gw.encode({"a": normal(3), "b": normal(2, BF16)}, metadata={"step": 1})
    check_copies_go_on(data, range(len(data) + 1), way, like=gw.decode(data, framework=framework))


def record_starts(data):
    return [field.offset + 5 for field in gw.annotate(data) if field.name == "record link"]


@each("codec", METHODS)
def test_a_decoder_is_copied_between_layers(codec):
    tensors = TENSORS | {"w": np.where(np.eye(20, 30), np.inf, TENSORS["w"])}
    data = gw.encode(tensors, roomy(codec), seed=0, nonfinite="keep")
    for dense in True, False:
        check_copies_go_on(data, record_starts(data), "pickle", dense=dense)


@each("way", WAYS)
@each("case", ["dense", "sparse", "difference"])
def test_a_decoder_is_copied_while_its_threads_build_a_tensor(way, case):
    x = {"w": normal(1_200_000)}
    base = {"w": x["w"] / 2} if case == "difference" else None
    data = gw.encode(x, "topk(ratio=0.6)" if case == "sparse" else "affine(bits=8)", base=base)
    assert gw.inspect(data).tensors[0].layers[0].segments > 1
    check_copies_go_on(data, record_starts(data)[-3:-1], way, base=base, dense=False)


@each("way", WAYS)
def test_a_copy_of_a_decoder_that_refused_refuses_too(way):
    decoder = gw.Decoder()
    with pytest.raises(gw.CorruptError):
        decoder.feed(b"not a message")
    with pytest.raises(gw.CorruptError):
        WAYS[way](decoder).feed(gw.encode(TENSORS))


@each("way", WAYS)
def test_a_reader_and_a_writer_refuse_as_files_do(way):
    for holder in gw.Reader(io.BytesIO()), gw.Writer(io.BytesIO()):
        with pytest.raises(TypeError, match=f"{type(holder).__name__}.*open stream"):
            WAYS[way](holder)


@each("way", [*WAYS, "oldest pickle"])
def test_results_and_limits(way):
    duplicate = WAYS.get(way, lambda x: pickle.loads(pickle.dumps(x, 0)))
    data = gw.encode(TENSORS, "topk(k=3)", metadata={"step": 1})
    for value in gw.Limits(max_rank=3), gw.inspect(data), gw.annotate(data):
        assert duplicate(value) == value
    sparse = gw.decode(data, dense=False)["w"]
    assert_same(duplicate(sparse).to_dense(), sparse.to_dense())
    assert (duplicate(sparse).values is sparse.values) == (way == "copy")
    found = gw.salvage(data[:-30])
    other = duplicate(found)
    assert_same(other.intact, found.intact)
    assert found.intact and other.lost_bytes == found.lost_bytes and other.metadata == {"step": 1}

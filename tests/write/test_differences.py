"""`base=` in an `Encoder` and an `Accumulator`, and tied tensors that travel once."""

import io
import pickle

import numpy as np
import pytest
from samples import BF16, F32, F64, LOSSY, assert_same, each, gradient, normal, roomy
from weights import copied, model

import gradwire as gw
from gradwire.format.parser import StoredTensor


def round_of(step, dtype):
    """A client's weights lie near the server's, which move from round to round."""
    base = {"w": normal((40, 50), dtype, step), "n": np.array([step])}
    moved = base["w"].astype(F64) + gradient(40, 50, F64, step) / 8
    return base, {"w": moved.astype(dtype), "n": base["n"] + 1}


@each("codec", [*LOSSY, "budget(bits=30)", "budget(bits=14)"])
@each("dtype", [F32, BF16])
@each("version", [1, 2])
def test_the_residual_of_a_difference_is_what_the_receiver_lacks(codec, dtype, version):
    encoder, owed = gw.Encoder(codec, seed=0), 0
    for step in range(3):
        base, new = round_of(step, dtype)
        kept = copied(new)
        data = encoder.encode(new, base=base, version=version)
        back = gw.decode(data, base=base)
        assert data[4] == version and back["n"] == step + 1
        wanted = new["w"].astype(F64) + owed
        owed = wanted - back["w"].astype(F64)
        assert np.abs(encoder.residuals["w"] - owed).max() < 1e-5
        squares = np.square(wanted - base["w"].astype(F64)).sum(), np.square(owed).sum()
        last = encoder.stats.last
        assert (last.squared_input, last.squared_error) == pytest.approx(squares, 1e-3, 1e-7)
        assert last.error < 1.05
        assert_same(new, kept)


@each("version", [1, 2])
def test_an_exact_step_sends_the_residual_of_a_difference(version):
    encoder = gw.Encoder("topk(k=10)")
    base, new = round_of(0, F32)
    encoder.encode(new, base=base)
    owed = encoder.residuals["w"]
    data = encoder.encode(base, codec="lossless", base=base, version=version)
    assert_same(gw.decode(data, base=base)["w"], base["w"] + owed)
    assert not encoder.residuals["w"].any()


@each("version", [1, 2])
@each("dtype", [F32, BF16, F64])
def test_an_accumulator_averages_differences_from_its_base(version, dtype):
    base, first = round_of(0, dtype)
    second = {"w": (2 * base["w"]).astype(dtype), "n": np.array([5])}
    given = copied(base)
    total = gw.Accumulator(base, base=given)
    given["w"][:] = 0
    messages = [
        gw.encode(x, "topk(ratio=0.2)", base=base, version=version) for x in (first, second)
    ]
    added = [total.add(data, weight) for data, weight in zip(messages, (1, 3), strict=True)]
    wide, total = base["w"].astype(F64), pickle.loads(pickle.dumps(total))
    steps = [gw.decode(data, base=base)["w"].astype(F64) - wide for data in messages]
    assert added == [(pytest.approx(np.linalg.norm(step), 1e-6), False) for step in steps]
    summed = steps[0] + 3 * steps[1]
    assert np.allclose(total.sum(difference=True)["w"], summed, atol=1e-6)
    assert np.allclose(total.sum()["w"], summed + 4 * wide, atol=1e-5)
    assert np.allclose(total.mean(difference=True)["w"], summed / 4, atol=1e-6)
    senders = np.maximum((steps[0] != 0) + 3 * (steps[1] != 0), 1)
    assert np.allclose(total.mean("senders", difference=True)["w"], summed / senders, atol=1e-6)
    mean = total.mean()
    assert mean["w"].dtype == dtype and mean["n"] == 5
    assert np.allclose(
        mean["w"].astype(F64), wide + summed / 4, 2**-8 if dtype == BF16 else 0, 1e-6
    )


@each("version", [1, 2])
@each("codec", ["lossless", "topk(k=5)"])
def test_an_accumulator_refuses_a_replay_and_whatever_names_no_base(version, codec):
    old, new = round_of(0, F32)
    replayed = gw.encode(new, codec, base=old, version=version)
    total = gw.Accumulator(new, base=gw.decode(replayed, base=old))
    for data in replayed, gw.encode(new, codec), gw.encode(new, base=new, follows="a"):
        with pytest.raises(gw.MismatchError):
            total.add(data)
    with pytest.raises(gw.MismatchError, match="base="):
        gw.Accumulator(new).add(replayed)
    assert total.count == 0


def test_clipping_acts_on_the_difference_and_is_reported():
    base = {"w": np.full(4, 100, F32), "z": np.ones(1, "c8"), "mask": np.array([-np.inf, 0], F32)}
    total = gw.Accumulator(base, base=base, max_norm=1)
    new = base | {"w": base["w"] + [3, 0, 0, 0], "z": base["z"] + 4j}
    new["w"] = new["w"].astype(F32)
    assert total.add(gw.encode(new, base=base, version=2)) == (5, True)
    assert total.add_tensors(base, 0) == (0, False)
    mean = total.mean()
    assert np.allclose(mean["w"], [100.6, 100, 100, 100]) and np.allclose(mean["z"], 1 + 0.8j)
    assert_same(mean["mask"], base["mask"])
    assert gw.Accumulator(base, nonfinite="keep").add_tensors(base) == (None, False)


def test_what_an_accumulator_cannot_do_is_said():
    x = normal(3)
    for make, why in (
        (lambda: gw.Accumulator(x, base=x[:2]), "in the base"),
        (lambda: gw.Accumulator(x).sum(difference=True), "given a base"),
        (lambda: gw.Accumulator(np.zeros(2, gw.numpy_dtype("bits8"))), "only carried"),
    ):
        with pytest.raises(gw.InputError, match=why):
            make()


@each("codec", ["lossless", "raw", *LOSSY])
@each("based", [False, True])
def test_in_format_2_a_tied_array_travels_once(codec, based):
    tied = gradient(40, 50)
    tensors = {"in": tied, "other": normal(9), "out": tied[:]}
    base = {name: x * F32.type(0.9) for name, x in tensors.items()} if based else None
    data = gw.encode(tensors, codec, base=base, version=2, seed=0)
    assert "bytes" not in codec or len(data) <= 600
    info = gw.inspect(data).tensors
    assert [one.tied_to for one in info] == [None, None, "in"] and info[2].size < 30
    for back in gw.decode(data, base=base), gw.load(io.BytesIO(data), base=base):
        assert_same(back["out"], back["in"])
        assert not np.shares_memory(back["out"], back["in"])
    alone = gw.load(io.BytesIO(data), names=["out"], base=base and {"out": base["out"]})
    assert_same(alone["out"], back["in"])
    assert_same(gw.salvage(data, base=base).intact, back)


@each("codec", ["topk(k=5)", "cast(dtype=float32)", "budget(bits=2)", "lowrank(rank=1)"])
def test_tied_names_keep_their_residuals_in_format_2(codec):
    encoder, owed = gw.Encoder(roomy(codec), seed=0), 0
    for step in range(4):
        x = gradient(40, 50, seed=step)
        data = encoder.encode({"a": x, "b": x}, codec="raw" if step == 3 else None, version=2)
        back = gw.decode(data)
        assert_same(back["a"], back["b"])
        assert gw.inspect(data).tensors[1].tied_to == ("a" if step < 3 else None)
        owed = owed + x - back["a"].astype(F64)
        assert all(np.abs(one - owed).max() < 1e-5 for one in encoder.residuals.values())


def test_arrays_are_tied_only_with_equal_codecs_and_bases():
    old, new = model()
    new["head"], old["head"] = new["embedding"], old["embedding"] + old["embedding"]
    data = gw.encode(new, base=old, version=2)
    assert gw.inspect(data).tensors[-1].tied_to is None
    assert_same(gw.decode(data, base=old), new)
    back = gw.decode(gw.encode(new, {"head": "sign(norm=1)", "*": "raw"}, version=2))
    assert_same(back["embedding"], new["embedding"])
    assert np.unique(back["head"]).size == 2


def test_a_tie_counts_against_the_limit_and_is_lost_with_its_source():
    x = normal(1000)
    data = bytearray(gw.encode(dict.fromkeys("abc", x) | {"d": normal(3)}, version=2))
    with pytest.raises(gw.LimitError):
        gw.decode(data, limits=gw.Limits(max_bytes=3 * x.nbytes + 100))
    data[200] ^= 1
    assert list(gw.salvage(data).intact) == ["d"]


@each("dense", [True, False])
def test_many_ties_are_copied_and_not_each_decoded(dense, monkeypatch):
    x = gw.Sparse(np.arange(0, 300_000, 3), normal(100_000), (300_000,))
    data, loaded = gw.encode({str(n): x for n in range(9)}, version=2), []
    segments = StoredTensor.segments
    monkeypatch.setattr(StoredTensor, "segments", lambda self: loaded.append(1) or segments(self))
    for read in gw.decode, lambda data, dense: gw.load(io.BytesIO(data), dense=dense):
        found = list(read(data, dense=dense).values())
        for one in found:
            assert_same(one if dense else one.to_dense(), x.to_dense())
            (one if dense else one.values)[:] = 0
    gw.verify(data, dense=dense)
    assert len(loaded) == 3 * 3

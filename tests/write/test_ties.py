"""One array under several names decodes alike under each, and nothing else is taken for that."""

import gc
import io
import weakref
from collections.abc import Mapping

import numpy as np
import pytest
from samples import BF16, F32, F64, LOSSY, assert_same, each, gradient, normal

import gradwire as gw

RANDOM = "randk(ratio=0.3) + natural"
VARYING = [RANDOM, "rotate + qsgd(levels=4)", "budget(bits=2)", "budget(error=0.05)"]


class Lazy(Mapping):
    def __init__(self, names, make):
        self.names, self.make = names, make

    def __getitem__(self, name):
        return self.make(name)

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


def tied(seed=0, dtype=F32):
    x = gradient(60, 50, dtype, seed)
    return {"embed": x, "other": gradient(40, 70, dtype, seed + 50), "lm_head.weight": x[:]}


def assert_tied(data, **options):
    back = gw.decode(data, **options)
    assert_same(back["embed"], back["lm_head.weight"])
    return back


def error_of(tensors, back):
    lost = sum(np.square(x.astype(F64) - back[name]).sum() for name, x in tensors.items())
    return lost / sum(np.square(x.astype(F64)).sum() for x in tensors.values())


@each("codec", sorted({*LOSSY, *VARYING}))
def test_tied_names_decode_alike(codec):
    for dtype in F32, BF16:
        data = gw.encode(tied(dtype=dtype), codec, seed=1)
        assert_tied(data)
        assert gw.inspect(data).version == 1
        gw.save(file := io.BytesIO(), tied(dtype=dtype), codec, seed=1)
        assert file.getvalue() == data


@each("codec", VARYING)
def test_ties_in_strided_views_and_sparse_tensors(codec):
    x = gradient(60, 50)
    places, values = np.arange(0, 3000, 2), normal(1500)
    for make in lambda: x.T, lambda: x[::2, 3:], lambda: gw.Sparse(places, values, 3000):
        tensors = {"a": make(), "b": normal(999), "c": make()}
        first, _, second = gw.decode(gw.encode(tensors, codec)).values()
        assert first.any()
        assert_same(first, second)


@each("codec", VARYING)
@each("dtype", ["float32", "bfloat16"])
def test_a_state_dict_with_tied_weights(torch, codec, dtype):
    model = torch.nn.ModuleDict(
        {"embed": torch.nn.Embedding(90, 40), "head": torch.nn.Linear(40, 90)}
    ).to(getattr(torch, dtype))
    model.head.weight = model.embed.weight
    state = model.state_dict()
    assert state["embed.weight"] is not state["head.weight"]
    for tensors in state, Lazy(list(state), lambda name: state[name].detach()):
        back = gw.decode(gw.encode(tensors, codec))
        assert_same(back["embed.weight"], back["head.weight"])


@each("equalize", ["true", "false"])
@each("size", [200, 700, 3000, 12000, 28000, 40000])
def test_a_cap_on_size_counts_every_name(size, equalize):
    data = gw.encode(tied(), f"budget(bytes={size}, equalize={equalize})")
    back = assert_tied(data)
    assert len(data) <= size
    assert size < 1000 or len(data) >= 0.97 * size or error_of(tied(), back) == 0


def test_bits_count_every_name():
    assert 0.97 * 2200 <= len(gw.encode(tied(), "budget(bits=2)")) <= 2200


@each("error", [0.3, 0.01, 1e-5])
@each("scale", [0.1, 1, 10])
def test_a_cap_on_error_counts_every_name(error, scale):
    tensors = tied()
    tensors["other"] *= scale
    back = assert_tied(gw.encode(tensors, f"budget(error={error})"))
    assert 0.8 * error < error_of(tensors, back) <= error


@each("codec", ["budget(bytes=900)", "budget(error=0.02)"])
def test_names_under_two_equal_budgets_keep_both_caps(codec):
    tensors = tied()
    data = gw.encode(tensors, {"embed": codec, "*": codec})
    back, sizes = assert_tied(data), [tensor.size for tensor in gw.inspect(data).tensors]
    if "bytes" in codec:
        assert max(sizes[0], sum(sizes[1:])) <= 900
    else:
        assert error_of({"embed": tensors.pop("embed")}, back) <= 0.02
        assert error_of(tensors, back) <= 0.02


@each("codec", VARYING)
def test_ties_with_a_base(codec):
    base = tied(7)
    assert_tied(gw.encode(tied(), codec, base=base), base=base)
    base["lm_head.weight"] = gradient(60, 50, seed=8)
    apart = {name: x.copy() for name, x in tied().items()}
    assert gw.encode(tied(), codec, base=base, seed=0) == gw.encode(apart, codec, base=base, seed=0)


@each("other", ["lossless", "randk(ratio=0.5)", "budget(bits=4)"])
@each("codec", VARYING)
def test_names_with_different_codecs_each_get_their_own(codec, other):
    rules, apart = {"embed": other, "*": codec}, {name: x.copy() for name, x in tied().items()}
    assert gw.encode(tied(), rules, seed=0) == gw.encode(apart, rules, seed=0)


@each("codec", [*VARYING, "lowrank(rank=2)", "budget(bits=33)", "budget(bits=33) + coder(none)"])
def test_an_encoder_keeps_ties_across_steps_and_a_reload(codec):
    encoder, owed = gw.Encoder(codec, seed=0), dict.fromkeys(tied(), 0.0)
    for step in range(7):
        if step == 3:
            state, encoder = encoder.state_dict(), gw.Encoder(codec)
            encoder.load_state_dict(state)
        if step == 5:
            assert_same(encoder.residuals["embed"], encoder.residuals["lm_head.weight"])
            encoder.reset("embed")
            owed["embed"] = 0.0
        back = assert_tied(encoder.encode(tied(step)))
        owed = {name: owed[name] + x.astype(F64) - back[name] for name, x in tied(step).items()}
        for name, residual in encoder.residuals.items():
            np.testing.assert_allclose(residual, owed[name], atol=1e-4)


@each("codec", [RANDOM, "budget(bytes=300)"])
@each("before", ["sparse", "dense"])
def test_names_that_become_tied_each_keep_what_they_owe(codec, before):
    def entries(seed):
        return gw.Sparse(np.random.default_rng(seed).choice(900, 99, False), normal(99), 900)

    encoder, shared = gw.Encoder(codec, seed=0), entries(2)
    first = entries(0) if before == "sparse" else normal(900)
    encoder.encode({"embed": first, "lm_head.weight": entries(1)})
    owed = {name: whole(x) + shared.to_dense() for name, x in encoder.residuals.items()}
    back = assert_tied(encoder.encode({"embed": shared, "lm_head.weight": shared}))
    for name, residual in encoder.residuals.items():
        np.testing.assert_allclose(whole(residual), owed[name] - back[name], atol=1e-5)


def whole(x):
    return x.to_dense() if isinstance(x, gw.Sparse) else x


def test_other_views_of_the_same_memory_are_not_tied():
    x = gradient(50, 50)
    views = [x, x.T, x.reshape(25, 100), x[:25], x[::2], x[25:]]
    views = {str(n): view for n, view in enumerate(views)}
    apart = {name: view.copy() for name, view in views.items()}
    for codec in VARYING:
        assert gw.encode(views, codec, seed=0) == gw.encode(apart, codec, seed=0)


@each("codec", VARYING)
def test_a_lazy_mapping_s_temporaries_are_not_tied(codec):
    """Each is freed before the next is made, so the allocator gives the same address again."""
    names = list("abcdef")
    for make in lambda name: np.ones((9, 11), F32), lambda name: np.ones((99, 30), F32).T:
        expected = gw.encode({name: make(name) for name in names}, codec, seed=0)
        assert gw.encode(Lazy(names, make), codec, seed=0) == expected


@each("codec", VARYING)
def test_a_buffer_that_a_lazy_mapping_refills_is_not_tied(codec):
    tensors, buffer = {name: normal(900, seed=ord(name)) for name in "abc"}, np.empty(900, F32)

    def refill(name):
        buffer[:] = tensors[name]
        return buffer

    expected = gw.Encoder(codec, seed=0).encode(tensors)
    assert gw.Encoder(codec, seed=0).encode(Lazy(list(tensors), refill)) == expected


def test_a_lazy_mapping_s_ties_are_found_and_its_tensors_let_go():
    tensors, made, most = tied(), [], 0
    assert_tied(gw.encode(Lazy(list(tensors), lambda name: tensors[name][:]), RANDOM))

    def make(name):
        nonlocal most
        gc.collect(0)
        most = max(most, sum(one() is not None for one in made))
        made.append(weakref.ref(x := np.ones(99, F32)))
        return x

    gw.encode(Lazy(list("abcdefgh"), make), RANDOM)
    assert most <= 2


def test_non_finite_values_in_a_tied_array():
    tensors = tied()
    tensors["embed"][3, 4] = np.inf
    for codec in VARYING:
        assert assert_tied(gw.encode(tensors, codec, nonfinite="keep"))["embed"][3, 4] == np.inf
        with pytest.raises(gw.NonFiniteError):
            gw.encode(tensors, codec)


@pytest.mark.parametrize("codec", ["budget(bits=8)", lambda *_: "lossless"], ids=["budget", "rule"])
def test_a_mapping_that_refills_one_buffer_is_refused_where_all_are_read_first(codec):
    buffer = np.empty(4000, "f4")

    class Refilling(Mapping):
        def __getitem__(self, name):
            buffer[:] = ord(name)
            return buffer

        def __iter__(self):
            return iter("ab")

        def __len__(self):
            return 2

    with pytest.raises(gw.InputError, match=r"overwrote.*'a'"):
        gw.encode(Refilling(), codec)
    assert [x[0] for x in gw.decode(gw.encode(Refilling())).values()] == [ord("a"), ord("b")]

"""Inputs that are known to break gradient codecs, each under every method."""

import io
import random

import ml_dtypes
import numpy as np
import pytest
from samples import (
    BF16,
    DETERMINISTIC_QUANTIZERS,
    EXACT,
    F16,
    F32,
    F64,
    FLOATS,
    LOSSY,
    METHODS,
    NOT_FLOATS,
    QUANTIZERS,
    SELECTORS,
    TRANSFORMED,
    any_bits,
    assert_same,
    each,
    normal,
    relative_error,
    roomy,
    through,
    traced_memory,
)

import gradwire as gw

SHAPES = [(), (0,), (3, 0), (0, 3), (3,), (3, 3), (2, 3, 3, 3), (1,), (7,), (9,), (1, 9), (1009,)]


def test_the_lists_name_every_method():
    built_in = {one.name for one in gw.catalog() if one.kind not in ("index", "coder")}
    listed = {stage.split("(")[0] for codec in METHODS for stage in codec.split(" + ")}
    assert built_in == listed


@each("codec", METHODS)
def test_all_zeros_stay_zeros(codec):
    zeros = {f"{dtype}{n}": np.zeros((n, n), dtype) for dtype in FLOATS for n in (1, 20)}
    assert not any(back.astype(F64).any() for back in through(zeros, codec).values())


@each("codec", METHODS)
def test_a_zero_block_beside_a_random_one_stays_zero(codec):
    for dtype in (F64, F32, BF16):
        x = normal((128, 64), dtype)
        x[:64] = 0
        back = through(x, codec).astype(F64)
        assert np.isfinite(back).all()
        # A rotation of the whole tensor mixes the two blocks, which is its purpose.
        assert not back[:64].any() or codec.startswith("rotate +")


@each("codec", EXACT + DETERMINISTIC_QUANTIZERS)
def test_a_deterministic_quantizer_gives_a_constant_back(codec):
    constants = (0.375, -3.0) if "cast" in codec else (0.1, -7.3, 1e-3, 12345.678)
    for dtype in (F64, F32, F16, BF16):
        for size in (1, 2, 1000):
            given = [np.full(size, constant, dtype) for constant in constants]
            for back, x in zip(through(given, codec), given, strict=True):
                rounding = 32 * np.finfo(F64).eps * size + float(ml_dtypes.finfo(dtype).eps)
                np.testing.assert_allclose(back.astype(F64), x.astype(F64), rtol=rounding)


@each("codec", METHODS)
def test_shapes_and_dtypes_come_back(codec):
    tensors = {f"{dtype} {shape}": normal(shape, dtype) for dtype in FLOATS for shape in SHAPES}
    back = through(tensors, roomy(codec))
    assert list(back) == list(tensors)
    for name, x in tensors.items():
        assert (type(back[name]), back[name].dtype, back[name].shape) == (type(x), x.dtype, x.shape)
        assert np.isfinite(back[name].astype(F64)).all()


@each("codec", ["affine(bits=4, block=8)", "affine(bits=1, block=8)", "codebook(bits=2)"])
def test_padding_never_becomes_a_value(codec):
    for size in (1, 7, 9, 1009):
        x = np.random.default_rng(size).uniform(1000, 1001, size).astype(F32)
        assert np.abs(through(x, codec) - x).max() <= 0.5


def test_lossless_bfloat16_costs_at_most_two_bytes_a_value():
    for x in (any_bits(5000, BF16), normal(5000, BF16), normal(17, BF16)):
        assert gw.inspect(gw.encode(x)).tensors[0].value_bytes <= 2 * x.size + 1


@each("codec", METHODS)
def test_memory_layout_changes_no_byte(codec):
    x = normal((4, 6, 5, 3))
    read_only = x.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), F32, offset=1).reshape(x.shape)
    views = [
        x.transpose(2, 0, 3, 1).copy().transpose(1, 3, 0, 2),
        np.repeat(x, 2, axis=3)[..., ::2],
        x[::-1].copy()[::-1],
        np.asfortranarray(x),
        x.astype(">f4"),
        read_only,
        unaligned,
    ]
    plain = gw.encode(x, codec, seed=1)
    assert [gw.encode(view, codec, seed=1) == plain for view in views] == [True] * len(views)


@each("codec", METHODS)
def test_torch_tensors_give_the_same_bytes_and_are_not_changed(codec, torch):
    x = normal((4, 6, 5, 3))
    tensors = {
        "last": torch.tensor(x).contiguous(memory_format=torch.channels_last),
        "leaf": torch.tensor(x, requires_grad=True),
        "inner": torch.tensor(x, requires_grad=True) * 1,
    }
    plain = gw.encode({name: x.copy() for name in tensors}, codec, seed=1)
    assert gw.encode(tensors, codec, seed=1) == gw.encode(tensors, codec, seed=1) == plain
    encoder = gw.Encoder(codec)
    for _ in range(3):
        encoder.encode(tensors)
    for tensor in tensors.values():
        assert_same(tensor.detach().numpy(), x)


@each("codec", METHODS)
def test_a_batch_norm_loads_back_with_its_counter(codec, torch):
    sender, receiver = torch.nn.BatchNorm2d(5), torch.nn.BatchNorm2d(5)
    sender.num_batches_tracked.fill_(2**53 + 1)
    data = gw.encode(sender.state_dict(), codec)
    receiver.load_state_dict(gw.decode(data, like=receiver.state_dict()))
    assert receiver.num_batches_tracked.item() == 2**53 + 1


@each("codec", METHODS)
def test_integers_bools_and_complex_numbers_travel_exactly(codec):
    tensors = {dtype.name: any_bits((5, 7), dtype) for dtype in NOT_FLOATS}
    assert_same(through(tensors, roomy(codec)), tensors)
    assert_same(gw.decode(gw.Encoder(roomy(codec)).encode(tensors)), tensors)


@each("codec", ["topk(k=100)", "randk(k=100)", "topk(k=100, chunk=4)", "topk(k=100, tile=2)"])
def test_k_above_the_length_sends_everything(codec):
    x = normal((3, 5))
    assert_same(through(x, codec), x)


@each("quantizer", ["raw", *QUANTIZERS])
def test_a_threshold_that_nothing_passes_sends_nothing(quantizer):
    data = gw.encode(normal(50), f"threshold(value=100) + {quantizer}")
    assert_same(gw.decode(data), np.zeros(50, F32))
    assert gw.decode(data, dense=False).indices.size == 0


@each("selector", SELECTORS)
def test_any_selector_composes_with_any_quantizer(selector):
    tensors = [normal((12, 20), dtype) for dtype in (F64, F32, F16, BF16)]
    chosen = through(tensors, selector, seed=3)
    assert any(one.any() for one in chosen)
    for quantizer in QUANTIZERS:
        for back, kept in zip(
            through(tensors, f"{selector} + {quantizer}", seed=3), chosen, strict=True
        ):
            back, kept = back.astype(F64), kept.astype(F64)
            assert not back[kept == 0].any()
            assert np.vdot(back, kept) > 0 or not kept.any()


def bad_values(dtype):
    """Infinities where the dtype has them, and NaN with a sign and a payload."""
    bits = np.dtype(f"u{dtype.itemsize}")
    odd_nan = np.array([np.iinfo(bits).max], bits).view(dtype)
    return np.concatenate([np.array([np.inf, -np.inf, np.nan]).astype(dtype), odd_nan])


@each("codec", EXACT)
def test_exact_codecs_keep_every_bit_of_nan_and_infinity(codec):
    signalling = np.array([0x7F800001, 0xFFA00000, 0x80000000], np.uint32).view(F32)
    tensors = [np.tile(bad_values(dtype), 10) for dtype in FLOATS] + [signalling]
    assert_same(through(tensors, codec), tensors)
    assert_same(gw.decode(gw.Encoder(codec).encode(tensors)), tensors)


@each("codec", LOSSY)
def test_lossy_codecs_refuse_nan_and_infinity_by_name(codec):
    for dtype in FLOATS:
        for seed, (bad, place) in enumerate(zip(bad_values(dtype), (0, 299, 150, 17), strict=True)):
            x = normal(300, dtype)
            x[place] = bad
            for given in (x.reshape(15, 20), gw.Sparse(np.arange(300) * 3, x, (30, 30))):
                with pytest.raises(gw.NonFiniteError, match="'bad'") as caught:
                    gw.encode({"good": normal(9), "bad": given}, codec, seed=seed)
                assert caught.value.tensor == "bad"


@each("codec", LOSSY)
def test_kept_nonfinite_values_arrive_and_harm_no_others(codec):
    places = [0, 5, 150, 299]
    for dtype in FLOATS:
        clean = normal(300, dtype)
        clean[places] = 0
        x = clean.copy()
        x[places] = bad_values(dtype)
        back = through(x.reshape(15, 20), codec, nonfinite="keep").ravel()
        assert_same(back[places], x[places])
        back[places] = 0
        usual = max(
            relative_error(through(clean.reshape(15, 20), codec, seed=seed).ravel(), clean)
            for seed in range(4)
        )
        assert relative_error(back, clean) <= 1.6 * usual + 1e-6
        nothing_finite = bad_values(dtype)
        assert_same(through(nothing_finite, codec, nonfinite="keep"), nothing_finite)


@each("codec", LOSSY)
def test_kept_nonfinite_values_of_a_sparse_tensor(codec):
    x = gw.Sparse([9, 2, 40, 7], np.array([1, np.inf, np.nan, -2], F32), (8, 8))
    data = gw.encode(x, codec, nonfinite="keep", seed=0)
    back = gw.decode(data).ravel()
    assert_same(back[[2, 40]], x.values[1:3])
    assert np.isfinite(np.delete(back, [2, 40])).all()
    assert_same(gw.decode(data, dense=False).to_dense().ravel(), back)


@each("codec", LOSSY)
@each("nonfinite", ["raise", "keep"])
def test_a_nonfinite_step_leaves_every_residual_as_it_was(codec, nonfinite):
    def step(first):
        return {"before": normal(40), "w": np.array([first, 2], F32), "after": normal(40)}

    encoder = gw.Encoder(codec, seed=0, nonfinite=nonfinite)
    encoder.encode(step(1))
    residuals = encoder.residuals
    if nonfinite == "raise":
        with pytest.raises(gw.NonFiniteError, match="'w'"):
            encoder.encode(step(np.inf))
    else:
        assert gw.decode(encoder.encode(step(np.inf)))["w"][0] == np.inf
    assert_same(encoder.residuals, residuals)
    assert all(np.isfinite(x).all() for x in gw.decode(encoder.encode(step(1))).values())
    assert all(np.isfinite(x).all() for x in encoder.residuals.values())


@each("codec", LOSSY)
def test_a_name_that_comes_back_with_another_shape_changes_no_residual(codec):
    encoder = gw.Encoder(codec, seed=0)
    for _ in range(2):
        encoder.encode({"a": normal(40), "w": normal((4, 4))})
    state = encoder.state_dict()
    for shape in ((1, 4), (16,)):
        with pytest.raises(gw.InputError, match=r"\(4, 4\).*'w'"):
            encoder.encode({"a": normal(40), "w": normal(shape)})
    assert encoder.state_dict() == state


@each("codec", METHODS)
def test_a_restored_encoder_gives_the_same_third_step(codec, torch):
    steps = [
        {"w": normal((24, 20), seed=n), "h": normal(30, BF16, n), "d": normal(9, F64, n)}
        for n in range(3)
    ]
    straight, file = gw.Encoder(codec, decay=0.9), io.BytesIO()
    for tensors in steps[:2]:
        straight.encode(tensors)
    torch.save(straight.state_dict(), file)
    restored = gw.Encoder(codec, decay=0.9)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert restored.encode(steps[2]) == straight.encode(steps[2])
    assert restored.state_dict() == straight.state_dict()


def test_randk_draws_afresh_for_each_tensor_and_step(torch):
    def draws(seed):
        encoder = gw.Encoder("randk(k=10)", seed=seed)
        steps = [encoder.encode({"a": np.ones(1000), "b": np.ones(1000)}) for _ in range(2)]
        return [tuple(x.indices) for data in steps for x in gw.decode(data, dense=False).values()]

    def generators():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = generators()
    assert len(set(draws(7))) == 4
    assert draws(7) == draws(7)
    assert len({*draws(7), *draws(8), *draws(None), *draws(None)}) == 16
    assert generators() == before


@each("codec", METHODS)
def test_the_mean_of_large_float16_values_does_not_overflow(codec):
    x = np.array([60000], F16)
    data = gw.encode(x, codec, seed=0)
    total = gw.Accumulator(x)
    total.add(data)
    total.add(data)
    assert_same(total.mean(), gw.decode(data))
    assert total.sum()[0] == 2 * float(gw.decode(data)[0])


@each("codec", [codec for codec in METHODS if not codec.startswith(("randk", "bernoulli"))])
def test_an_index_beyond_32_bits_survives_with_nothing_dense(codec):
    x = gw.Sparse(np.array([2**32]), np.array([2.0], F32), (2**32 + 1,))
    with traced_memory() as memory:
        messages = gw.encode(x, codec), gw.Encoder(codec).encode(x)
        found = [gw.decode(data, dense=False) for data in messages]
    for back in found:
        assert (back.indices.tolist(), back.shape) == ([2**32], x.shape)
        assert back.values[0] == pytest.approx(2, rel=0.3)
    assert memory.peak < 1 << 22


@each("codec", ["randk(ratio=1)", "bernoulli(p=1)", "raw + index(int32)", "raw + index(bitmap)"])
def test_far_indices_under_random_selectors_and_narrow_encodings(codec):
    x = gw.Sparse(np.array([3, 2**31, 2**32]), np.array([1, 2, 3], F32), (2**32 + 1,))
    with traced_memory() as memory:
        back = gw.decode(gw.encode(x, codec), dense=False)
    assert_same([back.indices, back.values], [x.indices, x.values])
    assert memory.peak < 1 << 25


@each("codec", METHODS)
def test_bad_sparse_indices_are_never_dropped_silently(codec):
    for indices in ([-1, 2], [0, 5], [2, 2], [0, 1, 2], [0.0, 1.0], [[0, 1]]):
        with pytest.raises(gw.InputError, match="'s'"):
            gw.encode({"s": gw.Sparse(np.array(indices), np.ones(2, F32), (5,))}, codec)


@each("codec", METHODS)
def test_a_message_that_is_not_what_was_expected_is_never_broadcast(codec):
    like = {"w": np.zeros((4, 4), F32)}
    for sent in ({"w": normal((1, 4))}, {"w": normal((4, 4)), "x": normal(1)}, {}):
        data = gw.encode(sent, codec)
        for receive in (
            lambda data: gw.decode(data, like=like),
            lambda data: gw.decode(data, out=like),
            gw.Accumulator(like).add,
        ):
            with pytest.raises(gw.MismatchError):
                receive(data)
        assert not like["w"].any()


def test_a_mismatch_is_found_before_anything_is_allocated():
    data = gw.encode({"w": gw.Sparse([0], np.ones(1, F32), (1 << 28,))})
    with traced_memory() as memory, pytest.raises(gw.MismatchError):
        gw.decode(data, like={"w": np.zeros((4, 4), F32)})
    assert memory.peak < 1 << 20


@each("codec", [c for c in QUANTIZERS + TRANSFORMED if not c.startswith("cast")])
def test_norms_neither_overflow_nor_underflow(codec):
    for dtype, value in (F16, 5000), (F32, 1e30), (F32, 1e-30), (F64, 1e300), (F64, 1e-300):
        back = through(np.full(2, value, dtype), codec).astype(F64)
        assert value / 4 <= np.abs(back).max() <= 4 * value


@each("codec", LOSSY)
def test_the_ends_of_each_dtype_come_back_finite(codec):
    for dtype in FLOATS:
        limits = ml_dtypes.finfo(dtype)
        top, least = float(limits.max), float(limits.smallest_subnormal)
        rows = [top, -top], [top, top], [top, least], [least, -least], [-top, -top / 2], [0, least]
        tensors = [np.tile(np.array(row).astype(dtype), (8, 5)) for row in rows]
        tensors.append((np.random.default_rng(0).uniform(-1, 1, (30, 30)) * top).astype(dtype))
        encoder = gw.Encoder(codec, seed=0)
        messages = [gw.encode(tensors, codec, seed=0), *(encoder.encode(tensors) for _ in range(3))]
        for back in [*map(gw.decode, messages), encoder.residuals.values()]:
            assert all(np.isfinite(x.astype(F64)).all() for x in back)

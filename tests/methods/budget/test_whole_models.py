"""What whole models hold beside large matrices: embeddings, scalars, biases and experts."""

import numpy as np
import pytest
from kinds import KINDS, generated
from samples import BF16, F32, F64, each, gradient, normal, relative_error, through

import gradwire as gw

DDP = "budget(bits=0.5, equalize=true)"


def embedding(rows=8000, live=70, columns=256):
    x = np.zeros((rows, columns), F32)
    places = np.sort(np.random.default_rng(0).choice(rows, live, replace=False))
    x[places] = gradient(live, columns)
    return x, places


def test_a_mostly_zero_embedding_gets_the_error_of_the_rest():
    tensors = {"words": embedding()[0], "head": normal((64, 8)) @ normal((8, 256), seed=1)}
    tensors["layer"] = gradient(256, 256)
    back = through(tensors, "budget(bits=0.1, equalize=true)")
    errors = [relative_error(back[name], x) for name, x in tensors.items()]
    assert errors[0] < 0.1 and errors[0] < 1.25 * errors[2]


@each("size", [4000, 20_000])
def test_an_embedding_costs_little_more_than_its_live_rows(size):
    x, places = embedding()
    # Its rows' positions take 72 bytes, in each of two layers.
    alone = relative_error(through(x[places], f"budget(bytes={size - 300})"), x[places])
    back = through(x, f"budget(bytes={size})")
    assert relative_error(back, x) < 1.1 * alone
    assert not np.delete(back, places, 0).any()


@each("index", ["auto", "int32", "bitmap"])
def test_a_left_factor_too_long_for_one_segment(index):
    x = np.zeros((300_000, 64), F32)
    x[::500] = normal((600, 20)) @ normal((20, 64), seed=1)
    data = gw.encode(x, f"budget(bytes=22000) + index({index})")
    assert gw.inspect(data).tensors[0].layers[0].segments > 1
    # A bitmap cannot span so many rows, so under it the dead ones are not left out.
    assert relative_error(gw.decode(data), x) < (0.02 if index == "bitmap" else 1e-3)


def test_a_scalar_and_a_vector_near_one_are_sent_at_every_step():
    encoder = gw.Encoder(DDP)
    for step in range(6):
        tensors = {"w": normal((256, 256), seed=step), "t": np.ones((), F32)}
        tensors["gain"] = 1 + 0.3 * normal(1024, seed=step)
        back = gw.decode(encoder.encode(tensors))
        assert back["t"] == 1 and abs(back["gain"].mean() - 1) < 0.05


def test_a_model_with_a_learned_temperature_trains_as_dense_does():
    rng = np.random.default_rng(0)
    teacher = rng.standard_normal((64, 32))

    def loss_after_training(codec):
        data, encoder = np.random.default_rng(1), gw.Encoder(codec)
        state = {"w": np.random.default_rng(2).standard_normal((64, 32)), "t": np.zeros(())}
        moments, losses = {name: [0.0, 0.0] for name in state}, []
        for step in range(1, 301):
            x = data.standard_normal((256, 64)) / 8
            norms = np.linalg.norm(state["w"], axis=0)
            unit, labels = state["w"] / norms, np.eye(32)[(x @ teacher).argmax(1)]
            # Cosine logits are small, so only the temperature can make the model sure.
            logits = np.exp(state["t"]) * (x @ unit)
            chances = np.exp(logits - logits.max(1, keepdims=True))
            chances /= chances.sum(1, keepdims=True)
            losses.append(-np.log((chances * labels).sum(1)).mean())
            slope = (chances - labels) / len(x)
            along = np.exp(state["t"]) * x.T @ slope
            gradients = {
                "w": (along - unit * (unit * along).sum(0)) / norms,
                "t": (slope * logits).sum(),
            }
            sent = gw.decode(encoder.encode({k: np.asarray(g, F32) for k, g in gradients.items()}))
            for name, (mean, square) in moments.items():
                moments[name] = mean, square = (
                    0.9 * mean + 0.1 * sent[name],
                    0.99 * square + 0.01 * sent[name] ** 2,
                )
                scale = np.sqrt(square / (1 - 0.99**step)) + 1e-12
                state[name] = state[name] - 0.03 * mean / (1 - 0.9**step) / scale
        return np.mean(losses[-30:])

    dense = loss_after_training("lossless")
    assert dense < 0.5
    assert loss_after_training("budget(bits=1, equalize=true)") < 1.1 * dense


def test_scattered_entries_in_a_dense_array_beat_top_k():
    x = normal((1024, 1024)) * (np.random.default_rng(1).random((1024, 1024)) < 0.01)
    data = gw.encode(x, "topk(ratio=0.011) + affine(bits=8)")
    rival = relative_error(gw.decode(data), x)
    assert relative_error(through(x, f"budget(bytes={len(data)})"), x) < rival


@each("bits", [0.13, 0.35, 0.5, 1])
def test_values_near_one_keep_their_mean_at_any_rate(bits):
    x = 1 + 0.05 * normal(4096)
    assert relative_error(through(x, f"budget(bits={bits})"), x) <= 1.01 * x.var() / (x**2).mean()


def test_the_gradient_of_a_small_batch_has_no_cliff():
    """A ReLU layer's, where half of each factor is zeros."""
    x = (normal((512, 8)) * (normal((512, 8), seed=1) > 0)) @ normal((8, 512), seed=2)
    errors = [
        relative_error(through(x, f"budget(bits={b})"), x) for b in np.arange(0.05, 0.1, 0.002)
    ]
    assert max(np.divide(errors[1:], errors[:-1])) < 1.1 and errors[-1] < 0.1


@each("dtype", [F32, F64])
def test_stacked_experts_of_low_rank(dtype):
    x = (normal((8, 1024, 6)) @ normal((8, 6, 256), seed=1)).astype(dtype)
    assert relative_error(through(x, "budget(bits=0.5)"), x) < 1e-6


@each("shape", [(5, 100, 120), (2, 3, 64, 40)])
@each("dtype", [F32, BF16])
def test_lowrank_takes_each_matrix_of_a_stack(shape, dtype):
    x = np.stack([gradient(*shape[-2:], seed=n) for n in range(np.prod(shape[:-2]))]).astype(dtype)
    x[1] = 0
    squares = np.linalg.svd(x.astype(F64), compute_uv=False) ** 2
    error = relative_error(through(x.reshape(shape), "lowrank(rank=3)").reshape(x.shape), x)
    assert error == pytest.approx(squares[:, 3:].sum() / squares.sum(), rel=0.03)


def test_lowrank_takes_a_stack_whose_rows_would_be_too_long():
    x = np.zeros((5, 1000, 1024), F32)
    x[2] = normal((1000, 2)) @ normal((2, 1024), seed=1)
    assert relative_error(through(x, "lowrank(rank=8)"), x) < 1e-6


def test_heads_that_share_their_directions_stay_one_matrix():
    x = (normal((64, 2)) @ normal((2, 1024), seed=1)).reshape(64, 32, 32)
    assert relative_error(through(x, "budget(bits=0.5)"), x) < 1e-4


@each("dtype", [F32, F64])
@each("option", ["", ", equalize=true"])
def test_tensors_of_extremely_different_scales(dtype, option):
    reach = 35 if dtype == F32 else 300
    scales = 10.0 ** np.linspace(-reach, reach, 5)
    tensors = [(gradient(40, 50, F64, n) * scale).astype(dtype) for n, scale in enumerate(scales)]
    for bits in 0.3, 1, 4, 14:
        errors = list(
            map(relative_error, through(tensors, f"budget(bits={bits}{option})"), tensors)
        )
        assert errors[-1] < 0.9 and (max(errors) < 0.9 if option else max(errors) <= 1)


@each("dtype", [F32, BF16, F64])
@each("option", ["bits=0.4", "bits=3, equalize=true", "bits=14", "error=0.02"])
@each("feedback", [True, False])
def test_the_residual_is_what_the_receiver_lacks_in_every_way_of_coding(dtype, option, feedback):
    encoder = gw.Encoder(f"budget({option})", error_feedback=feedback)
    for step in range(3):
        tensors = {
            f"{kind} {name}": x for kind in KINDS for name, x in generated(kind, 1, dtype).items()
        }
        tensors["large"] = gradient(300, 500, dtype, step)
        tensors["faint"] = (normal(200, F64, step) * 1e-20).astype(dtype)
        kept, before = {name: x.copy() for name, x in tensors.items()}, encoder.residuals
        back, squares = gw.decode(encoder.encode(tensors)), 0.0
        for name, x in tensors.items():
            assert x.tobytes() == kept[name].tobytes()
            wanted = x.astype(F64) + before.get(name, 0)
            left = wanted - back[name].astype(F64)
            squares += np.sum(left**2)
            if feedback:
                assert (
                    np.abs(encoder.residuals[name] - left).max() <= 1e-6 * np.abs(wanted).max()
                ), name
        assert encoder.stats.last.squared_error == pytest.approx(squares, rel=1e-3)


@each("scale", [1, 1e-30, 1e30])
@each("threads", [1, 2])
def test_an_encoder_sends_a_large_matrix_plus_its_residual(scale, threads):
    tensors = {"words": embedding(1000)[0] * F32.type(scale), "layer": gradient(400, 400)}
    tensors["layer"] *= F32.type(scale)
    encoder = gw.Encoder("budget(bits=0.5)", threads=threads)
    assert encoder.encode(tensors) == gw.encode(tensors, "budget(bits=0.5)")
    sums = {name: x + encoder.residuals[name] for name, x in tensors.items()}
    sent = gw.decode(encoder.encode(tensors))
    for name, x in sums.items():
        assert relative_error(sent[name] + encoder.residuals[name], x) < 1e-12
    last = encoder.stats.last
    for found, arrays in (last.squared_input, sums), (last.squared_error, encoder.residuals):
        wanted = sum(np.square(x, dtype=F64).sum() for x in arrays.values())
        assert found == pytest.approx(wanted, rel=1e-5, abs=0)


@each("bad", [np.nan, np.inf])
def test_an_encoder_refuses_a_large_matrix_that_is_not_finite(bad):
    x, encoder, twin = gradient(400, 400), *(gw.Encoder("budget(bits=0.5)") for _ in range(2))
    for _ in range(2):
        encoder.encode(x), twin.encode(x)
    spoiled = x.copy()
    spoiled[399, 7] = bad
    with pytest.raises(gw.NonFiniteError):
        encoder.encode(spoiled)
    assert encoder.encode(x) == twin.encode(x)

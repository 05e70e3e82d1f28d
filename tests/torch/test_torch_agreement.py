"""Ranks that disagree: what matters raises on every rank, and the rest is accepted."""

import copy
from unittest import mock

import pytest
import torch
from gloo_ranks import assert_replicas_identical, bits, from_all, on_ranks, summed
from test_torch_all_reduce import TOPK, both_strategies, copied, gradients
from test_torch_ddp import backward, mlp, wrap
from test_torch_diloco import make, network, train
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import all_reduce
from gradwire.torch.link import Link


@both_strategies
@on_ranks(2, 3)
def test_all_reduce_refuses_ranks_that_differ(rank, size, strategy):
    def refused(match, theirs, encoder=None, **options):
        ours = {"w": torch.randn(300, 600), "b": torch.randn(3)}
        tensors, encoder = theirs if rank == 1 else ours, encoder or gw.Encoder(TOPK)
        before = bits(tensors.values()), encoder.state_dict()
        options = {"strategy": strategy} | (options if rank == 1 else {})
        with pytest.raises(gw.MismatchError, match=match) as raised:
            all_reduce(tensors, encoder, **options)
        assert len(set(from_all(str(raised.value)))) == 1
        assert (bits(tensors.values()), encoder.state_dict()) == before

    w, b = torch.randn(300, 600), torch.randn(3)
    refused(r"rank 0 has float32 \(300, 600\), and rank 1 .*\(600, 300\).*'w'", {"w": w.T, "b": b})
    refused("float64.*'b'", {"w": w, "b": b.double()})
    refused("no such tensor.*'b'", {"w": w})
    refused("no such tensor", {"w": w, "c": b})
    refused("no such tensor", {})
    refused("a mean.*a sum", {"w": w, "b": b}, average=False)
    other = "gather" if strategy == "sharded" else "sharded"
    refused("strategies", {"w": w, "b": b}, strategy=other)
    ahead = gw.Encoder(TOPK)
    for _ in range(rank == 1):
        ahead.encode({"b": b})
    refused("steps differ: rank 0 has 0, and rank 1 has 1", {"w": w, "b": b}, ahead)
    # An overflow on one rank must not pass for the cause.
    refused("no such tensor", {"w": w * torch.inf})


@both_strategies
@on_ranks(3)
def test_all_reduce_accepts_another_order_codec_and_layout(rank, size, strategy):
    codec = [TOPK, "sign", "budget(bits=2)"][rank]
    encoder = gw.Encoder(lambda step: codec if step < 2 else "lossless", seed=rank)
    owed = {}
    for _ in range(3):
        tensors = gradients() | {"w#1": torch.randn(4), "rows": torch.randn(6, 5)}
        owed = {name: owed.get(name, 0) + summed(one) / size for name, one in tensors.items()}
        if rank == 1:
            tensors = dict(reversed(tensors.items())) | {"rows": tensors["rows"].to_sparse()}
            tensors["w"] = tensors["w"].T.contiguous().T
        all_reduce(tensors, encoder, strategy=strategy)
        assert_replicas_identical(tensors[name] for name in owed)
        owed = {name: left - tensors[name].to_dense() for name, left in owed.items()}
    assert max(left.abs().max() for left in owed.values()) < 1e-5


@pytest.mark.parametrize("strategies", ["gggg", "ssss", "sgsg"])
@on_ranks(3)
def test_feedback_loses_nothing_when_the_set_of_tensors_changes(rank, size, strategies):
    encoder, owed = gw.Encoder(lambda step: TOPK if step < 3 else "lossless"), {}
    for absent, letter in zip(["", "w", "conv", ""], strategies, strict=True):
        tensors = gradients() | {"v": torch.randn(150, 150), "s": torch.randn(9, 3).to_sparse(1)}
        tensors.pop(absent, None)
        owed |= {name: owed.get(name, 0) + summed(one) / size for name, one in tensors.items()}
        all_reduce(tensors, encoder, strategy={"g": "gather", "s": "sharded"}[letter])
        owed |= {name: owed[name] - one.to_dense() for name, one in tensors.items()}
    assert max(left.abs().max() for left in owed.values()) < 1e-5


@both_strategies
@on_ranks(2)
def test_a_tensor_that_changes_shape_is_refused_by_both_strategies(rank, size, strategy):
    encoder = gw.Encoder(TOPK)
    all_reduce({"w": torch.randn(400, 200)}, encoder, strategy=strategy)
    with pytest.raises(gw.InputError, match=r"reset.*'w'"):
        all_reduce({"w": torch.randn(200, 400)}, encoder, strategy=strategy)
    encoder.reset()
    all_reduce({"w": torch.randn(200, 400)}, encoder, strategy=strategy)


@both_strategies
@pytest.mark.parametrize("restored", [(2, 4), (0, 2), (3, 0)], ids=str)
@on_ranks(2)
def test_diloco_ranks_resumed_from_different_steps_raise(rank, size, strategy, restored):
    first, saved = make(strategy=strategy), {}
    for step, x in enumerate(torch.randn(4, 8, 160), 1):
        train(first, [x])
        saved[step] = copy.deepcopy(first.model.state_dict()), first.state_dict()
    diloco = make(strategy=strategy)
    if restored[rank]:
        diloco.model.load_state_dict(saved[restored[rank]][0])
        diloco.load_state_dict(saved[restored[rank]][1])
    before = diloco.state_dict()
    with pytest.raises(gw.MismatchError, match="steps differ"):
        train(diloco, torch.randn(2, 8, 160))
    assert bits(diloco.state_dict()["anchors"].values()) == bits(before["anchors"].values())


@pytest.mark.parametrize(
    ("part", "match"),
    [
        ("anchors", r"shared weights.*'2\.weight'"),
        ("buffers", r"shared weights.*'mask'"),
        ("momentum", "outer optimizers' states"),
        ("lr", "outer optimizers differ.*0.7.*0.5"),
    ],
)
@on_ranks(2)
def test_diloco_ranks_whose_shared_state_differs_raise(rank, size, part, match):
    diloco = make()
    train(diloco, torch.randn(2, 8, 160))
    state = diloco.state_dict()
    if rank and part == "lr":
        state["outer_optimizer"]["param_groups"][0]["lr"] = 0.5
    elif rank:
        momentum = state["outer_optimizer"]["state"][0]["momentum_buffer"]
        tensor = {"anchors": state["anchors"]["4"], "buffers": state["buffers"]["mask"]}
        tensor.get(part, momentum).view(-1).view(torch.int32)[0] ^= 1
    diloco.load_state_dict(state)
    with pytest.raises(gw.MismatchError, match=match):
        train(diloco, torch.randn(2, 8, 160))


@on_ranks(2)
def test_diloco_ranks_that_froze_different_parameters_raise(rank, size):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[rank].requires_grad_(False)
    with pytest.raises(gw.MismatchError, match="models differ"):
        make("lossless", model)


@on_ranks(2)
def test_diloco_refuses_a_parameter_that_was_unfrozen(rank, size):
    diloco = make()
    diloco.model[2].bias.requires_grad_(True)
    with pytest.raises(gw.InputError, match=r"unfrozen.*'2\.bias'"):
        train(diloco, torch.randn(2, 8, 160))


@on_ranks(2)
def test_diloco_accepts_other_codecs_inner_optimizers_and_compilation(rank, size):
    model = torch.compile(network(), backend="eager") if rank else network()
    diloco = make([TOPK, "budget(bits=1)"][rank], model, decay=1 - rank / 10, seed=rank)
    diloco.inner_optimizer.param_groups[0]["lr"] *= 1 + rank
    train(diloco, torch.randn(4, 8, 160))
    assert_replicas_identical(model.state_dict().values())


@on_ranks(2)
def test_ddp_ranks_that_are_set_up_differently_raise(rank, size):
    for match, options in {
        "warm-up steps": {"warmup_steps": rank},
        "strategies": {"strategy": ["gather", "sharded"][rank]},
        "buckets": {"ddp": {"bucket_cap_mb": [0.15, 25][rank]}},
        "unused parameters": {"ddp": {"find_unused_parameters": bool(rank)}},
    }.items():
        with pytest.raises(gw.MismatchError, match=match):
            wrap(mlp(), **options)
    layers = [("a", nn.Linear(3, 3)), ("b", nn.Linear(3, 3))]
    with pytest.raises(gw.MismatchError, match=r"models differ.*number 0.*number 2"):
        wrap(nn.ModuleDict(layers[::-1] if rank else layers))


@pytest.mark.parametrize("warmup_steps", [0, 1, 5])
@on_ranks(2)
def test_ddp_ranks_resumed_from_different_steps_raise(rank, size, warmup_steps):
    model, state = wrap(mlp(), warmup_steps=warmup_steps)
    for x in torch.randn(2, 4, 160):
        backward(model, x)
    resumed, restored = wrap(mlp(), warmup_steps=warmup_steps)
    if rank:
        restored.load_state_dict(state.state_dict())
    with pytest.raises(gw.MismatchError, match="steps differ: rank 0 has 0, and rank 1 has 2"):
        backward(resumed, x)


@both_strategies
@on_ranks(2)
def test_the_check_adds_no_round_trip(rank, size, strategy):
    """Two for each message, headers and bytes, and one that ends the step."""
    model, _ = wrap(mlp(), strategy=strategy, ddp={"bucket_cap_mb": 25})
    diloco, encoder = make(model=nn.Linear(160, 160), strategy=strategy), gw.Encoder(TOPK)
    real = Link._all_to_all
    for step in (
        lambda: backward(model, torch.randn(4, 160)),
        lambda: train(diloco, torch.randn(2, 8, 160)),
        lambda: all_reduce(gradients(), encoder, strategy=strategy),
    ):
        with mock.patch.object(Link, "_all_to_all", autospec=True, side_effect=real) as spy:
            step()
        assert spy.call_count == (3 if strategy == "gather" else 5)


@both_strategies
@on_ranks(2)
def test_two_globs_with_equal_budgets_have_one_each(rank, size, strategy):
    rules = {"a*": "budget(bytes=2000)", "b*": "budget(bytes=2000)"}
    tensors = {"a": torch.randn(60, 60), "b": torch.randn(60, 60)}
    expected, encoder = len(gw.encode(tensors, rules)), gw.Encoder(rules)
    all_reduce(copied(tensors), encoder, strategy=strategy)
    assert_close(encoder.stats.last.bytes_out, expected, rtol=0.05, atol=0)

    module = nn.Sequential()
    module.a, module.b = nn.Linear(60, 60), nn.Linear(60, 60)
    diloco = make(rules, copy.deepcopy(module), strategy=strategy)
    model, state = wrap(module, rules, strategy=strategy)
    backward(model, torch.randn(200, 60))
    train(diloco, torch.randn(2, 200, 60))
    assert 3600 < state.stats.last.bytes_out <= 4000
    assert 3600 < diloco.stats.last.bytes_out <= 4000

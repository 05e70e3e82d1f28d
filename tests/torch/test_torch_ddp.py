import copy
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import DEVICE, assert_replicas_identical, bits, on_ranks, summed, through_a_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import compress_ddp

both_strategies = pytest.mark.parametrize("strategy", ["gather", "sharded"])
TOPK = "topk(ratio=0.1) + affine(bits=4)"


def mlp():
    return nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(160, 160), nn.Tanh())))


def wrap(module, codec=TOPK, ddp=None, **options):
    """The default bucket size gives `mlp` two parcels, each of two or three shards."""
    model = DistributedDataParallel(module, **{"bucket_cap_mb": 0.15} | (ddp or {}))
    return model, compress_ddp(model, codec, **options)


def backward(model, *inputs):
    model.zero_grad()
    model(*inputs).float().square().mean().backward()
    return grads(model)


def grads(model):
    named = getattr(model, "module", model).named_parameters()
    return {name: p.grad for name, p in named if p.grad is not None}


def assert_conserved(model, state, batches):
    """What the optimizer was given and what the ranks still hold add up to the true gradients."""
    plain, size, owed = copy.deepcopy(model.module), dist.get_world_size(), {}
    for inputs in batches:
        true, given = backward(plain, *inputs), backward(model, *inputs)
        assert_replicas_identical(given.values())
        for name, parameter in plain.named_parameters():
            zeros = torch.zeros_like(parameter)
            lost = summed(true.get(name, zeros)) / size - given.get(name, zeros).to_dense()
            owed[name] = owed.get(name, 0) + lost
    residuals = state.residuals
    assert any(residual.any() for residual in residuals.values())
    for name, lost in owed.items():
        held = summed(residuals.get(name, torch.zeros_like(lost))).to(lost.device) / size
        assert_close(held, lost, atol=1e-6, rtol=1e-4)


@both_strategies
@on_ranks(2, 3)
def test_lossless_matches_plain_ddp(rank, size, strategy):
    model, _ = wrap(mlp(), "lossless", strategy=strategy)
    plain = DistributedDataParallel(copy.deepcopy(model.module))
    for x in torch.randn(2, 4, 160):
        assert_close(backward(model, x), backward(plain, x))


@both_strategies
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codec": "budget(bits=0.5)"},
        {"on_device": True},
        {"ddp": {"gradient_as_bucket_view": True}},
        {"ddp": {"static_graph": True}},
    ],
    ids=str,
)
@on_ranks(3)
def test_residuals_follow_parameters_when_buckets_are_rebuilt(rank, size, strategy, options):
    assert_conserved(*wrap(mlp(), strategy=strategy, **options), torch.randn(3, 1, 4, 160))


@on_ranks(2)
def test_channels_last_residuals_are_in_logical_order(rank, size):
    module = nn.Conv2d(5, 6, 3).to(memory_format=torch.channels_last)
    assert_conserved(*wrap(module), torch.randn(3, 1, 2, 5, 6, 6))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(160, 160) for _ in range(3))
        self.branches[2].bias.requires_grad_(False)

    def forward(self, x, branch):
        return self.branches[branch](x)


@both_strategies
@on_ranks(3)
def test_an_unused_parameter_keeps_its_residual(rank, size, strategy):
    model, state = wrap(Branches(), ddp={"find_unused_parameters": True}, strategy=strategy)
    assert_conserved(model, state, [(torch.randn(4, 160), b) for b in (0, rank, 1, 1, rank % 2)])


@both_strategies
@pytest.mark.parametrize("codec", [TOPK, {"0.*": "budget(bits=1)", "*": "lossless"}], ids=str)
@on_ranks(3)
def test_sparse_embeddings(rank, size, strategy, codec):
    module = nn.Sequential(nn.Embedding(100, 16, sparse=True), nn.Linear(16, 4))
    model, state = wrap(module, codec, strategy=strategy)
    assert_conserved(model, state, torch.randint(100, (3, 1, 12)))
    assert module[0].weight.grad.is_sparse
    torch.optim.SparseAdam(module[0].parameters()).step()
    assert_replicas_identical(module.parameters())


@both_strategies
@on_ranks(3)
def test_bfloat16_trains(rank, size, strategy):
    model, state = wrap(nn.Linear(256, 256).bfloat16(), "budget(bits=1)", strategy=strategy)
    optimizer, x = torch.optim.SGD(model.parameters(), 10), torch.randn(8, 256).bfloat16()
    first = model(x).square().mean()
    for _ in range(6):
        backward(model, x)
        optimizer.step()
    assert model(x).square().mean() < first / 4
    assert state.residuals["weight"].dtype == torch.float32
    assert_replicas_identical(model.parameters())


@on_ranks(2)
def test_a_rule_sees_the_parameter_not_its_name_on_the_wire(rank, size):
    seen = set()

    def rule(name, shape, dtype):
        seen.add((name, shape, dtype.name))
        return TOPK

    model, _ = wrap(nn.Linear(2, 3, bias=False).bfloat16(), rule)
    backward(model, torch.ones(2).bfloat16())
    assert seen == {("weight", (3, 2), "bfloat16")}


@on_ranks(2)
def test_no_sync_sends_the_accumulated_gradient_once(rank, size):
    model, state = wrap(mlp(), "lossless")
    plain, (x, y) = DistributedDataParallel(copy.deepcopy(model.module)), torch.randn(2, 4, 160)
    for one in (model, plain):
        with one.no_sync():
            one(x).mean().backward()
        one(y).mean().backward()
    assert_close(grads(model), grads(plain))
    assert state.steps == 1


@on_ranks(2)
def test_warm_up_is_dense(rank, size):
    model, state = wrap(mlp(), warmup_steps=2)
    plain = DistributedDataParallel(copy.deepcopy(model.module))
    for x in torch.randn(2, 4, 160):
        assert_close(backward(model, x), backward(plain, x))
    dense = state.bytes_sent / 2
    assert (dense, state.residuals) == (4 * 5 * 161 * 160, {})
    backward(model, x)
    assert state.bytes_sent - 2 * dense < dense / 10


@both_strategies
@on_ranks(3)
def test_one_slow_rank_and_other_collectives_during_backward(rank, size, strategy):
    model, state = wrap(mlp(), ddp={"bucket_cap_mb": 0.01}, strategy=strategy)

    def interfere(parameter):
        time.sleep(0.01 * (rank == 1))
        dist.all_reduce(torch.ones(3))

    for layer in model.module[::2]:
        layer.weight.register_post_accumulate_grad_hook(interfere)
    assert_conserved(model, state, torch.randn(3, 1, 4, 160))


@on_ranks(2)
def test_encoding_overlaps_the_backward_pass(rank, size):
    encoding = threading.Event()
    model, _ = wrap(mlp(), lambda step: encoding.set() or TOPK)
    for x in torch.randn(2, 4, 160):
        backward(model, x)
    encoding.clear()
    overlapped = []
    model.module[0].weight.register_hook(lambda _: overlapped.append(encoding.wait(20)))
    backward(model, x)
    assert overlapped == [True]


@both_strategies
@pytest.mark.parametrize("codec", [TOPK, {"0.*": "lossless", "*": TOPK}], ids=str)
@on_ranks(3)
def test_loss_scaling_skips_together_and_keeps_residuals_unscaled(rank, size, strategy, codec):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, growth_interval=2)
    model, state = wrap(mlp(), codec, scaler=scaler, strategy=strategy)
    unscaled, reference = wrap(copy.deepcopy(model.module), codec, strategy=strategy)
    optimizers = [torch.optim.SGD(one.parameters(), 1) for one in (model, unscaled)]
    for step, x in enumerate(torch.randn(5, 4, 160)):
        # Only the last parcel of one rank overflows, after the first has been exchanged.
        gain = torch.inf if (step, rank) == (2, 1) else 1
        hook = model.module[0].bias.register_hook(lambda grad, gain=gain: grad * gain)
        model.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizers[0])
        scaler.update()
        hook.remove()
        if step != 2:
            backward(unscaled, x)
            optimizers[1].step()
        assert bits(model.parameters()) == bits(unscaled.parameters())
        assert_close(state.residuals, reference.residuals, atol=0, rtol=0)
    assert (state.skipped, scaler.get_scale()) == (1, 2048)


@on_ranks(2)
def test_a_sparse_gradient_that_is_not_finite_reaches_every_rank(rank, size):
    model, state = wrap(nn.Embedding(10, 4, sparse=True))
    (model(torch.tensor([rank])).sum() * (torch.inf if rank else 1)).backward()
    assert model.module.weight.grad.to_dense().isnan().any()
    assert state.residuals == {}


@both_strategies
@pytest.mark.parametrize("codec", ["budget(bits=0.5)", "randk(ratio=0.1)"])
@on_ranks(3)
def test_a_checkpoint_resumes_exactly(rank, size, strategy, codec):
    batches = torch.randn(5, 4, 160)

    def train(model, batches):
        for x in batches:
            backward(model, x)
            torch.optim.SGD(model.parameters(), 1).step()

    model, state = wrap(mlp(), codec, strategy=strategy, warmup_steps=1)
    train(model, batches[:3])
    saved = through_a_file({"model": model.state_dict(), "hook": state.state_dict()})
    train(model, batches[3:])
    resumed, restored = wrap(mlp(), codec, strategy=strategy, warmup_steps=1, seed=5)
    resumed.load_state_dict(saved["model"])
    restored.load_state_dict(saved["hook"])
    train(resumed, batches[3:])
    assert bits(resumed.parameters()) == bits(model.parameters())
    assert restored.state_dict() == state.state_dict()


@on_ranks(2)
def test_a_state_from_elsewhere_is_refused(rank, size):
    model, state = wrap(mlp())
    backward(model, torch.randn(4, 160))
    saved = state.state_dict()
    other = wrap(nn.Linear(2, 2))[1].state_dict()
    for bad in (None, other, saved | {"rank": 1 - rank}, saved | {"encoder": {}, "steps": 9}):
        with pytest.raises(gw.InputError):
            state.load_state_dict(bad)
        assert state.state_dict() == saved


@both_strategies
@on_ranks(3)
def test_if_one_rank_cannot_decode_all_raise(rank, size, strategy):
    model, state = wrap(mlp(), strategy=strategy)
    for x in torch.randn(2, 4, 160):
        backward(model, x)
    before, add = state.state_dict()["encoder"], gw.Accumulator.add

    def damaged(total, data, weight):
        add(total, data[:-1] if rank == 1 else data, weight)

    with (
        mock.patch.object(gw.Accumulator, "add", damaged),
        pytest.raises(gw.TruncatedError, match="rank 1"),
    ):
        backward(model, x)
    assert state.state_dict()["encoder"] == before


@on_ranks(2)
def test_uneven_inputs_under_join(rank, size):
    model, _ = wrap(mlp())
    with model.join():
        for x in torch.randn(3 + rank, 4, 160):
            backward(model, x)
            torch.optim.SGD(model.parameters(), 1).step()
    assert_replicas_identical(model.parameters())


@on_ranks(2)
def test_bad_arguments(rank, size):
    model = DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(gw.InputError, match="DistributedDataParallel"):
        compress_ddp(model.module)
    for bad in (
        {"warmup_steps": -1},
        {"scaler": 2.0},
        {"strategy": "ring"},
        {"decay": 2},
        {"seed": None},
        {"group": model.process_group},
    ):
        with pytest.raises(gw.InputError, match=next(iter(bad))):
            compress_ddp(model, TOPK, **bad)
    with pytest.raises(gw.CodecError, match="'bias'"):
        compress_ddp(model, {"weight": TOPK})
    compress_ddp(model, TOPK, group=dist.new_group())
    backward(model, torch.ones(2))

import copy

import pytest
import torch
from gloo_ranks import (
    DEVICE,
    assert_replicas_identical,
    bits,
    from_all,
    on_ranks,
    summed,
    through_a_file,
)
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import DiLoCo

both_strategies = pytest.mark.parametrize("strategy", ["gather", "sharded"])


def network():
    model = nn.Sequential(
        nn.Linear(160, 160), nn.BatchNorm1d(160), nn.Linear(160, 160), nn.Linear(160, 160)
    )
    model[3].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
    return model


def make(codec="budget(bits=1)", model=None, kind=DiLoCo, **options):
    model = network() if model is None else model
    return kind(model, torch.optim.AdamW(model.parameters(), 0.01), codec, sync_every=2, **options)


def gradient(model, x):
    model.zero_grad()
    model(x).float().square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def train(diloco, batches):
    return [gradient(diloco.model, x) or diloco.step() for x in batches]


@pytest.mark.parametrize("own", [False, True])
@on_ranks(2, 3)
def test_lossless_matches_the_algorithm_written_out(rank, size, own):
    def outer(parameters):
        if own:
            return torch.optim.SGD(parameters, 0.3, 0.5)
        return torch.optim.SGD(parameters, 0.8, 0.6, nesterov=True)

    options = {"outer_optimizer": outer} if own else {"outer_lr": 0.8, "outer_momentum": 0.6}
    diloco = make("lossless", nn.Linear(6, 4), weight_decay=0.1, **options)
    local, anchor = copy.deepcopy(diloco.model), copy.deepcopy(diloco.model)
    inner, optimizer = torch.optim.AdamW(local.parameters(), 0.01), outer(anchor.parameters())
    for batches in torch.randn(3, 2, 8, 6):
        assert train(diloco, batches) == [False, True]
        for x in batches:
            gradient(local, x)
            inner.step()
        for shared, moved in zip(anchor.parameters(), local.parameters(), strict=True):
            shared.grad = summed(shared - moved) / size
            shared.data *= 1 - 0.1 * (0.3 if own else 0.8)
        optimizer.step()
        local.load_state_dict(anchor.state_dict())
        assert_close(diloco.model.state_dict(), anchor.state_dict())


@both_strategies
@on_ranks(3)
def test_buffers_tied_and_frozen_weights(rank, size, strategy):
    diloco = make(strategy=strategy)
    model = diloco.model
    assert_replicas_identical(model.state_dict().values())
    constants = bits([model.mask, model[2].bias])
    train(diloco, torch.randn(1, 8, 160))
    variance = summed(model[1].running_var) / size
    diloco.sync()
    assert_replicas_identical(model.state_dict().values())
    assert_close(model[1].running_var, variance)
    assert model[1].num_batches_tracked == 1
    assert bits([model.mask, model[2].bias]) == constants
    assert model[3].weight is model[0].weight
    assert diloco.stats.total.bytes_in == 4 * (2 * 160 * 160 + 4 * 160)
    sent = diloco.bytes_sent
    diloco.sync()
    assert diloco.bytes_sent == sent


@both_strategies
@pytest.mark.parametrize("cut", [2, 3])
@on_ranks(3)
def test_a_checkpoint_resumes_exactly_with_a_scheduler(rank, size, strategy, cut):
    def start():
        diloco = make(strategy=strategy)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(diloco.inner_optimizer, 0.5)
        return diloco.model, diloco, scheduler

    def run(parts, batches):
        for x in batches:
            train(parts[1], [x])
            parts[2].step()

    batches, first = torch.randn(6, 8, 160), start()
    run(first, batches[:cut])
    saved = through_a_file([part.state_dict() for part in first])
    run(first, batches[cut:])
    second = start()
    for part, state in zip(second, saved, strict=True):
        part.load_state_dict(state)
    run(second, batches[cut:])
    assert bits(second[0].state_dict().values()) == bits(first[0].state_dict().values())
    assert second[1].inner_optimizer.param_groups[0]["lr"] == 0.01 / 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_sparseloco_learns(rank, size, dtype):
    diloco = make("sparseloco", nn.Linear(64, 64).to(dtype), DiLoCo.sparseloco)
    x = torch.randn(16, 64).to(dtype)
    first = diloco.model(x).square().mean()
    train(diloco, [x] * 40)
    assert diloco.model(x).square().mean() < 0.7 * first
    assert diloco.outer_optimizer.defaults["momentum"] == 0
    assert_replicas_identical(diloco.model.parameters())


@on_ranks(2)
def test_a_step_that_one_scaler_skips_still_counts(rank, size):
    scaler = torch.amp.GradScaler(DEVICE)
    diloco = make(scaler=scaler)
    for step, x in enumerate(torch.randn(2, 8, 160)):
        diloco.zero_grad()
        gain = torch.inf if (rank, step) == (1, 0) else 1
        scaler.scale(diloco.model(x).square().mean() * gain).backward()
        assert diloco.step() == bool(step)
        scaler.update()
    assert len(set(from_all(scaler.get_scale()))) == 2
    assert_replicas_identical(diloco.model.parameters())
    assert all(parameter.isfinite().all() for parameter in diloco.model.parameters())


@on_ranks(2)
def test_a_diverged_rank_or_a_bad_state_changes_nothing(rank, size):
    diloco = make()
    train(diloco, torch.randn(3, 8, 160))
    before = diloco.state_dict()
    diloco.model[2].weight.data[0, 0] = torch.nan if rank else 0
    with pytest.raises(gw.NonFiniteError, match=r"rank 1.*'2\.weight'"):
        diloco.sync()
    for bad in ({"anchors": {}}, {"outer_optimizer": None}, {"local_steps": -1}):
        with pytest.raises(gw.InputError):
            diloco.load_state_dict(before | {"steps": 99} | bad)
    after = diloco.state_dict()
    assert (after["encoder"], after["steps"]) == (before["encoder"], 3)
    assert bits(after["anchors"].values()) == bits(before["anchors"].values())


@on_ranks(2)
def test_bad_arguments(rank, size):
    for bad in ({"outer_lr": -1}, {"outer_momentum": 1}, {"outer_optimizer": list}, {"scaler": 5}):
        with pytest.raises(gw.InputError, match=next(iter(bad))):
            make(**bad)
    model = nn.Linear(2, 2)
    with pytest.raises(gw.InputError, match="that it is given"):
        make(model=model, outer_optimizer=lambda _: torch.optim.SGD(model.parameters()))
    with pytest.raises(gw.InputError, match="sync_every"):
        DiLoCo(model, torch.optim.SGD(model.parameters()), sync_every=0)
    with pytest.raises(gw.InputError, match="inner_optimizer"):
        DiLoCo(model, torch.optim.SGD, sync_every=1)
    with pytest.raises(gw.MismatchError, match="models differ"):
        make(model=nn.Linear(2, 2 + rank))

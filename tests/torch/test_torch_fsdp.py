"""compress_fsdp, on two islands of two ranks."""

import contextlib
import copy
import io
import math
import re
import runpy
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import DEVICE, bits, from_all, on_ranks
from sharded_models import (
    WIDTH,
    Network,
    across,
    assert_same_weights,
    batch,
    islands_are_identical,
    local,
    mesh,
    sharded,
    whole,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from gradwire.torch import compress_fsdp

TOPK = "topk(ratio=0.1)"
# About one layer's shard.
SMALL = 2000 / 2**20


def gradients(model):
    named = ((name, one.grad) for name, one in model.named_parameters() if one.grad is not None)
    return {name: local([one])[0].clone() for name, one in named}


def mean_across(tensors):
    ranks = from_all({name: one.cpu() for name, one in tensors.items()})
    first, second = ranks[dist.get_rank() % 2 :: 2]
    return {name: ((first[name] + second[name]) / 2).to(DEVICE) for name in tensors}


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": SMALL, "warmup_steps": 2}, {"strategy": "sharded", "on_device": True}],
    ids=["default", "warm-up", "sharded"],
)
@on_ranks(4)
def test_an_exact_codec_gives_the_unsharded_weights(rank, size, options):
    model, plain = sharded(Network(seed=rank // 2)), Network(seed=0)
    state = compress_fsdp(model, "raw", group=across(), **options)
    optimizers = [torch.optim.SGD(one.parameters(), 0.1, 0.5) for one in (model, plain)]
    for step in range(4):
        # One island alone uses `spare`, and only at every other step.
        uses = [step % 2 and island == 1 for island in range(2)]
        model(batch(step, rank), uses[rank // 2]).backward()
        for island in range(2):
            (plain(batch(step, 2 * island, 2 * island + 1), uses[island]) / 2).backward()
        assert gradients(model).keys() == gradients(plain).keys()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)
    assert islands_are_identical(model.parameters())
    assert (state.steps, state.stats.total.messages > 0) == (4, True)


@on_ranks(4)
def test_each_shard_is_coded_in_its_shape_by_its_rule_with_feedback(rank, size):
    model, unhooked = sharded(), sharded()
    rules = {"*.bias": "raw", "gain": "raw", "*": "topk(ratio=0.2)"}
    state = compress_fsdp(model, rules, group=across(), bucket_cap_mb=SMALL)
    encoder = gw.Encoder(rules)
    for step in range(2):
        for one in model, unhooked:
            one.zero_grad()
            one(batch(step, rank)).backward()
        own = {name: one for name, one in gradients(unhooked).items() if one.numel()}
        expected = mean_across(gw.decode(encoder.encode(own), like=own))
        assert_close({name: gradients(model)[name] for name in own}, expected)
    residuals = {name: torch.as_tensor(one) for name, one in encoder.residuals.items()}
    assert_close(state.residuals, residuals, check_device=False)
    assert state.residuals["embed.weight"].shape == (19 - rank % 2, WIDTH)
    assert_close(copy.copy(state).residuals, state.residuals)


@on_ranks(4)
def test_small_units_share_a_budget_and_are_sent_during_the_pass(rank, size):
    threads = set()

    def schedule(step):
        threads.add(threading.current_thread().name.partition("_")[0])
        return "budget(bits=2)"

    # Alone, the shard of `gate` would get 9 bytes.
    model = sharded(ignore_gain=True, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    state = compress_fsdp(model, schedule, group=across(), bucket_cap_mb=2 * SMALL)
    model(batch(0, rank), spare=True).backward()
    assert "gradwire-fsdp" in threads
    assert islands_are_identical(one.grad for one in model.parameters() if one.requires_grad)
    assert state.stats.last.ratio > 8
    assert "gain" not in state.residuals


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Linear(64, 64), nn.Linear(2, 2)

    def forward(self, x):
        return (self.large if x.shape[-1] == 64 else self.small)(x).sum()


@on_ranks(4)
def test_unused_parameters_keep_their_residuals_and_break_no_budget(rank, size):
    model = fully_shard(Routed(), mesh=mesh()["shard"])
    state = compress_fsdp(model, "budget(bits=1)", group=across())
    model(torch.randn(64)).backward()
    model.zero_grad()
    before = state.residuals["large.weight"]
    model(torch.full((2,), float(rank))).backward()
    assert model.large.weight.grad is None
    assert whole(model.small.weight.grad).tolist() == [[1.5, 1.5]] * 2
    assert before.any()
    assert torch.equal(state.residuals["large.weight"], before)


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@on_ranks(4)
def test_accumulated_gradients_are_sent_once(rank, size, switch):
    model, plain = Network(), Network()
    for unit in list(model.layers), model.spare, model:
        fully_shard(unit, mesh=mesh()["shard"])
    state = compress_fsdp(model, "raw", group=across(), bucket_cap_mb=SMALL)
    for step in range(2):
        assert state.bytes_sent == 0
        getattr(model, switch)(step == 1)
        model.set_reshard_after_backward(step == 1)
        model(batch(step, rank), spare=step == 0).backward()
        plain(batch(step, *range(4)), spare=step == 0).backward()
    assert state.steps == 1
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad)


class Recomputed(Network):
    def forward(self, words):
        x = self.embed(words)
        for layer in self.spare, *self.layers:
            x = checkpoint(layer, x, use_reentrant=True).tanh()
        return self.gate(x).mean()


@on_ranks(4)
def test_reentrant_checkpoints_make_one_step(rank, size):
    model, plain = sharded(Recomputed()), Recomputed()
    state = compress_fsdp(model, "raw", group=across(), bucket_cap_mb=SMALL)
    model(batch(0, rank)).backward()
    plain(batch(0, *range(4))).backward()
    assert state.steps == 1
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad)


class Revisiting(nn.Module):
    """It calls `ends` twice, and uses other parameters of it each time."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.ends = nn.Linear(2, 2), nn.Linear(1, 64), Routed()

    def forward(self, x):
        return self.ends(self.middle(self.ends(self.first(x)).expand(1, 1)))


@on_ranks(4)
def test_a_unit_that_is_reduced_twice_in_a_pass(rank, size):
    model, plain = Revisiting(), Revisiting()
    for unit in model.middle, model.ends, model:
        fully_shard(unit, mesh=mesh()["shard"])
    state = compress_fsdp(model, "raw", group=across(), bucket_cap_mb=SMALL / 20)
    model(torch.full((1, 2), float(rank))).backward()
    (sum(plain(torch.full((1, 2), float(one))) for one in range(size)) / size).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad)
    assert (state.steps, state._overlaps) == (1, False)


@pytest.mark.skipif(DEVICE != "cpu", reason="the example uses gloo")
@on_ranks(4)
def test_the_example_learns(rank, size):
    example = Path(__file__).parents[2] / "examples" / "fsdp.py"
    # These ranks stand in for torchrun's, which take long to start.
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(example))
    if rank == 0:
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]
        assert losses[-1] < losses[0] / 2
        assert int(re.search(r"(\d+) times fewer", output.getvalue())[1]) >= 64


def spoil(model, rank):
    """Puts infinity in one shard of one gradient, on one island."""

    def hook(parameter):
        parameter.grad.to_local()[0, 0] = math.inf if rank == 3 else 0

    return model.layers[0].weight.register_post_accumulate_grad_hook(hook)


@pytest.mark.parametrize("codec", [TOPK, "raw"])
@on_ranks(4)
def test_a_step_that_is_not_finite_is_skipped_everywhere(rank, size, codec):
    model, unscaled = sharded(), sharded()
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = compress_fsdp(model, codec, group=across(), scaler=scaler, bucket_cap_mb=SMALL)
    reference = compress_fsdp(unscaled, codec, group=across(), bucket_cap_mb=SMALL)
    scaler.scale(model(batch(0, rank))).backward()
    unscaled(batch(0, rank)).backward()
    assert_close({name: one / 1024 for name, one in gradients(model).items()}, gradients(unscaled))
    model.zero_grad()
    before = bits(local(model.parameters()))
    spoil(model, rank)
    scaler.scale(model(batch(1, rank))).backward()
    assert all(one.isnan().all() for one in gradients(model).values())
    scaler.step(optimizer)
    scaler.update()
    assert (state.steps, state.skipped, scaler.get_scale()) == (2, 1, 512)
    assert bits(local(model.parameters())) == before
    assert_close(state.residuals, reference.residuals)


@on_ranks(4)
def test_an_error_on_one_rank_raises_on_all_and_training_can_go_on(rank, size):
    codecs = {"now": TOPK}
    model = sharded()
    state = compress_fsdp(model, lambda step: codecs["now"], group=across(), bucket_cap_mb=SMALL)
    model(batch(0, rank)).backward()
    before = state.residuals
    # The other shard's overflow must not hide it.
    codecs["now"], hook = "budget(bytes=9)" if rank == 0 else TOPK, spoil(model, rank)
    with pytest.raises(gw.BudgetError):
        model(batch(1, rank)).backward()
    assert state.steps == 1
    assert_close(state.residuals, before, rtol=0, atol=0)
    codecs["now"] = TOPK
    hook.remove()
    model.zero_grad()
    model(batch(1, rank)).backward()
    assert (state.steps, state.skipped) == (2, 0)
    assert islands_are_identical(gradients(model).values())


@on_ranks(4)
def test_what_would_let_the_islands_drift_apart_raises(rank, size):
    model = sharded()
    state = compress_fsdp(model, TOPK, group=across())
    state.steps = int(rank == 3)
    with pytest.raises(gw.MismatchError, match="steps differ"):
        model(batch(0, rank)).backward()
    state.steps = 0
    hooks = [
        one.register_post_accumulate_grad_hook(lambda one: setattr(one, "grad", None))
        for one in model.layers[1].parameters()
    ]
    with pytest.raises(gw.InputError, match="step the optimizer after"):
        model(batch(0, rank)).backward()
    for hook in hooks:
        hook.remove()
    model.layers[0].bias.requires_grad_(True)
    with pytest.raises(gw.InputError, match=r"unfrozen.*layers.0.bias"):
        model(batch(0, rank)).backward()
    model.layers[0].bias.requires_grad_(False)
    model.added = nn.Parameter(torch.ones(1))
    with pytest.raises(gw.InputError, match="'added'"):
        model(batch(0, rank)).backward()


@on_ranks(4)
def test_what_is_refused_at_set_up(rank, size):
    with pytest.raises(gw.InputError, match="fully_shard"):
        compress_fsdp(Network(), group=across())
    with pytest.raises(gw.InputError, match=r"HSDP.*save nothing"):
        compress_fsdp(sharded(over=mesh()), group=across())
    model = sharded()
    with pytest.raises(gw.InputError, match="bucket_cap_mb"):
        compress_fsdp(model, TOPK, group=across(), bucket_cap_mb=0)
    with pytest.raises(gw.MismatchError, match="one from each island"):
        compress_fsdp(model, TOPK, group=None)
    with pytest.raises(gw.BudgetError):
        compress_fsdp(model, "budget(bytes=9)" if rank == 3 else TOPK, group=across())
    compress_fsdp(model, TOPK, group=across())
    with pytest.raises(gw.InputError, match="one all-reduce hook"):
        compress_fsdp(model, TOPK, group=across())
    with torch.device("meta"):
        empty = Network()
    with pytest.raises(gw.InputError, match="meta device"):
        compress_fsdp(sharded(empty), TOPK, group=across())

"""DiLoCo and all_reduce on the shards of FSDP2 models and DTensors."""

import math

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import DEVICE, assert_replicas_identical, bits, from_all, on_ranks, through_a_file
from sharded_models import (
    Network,
    across,
    assert_same_weights,
    batch,
    islands_are_identical,
    local,
    mesh,
    sharded,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import DiLoCo, all_reduce

MODES = [
    {},
    {"residual": "model", "overlap": 1, "parts": 2},
    {"residual": "model", "strategy": "sharded"},
]
every_mode = pytest.mark.parametrize("mode", MODES, ids=["buffer", "overlap", "sharded"])


def make(model, codec="budget(bits=4)", **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return DiLoCo(model, optimizer, codec, sync_every=2, **{"group": across()} | options)


def train(diloco, steps, *ranks):
    for step in steps:
        diloco.zero_grad()
        diloco.model(batch(step, *ranks)).backward()
        diloco.step()


@every_mode
@on_ranks(4)
def test_an_exact_codec_gives_the_unsharded_weights(rank, size, mode):
    island = rank // 2
    ours = make(sharded(Network(seed=island)), "raw", **mode)
    plain = make(Network(seed=island), "raw", **mode)
    for diloco, ranks in (ours, [rank]), (plain, [2 * island, 2 * island + 1]):
        train(diloco, range(3), *ranks)
        # FSDP keeps the root's whole parameters after this, and would use them again.
        with torch.no_grad():
            diloco.model(batch(9, 0))
        diloco.sync()
    with torch.no_grad():
        assert_close(ours.model(batch(9, 0)), plain.model(batch(9, 0)))
    train(ours, range(3, 5), rank)
    train(plain, range(3, 5), 2 * island, 2 * island + 1)
    assert_same_weights(ours.model, plain.model)
    assert not torch.equal(plain.model.gain, Network().gain)
    trained = [one for one in ours.model.parameters() if one.requires_grad]
    anchors = ours.state_dict()["anchors"].values()
    assert [one.shape for one in anchors] == [one.shape for one in local(trained)]


@every_mode
@on_ranks(4)
def test_a_lossy_codec_keeps_replicas_alike_under_mixed_precision(rank, size, mode):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(ignore_gain=True, mp_policy=policy)
    # FSDP leaves the gradient of an ignored parameter to its user.
    model.gain.register_post_accumulate_grad_hook(
        lambda gain: dist.all_reduce(gain.grad, group=mesh().get_group("shard"))
    )
    diloco = make(model, **mode)
    train(diloco, range(3), rank)
    diloco.sync()
    assert islands_are_identical(model.parameters())
    assert_replicas_identical([model.gain])
    assert not torch.equal(model.gain, Network().gain)
    assert any(from_all(diloco.stats.total.error > 0))


@on_ranks(4)
def test_the_wrong_group_is_refused(rank, size):
    for group in None, mesh().get_group("shard"):
        with pytest.raises(gw.MismatchError, match="one from each island"):
            make(sharded(), group=group)

    def by_columns(name):
        model = torch.nn.ParameterDict({key: torch.zeros(4, 4) for key in "ab"})
        for key in "ab":
            placement = Shard(int(key == name))
            model[key] = distribute_tensor(model[key].detach(), mesh()["shard"], [placement])
        return model

    with pytest.raises(gw.MismatchError, match=r"models differ.*'a'"):
        make(by_columns("ab"[rank // 2]), "raw")

    # The groups are (0, 1) and (2, 3), so each island comes first in one of them.
    crossed = DeviceMesh(DEVICE, [[0, 3], [1, 2]], mesh_dim_names=("across", "shard"))
    with pytest.raises(gw.MismatchError, match="in the same order"):
        make(sharded(over=crossed["shard"]), group=mesh().get_group("shard"))


@on_ranks(4)
def test_a_budget_that_is_too_small_on_one_rank_raises_on_all(rank, size):
    with pytest.raises(gw.BudgetError):
        make(sharded(), "budget(bytes=40)" if rank == 3 else "budget(bits=4)")


@pytest.mark.parametrize("overlap", [0, 1])
@on_ranks(4)
def test_nan_on_one_rank_raises_on_all_and_changes_no_shared_weight(rank, size, overlap):
    diloco = make(sharded(), overlap=overlap)
    before = bits(diloco.state_dict()["anchors"].values())
    train(diloco, [0], rank)
    (weight,) = local([diloco.model.spare.weight.detach()])
    weight[0, 0] = math.nan if rank == 3 else 0
    if overlap:
        train(diloco, [1], rank)
        # Only one shard's exchange has failed, and a checkpoint must not lose that.
        diloco.load_state_dict(through_a_file(diloco.state_dict()))
    with pytest.raises(gw.GradwireError, match=r"NaN.*spare.weight") as raised:
        train(diloco, [2], rank)
    assert overlap or raised.type is gw.NonFiniteError
    assert bits(diloco.state_dict()["anchors"].values()) == before
    local([diloco.model.spare.weight.detach()])[0][0, 0] = 0
    diloco.sync()
    assert islands_are_identical(diloco.model.parameters())


def spread(tensor, placement):
    return distribute_tensor(tensor, mesh()["shard"], [placement], src_data_rank=None)


def tensors_of(island):
    torch.manual_seed(island)
    return {"rows": torch.randn(65, 8), "columns": torch.randn(8, 65), "one": torch.randn(1, 64)}


def shards_of(island):
    return {n: spread(t, Shard(int(n == "columns"))) for n, t in tensors_of(island).items()}


@pytest.mark.parametrize("strategy", ["gather", "sharded"])
@on_ranks(4)
def test_all_reduce_averages_each_shard(rank, size, strategy):
    first, second = tensors_of(0), tensors_of(1)
    found = all_reduce(shards_of(rank // 2), gw.Encoder("raw"), across(), strategy=strategy)
    for name, one in found.items():
        assert_close(one.full_tensor(), (first[name] + second[name]) / 2)

    alone = shards_of(rank // 2)["one"]
    all_reduce(alone, gw.Encoder("budget(bits=64)"), across(), strategy=strategy)
    assert_close(alone.full_tensor(), found["one"].full_tensor(), atol=1e-3, rtol=0)

    mixed = shards_of(rank // 2) | {"copy": spread(tensors_of(rank // 2)["rows"], Replicate())}
    all_reduce(mixed, gw.Encoder("budget(bits=4)"), across(), strategy=strategy)
    assert islands_are_identical(mixed.values())
    assert_close(mixed["copy"].to_local(), (first["rows"] + second["rows"]) / 2)


@on_ranks(4)
def test_all_reduce_fails_on_every_rank_and_changes_nothing(rank, size):
    tensors, encoder = shards_of(rank // 2), gw.Encoder("topk(ratio=0.1)")
    with pytest.raises(gw.MismatchError, match="one from each island"):
        all_reduce(tensors, encoder)
    partial = DTensor.from_local(torch.ones(2), mesh()["shard"], [Partial()])
    with pytest.raises(gw.InputError, match=r"Partial.*'sum'"):
        all_reduce({"sum": partial}, encoder, across())
    tensors["rows"].to_local()[0, 0] = math.nan if rank == 3 else 0
    before = bits(local(tensors.values()))
    with pytest.raises(gw.NonFiniteError, match="rows"):
        all_reduce(tensors, encoder, across())
    assert (bits(local(tensors.values())), encoder.step, encoder.residuals) == (before, 0, {})

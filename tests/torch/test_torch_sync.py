"""Weight sync with torch models, and with DTensors on real ranks."""

import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import DEVICE, bits, from_all, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import gradwire as gw
from gradwire.sync import ConflictError, Publisher, RankError, Receiver, Subscriber, latest, layout
from gradwire.tensors import device

SHAPES = {"uneven": (7, 5), "few": (1, 9), "cube": (5, 3, 6), "wide": (6, 1), "none": (0, 4)}


def named_bits(tensors):
    return dict(zip(tensors, bits(tensors.values()), strict=True))


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(200, 32), nn.LayerNorm(32), nn.Linear(32, 200))
    model[2].weight = model[0].weight
    model.register_buffer("count", torch.tensor(seed))
    return model.to(DEVICE, torch.bfloat16)


def train(model):
    model(torch.randint(200, (16,), device=DEVICE)).float().square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.zero_grad()


@pytest.fixture(params=["as they are", "as if on a GPU"])
def either_path(request, monkeypatch):
    if request.param != "as they are":
        monkeypatch.setattr(device, "is_accelerator", lambda place: place.type != "meta")


@pytest.mark.parametrize("copy", ["device", "host", "store"])
@pytest.mark.parametrize("held", ["state_dict", "parameters", "inference", "own"])
def test_a_model_follows_another(tmp_path, monkeypatch, copy, held, either_path):
    monkeypatch.setattr(layout, "_MIN_PART_BYTES", 5000)
    with torch.inference_mode(held == "inference"):
        replica = network(1)
    weights = {"parameters": dict(replica.named_parameters(), count=replica.count), "own": None}
    model, publisher = network(0), Publisher(tmp_path, copy=copy)
    subscriber = Subscriber(tmp_path, weights.get(held, replica.state_dict()), framework="torch")
    for number in range(1, 5):
        assert publisher.publish(model.state_dict(keep_vars=True)) == number
        expected = named_bits(model.state_dict())
        train(model)
        assert named_bits(model.state_dict()) != expected
        if number != 2:
            assert subscriber.update() == number
            found = subscriber.weights if held == "own" else replica.state_dict()
            assert named_bits(found) == expected
    assert (publisher.last.snapshot_size, publisher.last.tied) == (None, {"2.weight": "0.weight"})


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("base", [True, False])
def test_narrow_dtypes_and_views_travel(tmp_path, base, either_path):
    names = ["float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2", "complex32", "uint16"]
    raw = torch.randint(256, (len(names), 8, 16), dtype=torch.uint8, device=DEVICE)
    held = torch.zeros_like(raw)

    def views(memory):
        return {name: memory[n].view(getattr(torch, name)).T for n, name in enumerate(names)}

    publisher, subscriber = Publisher(tmp_path, base=base), Subscriber(tmp_path, views(held))
    for _ in range(3):
        raw[:, 3, 5] += 1
        publisher.publish(views(raw))
        subscriber.update()
        assert torch.equal(held, raw)


def test_tensors_with_no_memory_are_refused(tmp_path):
    for tensor in torch.ones(3, device="meta"), torch.ones(3).to_sparse(), torch.ones(1).expand(3):
        with pytest.raises(gw.InputError):
            Subscriber(tmp_path, {"w": tensor})
    with pytest.raises(gw.InputError):
        Publisher(tmp_path).publish({"w": torch.ones(3, device="meta")})
    with pytest.raises(gw.InputError, match="state_dict"):
        Publisher(tmp_path).publish(network(0))


def whole(step):
    """The same on every rank, with a few changes at each step."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in (SHAPES | {"large": (64, 64)}).items():
        tensors[name] = torch.randn(shape, generator=generator, device="cpu").to(DEVICE)
        tensors[name].view(-1)[::13] += step
    return tensors


def sharded(tensors, mesh, placements):
    found = {
        name: distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        for name, tensor in tensors.items()
    }
    return found | {"tied": found["few"].detach()}


def assert_published(url, number, expected):
    subscriber = Subscriber(url, framework="torch")
    assert subscriber.update() == number
    assert named_bits(subscriber.weights) == named_bits(expected)
    from_all(None)


@contextmanager
def raising(kind, words):
    with pytest.raises(kind, match=words):
        yield
    from_all(None)


@on_ranks(2, 4)
def test_ranks_publish_their_shards_and_followers_get_whole_tensors(rank, size, tmp_path):
    line, square = init_device_mesh(DEVICE, (size,)), init_device_mesh(DEVICE, (2, size // 2))
    ways = [(line, [place]) for place in (Shard(0), Shard(1), Replicate())]
    pairs = (Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Shard(1))
    for way, (mesh, placements) in enumerate(ways + [(square, pair) for pair in pairs]):
        url, engine = tmp_path / str(way), {}
        publisher = Publisher(url, base=False)

        def change(name, indices, values, engine=engine):
            engine[name].view(-1)[indices] = values

        def load(name, tensor, engine=engine):
            engine[name] = tensor.clone()

        receiver = Receiver(url, load, change, framework="torch")
        for step in 1, 2:
            tensors = whole(step)
            own = {"buffer": torch.full((3,), step + rank)}
            assert publisher.publish(sharded(tensors, mesh, placements) | own) == step
            expected = tensors | {"tied": tensors["few"], "buffer": torch.full((3,), step)}
            assert (receiver.update(), named_bits(engine)) == (step, named_bits(expected))
            assert_published(url, step, expected)
        assert (latest(url).tied, latest(url).snapshot_size) == ({"tied": "few"}, None)
        # Nothing was sent twice.
        cells = [gw.load(path) for path in url.glob("data/*/snapshot-*")]
        sent = sum(cell.size for part in cells for cell in part.values())
        assert sent == sum(tensor.numel() for tensor in tensors.values()) + 3


@on_ranks(4)
def test_fsdp_over_tensor_parallelism(rank, size, tmp_path):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 12))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    assert isinstance(model[0].weight.placements[0], _StridedShard)
    publisher = Publisher(tmp_path)
    for step in 1, 2:
        publisher.publish(state := model.state_dict())
        assert_published(tmp_path, step, {name: t.full_tensor() for name, t in state.items()})
        model(torch.randn(4, 12)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()


@on_ranks(4)
def test_restarts_with_the_same_and_another_number_of_ranks(rank, size, tmp_path):
    follower = Subscriber(tmp_path, framework="torch")
    for step, count in enumerate([4, 4, 3, 3, 1], 1):
        mesh, group = DeviceMesh(DEVICE, list(range(count))), dist.new_group(list(range(count)))
        tensors = whole(step)
        if rank < count:
            shards = sharded(tensors, mesh, [Shard(0)])
            assert Publisher(tmp_path, group=group).publish(shards) == step
            if count < size:
                with pytest.raises(gw.InputError, match="group="):
                    Publisher(tmp_path).publish(shards)
        from_all(None)
        assert follower.update() == step
        assert named_bits(follower.weights) == named_bits(tensors | {"tied": tensors["few"]})
        assert (follower.held.snapshot_size is None) == (step in (2, 4))
        from_all(None)


@on_ranks(2)
def test_pipeline_stages_publish_their_own_names(rank, size, tmp_path):
    publisher = Publisher(tmp_path, group=dist.group.WORLD)
    publisher.publish({f"stage{rank}": torch.full((4,), rank)})
    assert_published(tmp_path, 1, {f"stage{n}": torch.full((4,), n) for n in range(size)})


@on_ranks(2)
def test_a_failure_on_one_rank_raises_on_all_and_publishes_nothing(rank, size, tmp_path):
    mesh, publisher = init_device_mesh(DEVICE, (size,)), Publisher(tmp_path)
    states = [sharded(whole(step), mesh, [Shard(0)]) for step in range(3)]
    publisher.publish(states[0])

    def full(path, data):
        raise OSError("the disk is full")

    if rank == 1:
        publisher._store.write = full
    with raising(OSError if rank else RankError, "the disk is full"):
        publisher.publish(states[1])
    vars(publisher._store).pop("write", None)
    with raising(gw.InputError if rank else RankError, "'w'"):
        publisher.publish(states[1] | {"w": "text" if rank else torch.ones(1)})
    with raising(gw.InputError, "ranks disagree"):
        publisher.publish(states[1] | {"w": torch.ones(1 + rank)})
    local = torch.ones(4, 2)
    for placement in Partial(), _StridedShard(0, split_factor=2):
        with raising(gw.InputError, "redistribute"):
            publisher.publish({"w": DTensor.from_local(local, mesh, [placement])})
    lopsided = DTensor.from_local(
        local[: 1 + 2 * rank], mesh, [Shard(0)], shape=(4, 2), stride=(2, 1)
    )
    with raising(gw.InputError, "as its placements say"):
        publisher.publish({"w": lopsided})
    with raising(gw.InputError, "whole"):
        Subscriber(tmp_path, states[0])
    assert os.listdir(tmp_path / "revisions") == ["000000000001.gw"]
    from_all(None)

    assert publisher.publish(states[2]) == 2
    assert latest(tmp_path).snapshot_size is None
    assert_published(tmp_path, 2, whole(2) | {"tied": whole(2)["few"]})
    if rank == 0:
        Publisher(tmp_path).publish(whole(5))
    with raising(ConflictError, "another publisher"):
        publisher.publish(states[1])

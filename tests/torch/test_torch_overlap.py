"""DiLoCo with its residual in the model, in parts, and with exchanges in the background."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_replicas_identical, bits, from_all, on_ranks, summed, through_a_file
from test_torch_diloco import gradient, network, train
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import DiLoCo, compress_ddp

MODES = [
    {"residual": "model"},
    {"residual": "model", "overlap": 2},
    {"residual": "model", "overlap": 1, "parts": 3, "strategy": "sharded"},
    {"residual": "model", "overlap": 4},
    {"overlap": 2},
    {"parts": 2},
]
every_mode = pytest.mark.parametrize(
    "mode", MODES, ids=lambda mode: "-".join(map(str, mode.values()))
)


def make(codec="budget(bits=1)", model=None, **options):
    model = network() if model is None else model
    return DiLoCo(
        model, torch.optim.AdamW(model.parameters(), 0.01), codec, sync_every=4, **options
    )


@pytest.mark.parametrize("residual", ["model", "buffer"])
@pytest.mark.parametrize(("overlap", "parts"), [(0, 1), (0, 2), (1, 2), (2, 2), (4, 1)])
@on_ranks(2)
def test_it_matches_the_algorithm_written_out(rank, size, residual, overlap, parts):
    codec, model = "topk(ratio=0.25)", nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in "ab"))
    diloco = make(codec, model.double(), residual=residual, overlap=overlap, parts=parts)
    local = copy.deepcopy(model)
    inner, weights = torch.optim.AdamW(local.parameters(), 0.01), list(local.parameters())
    anchors = [one.detach().clone() for one in weights]
    momenta, buffers = ([torch.zeros_like(one) for one in anchors] for _ in "ab")
    landing = {}

    def land(step):
        for n, mean, taken in landing.pop(step, ()):
            momenta[n] = 0.3 * momenta[n] + mean
            change = -0.7 * (mean + 0.3 * momenta[n])
            anchors[n] += change
            weights[n].data += change + taken

    for step, x in enumerate(torch.randn(13, 8, 6).double(), 1):
        (applied,) = train(diloco, [x])
        gradient(local, x)
        inner.step()
        landed = step in landing
        land(step)
        for n in [n for n in range(2) if step % 4 == (2 * n + 2 if parts == 2 else 0) % 4]:
            moved = anchors[n] - weights[n].data
            sent = gw.decode(gw.encode(moved + buffers[n], codec), like=moved)
            buffers[n] += moved - sent if residual == "buffer" else 0
            taken = moved if residual == "buffer" else sent
            landing.setdefault(step + overlap, []).append((n, summed(sent) / size, taken))
        assert applied == (landed or step in landing)
        land(step)
        assert_close(model.state_dict(), local.state_dict(), rtol=0, atol=1e-12)


@on_ranks(3)
def test_under_sharding_nothing_that_a_rank_moved_is_lost(rank, size):
    model = nn.Linear(256, 256, bias=False).double()
    options = {"residual": "model", "strategy": "sharded", "outer_lr": 1, "outer_momentum": 0}
    optimizer = torch.optim.SGD(model.parameters(), 1)
    diloco = DiLoCo(model, optimizer, "topk(ratio=0.25)", sync_every=1, **options)
    start, move = model.weight.detach().clone(), torch.randn(256, 256).double()
    for step in range(40):
        model.weight.grad = move * (step == 0)
        diloco.step()
    assert_close(model.weight.data, start - summed(move) / size)


@every_mode
@pytest.mark.parametrize("steps", [4, 5, 7])
@on_ranks(3)
def test_sync_leaves_all_ranks_equal(rank, size, mode, steps):
    diloco = make(**mode)
    for _ in range(2):
        train(diloco, torch.randn(steps, 8, 160))
        diloco.sync()
        assert_replicas_identical(diloco.model.state_dict().values())
        sent = diloco.bytes_sent
        diloco.sync()
        assert diloco.bytes_sent == sent


@on_ranks(2)
def test_what_sync_takes_out_of_the_model_comes_back_with_the_next_step(rank, size):
    torch.manual_seed(0)
    plain, levelled = (
        make(model=copy.deepcopy(one), residual="model") for one in [nn.Linear(160, 160)] * 2
    )
    torch.manual_seed(rank)
    batches = torch.randn(4, 8, 160)
    train(plain, batches), train(levelled, batches)
    assert len(set(map(tuple, from_all(bits(plain.model.parameters()))))) == 2
    levelled.sync()
    levelled.load_state_dict(through_a_file(levelled.state_dict()))
    for diloco in plain, levelled:
        diloco.zero_grad()
        diloco.step()
    assert_close(levelled.model.state_dict(), plain.model.state_dict())


@every_mode
@on_ranks(2)
def test_a_checkpoint_resumes_exactly_from_any_step(rank, size, mode):
    batches, first, saved = torch.randn(10, 8, 160), make(**mode), []
    for x in batches:
        saved.append(through_a_file([first.model.state_dict(), first.state_dict()]))
        train(first, [x])
    assert any(state["in_flight"] for _, state in saved) == ("overlap" in mode)
    second = make(**mode)
    for cut in range(2, 8):
        second.model.load_state_dict(saved[cut][0])
        second.load_state_dict(saved[cut][1])
        train(second, batches[cut:])
        assert bits(second.model.state_dict().values()) == bits(first.model.state_dict().values())
        assert second.state_dict()["bytes_sent"] == first.state_dict()["bytes_sent"]


@on_ranks(2)
def test_steps_go_on_while_the_exchange_waits(rank, size):
    released = threading.Event()

    def codec(step):
        assert threading.current_thread() is threading.main_thread() or released.wait(30)
        return "budget(bits=1)"

    diloco = make(codec, residual="model", overlap=3)
    assert train(diloco, torch.randn(6, 8, 160)) == [False] * 6
    dist.barrier()
    assert diloco.stats.total.messages == 0
    released.set()
    assert train(diloco, torch.randn(1, 8, 160)) == [True]


@on_ranks(2)
def test_a_failure_in_the_background_is_raised_on_all_when_it_is_due(rank, size):
    broken = [False]
    diloco = make(
        lambda step: "nonsense" if broken[0] else "raw", residual="model", overlap=2, parts=1
    )
    broken[0] = rank == 1
    train(diloco, torch.randn(5, 8, 160))
    before = diloco.state_dict()
    with pytest.raises(gw.CodecError, match="rank 1"):
        train(diloco, torch.randn(1, 8, 160))
    assert bits(diloco.state_dict()["anchors"].values()) == bits(before["anchors"].values())
    broken[0] = False
    diloco.sync()
    assert_replicas_identical(diloco.model.state_dict().values())
    assert bits(diloco.state_dict()["anchors"].values()) != bits(before["anchors"].values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_a_narrow_model_learns_and_can_be_copied_in_flight(rank, size, dtype):
    diloco = make(model=nn.Linear(64, 64).to(dtype), residual="model", overlap=2)
    x = torch.randn(16, 64).to(dtype)
    first = diloco.model(x).square().mean()
    train(diloco, [x] * 41)
    twin = copy.deepcopy(diloco)
    for one in diloco, twin:
        one.sync()
    assert bits(twin.model.parameters()) == bits(diloco.model.parameters())
    assert diloco.model(x).square().mean() < 0.7 * first


@every_mode
@on_ranks(3)
def test_a_state_goes_to_another_world_size_and_mode_on_request(rank, size, mode):
    pair = dist.new_group([0, 1])
    saved = None
    if rank < 2:
        before = make(group=pair, **mode)
        train(before, torch.randn(7, 8, 160))
        saved = before.state_dict()
    saved = through_a_file(from_all(saved)[rank % 2])
    after = make(residual="model")
    with pytest.raises(gw.InputError, match="reset_residuals=True"):
        after.load_state_dict(saved)
    after.load_state_dict(saved, reset_residuals=True)
    trained = [one for one in after.model.parameters() if one.requires_grad]
    assert after.steps == 7 and bits(trained) == bits(saved["anchors"].values())
    train(after, torch.randn(5, 8, 160))
    after.sync()
    assert_replicas_identical(after.model.state_dict().values())
    assert (
        len(
            set(
                from_all(
                    after.state_dict()["encoder"].get("host", after.state_dict()["encoder"])["seed"]
                )
            )
        )
        == 3
    )
    with pytest.raises(gw.InputError, match="other parameters"):
        make(model=nn.Linear(160, 160)).load_state_dict(saved, reset_residuals=True)


@on_ranks(2)
def test_the_hook_takes_another_rank_s_state_on_request(rank, size):
    model = nn.parallel.DistributedDataParallel(nn.Linear(160, 160))
    state = compress_ddp(model)
    gradient(model, torch.randn(8, 160))
    first = from_all(state.state_dict())[0] | {"world_size": 8}
    state.load_state_dict(first, reset_residuals=True)
    assert state.steps == 1 and not state.residuals
    gradient(model, torch.randn(8, 160))
    assert_replicas_identical([one.grad for one in model.parameters()])


@on_ranks(2)
def test_options_that_cannot_work_are_refused(rank, size):
    for bad, why in (
        ({"residual": "none"}, "residual must be"),
        ({"residual": "model", "decay": 0.9}, "no buffer"),
        ({"overlap": 5}, "at most sync_every"),
        ({"overlap": -1}, "overlap must be"),
        ({"overlap": 2, "parts": 3}, "at most 2"),
    ):
        with pytest.raises(gw.InputError, match=why):
            make(**bad)
    with pytest.raises(gw.MismatchError, match="overlaps"):
        make(overlap=rank)

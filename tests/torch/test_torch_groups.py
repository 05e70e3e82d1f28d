"""Process groups, timeouts, devices, and calls that are cut short or come from two threads."""

import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_replicas_identical, bits, from_all, needs_cuda, on_ranks, summed
from test_torch_all_reduce import TOPK, both_strategies, copied, gradients
from test_torch_ddp import assert_conserved, backward, mlp, wrap
from test_torch_diloco import make, train
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import all_reduce
from gradwire.torch.link import Link


@on_ranks(2)
def test_a_stalled_rank_costs_the_timeout_of_the_models_group(rank, size):
    # The first DDP of a process imports much, and a short limit must not catch a rank at that.
    backward(wrap(nn.Linear(4, 4))[0], torch.ones(4))
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=3))
    from_all(None)
    model, _ = wrap(nn.Linear(4, 4), ddp={"process_group": group})
    if not rank:
        with pytest.raises(RuntimeError, match=r"Timed out waiting 3000ms"):
            backward(model, torch.ones(4))
    from_all(None)


@on_ranks(3)
def test_subgroups_whose_ranks_have_made_different_numbers_of_groups(rank, size):
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [0, 2])]
    for group, ranks in zip(groups, ([0, 1], [0, 2]), strict=True):
        if rank in ranks:
            model, _ = wrap(nn.Linear(1, 1, bias=False), "raw", ddp={"process_group": group})
            model(torch.tensor([float(rank)])).backward()
            assert model.module.weight.grad == sum(ranks) / 2


@both_strategies
@on_ranks(2)
def test_a_call_that_one_rank_repeats_is_not_averaged_with_another_step(rank, size, strategy):
    encoder, tensors = gw.Encoder("lossless"), gradients()
    if rank:
        with (
            mock.patch.object(gw.Accumulator, "add", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            all_reduce(tensors, encoder, strategy=strategy)
    with pytest.raises(gw.MismatchError, match="interrupted or repeated"):
        all_reduce(tensors, encoder, strategy=strategy)
    expected = summed(tensors["w"]) / size
    assert_close(all_reduce(tensors, encoder, strategy=strategy)["w"], expected)


@on_ranks(2)
def test_a_group_left_in_the_middle_of_an_exchange_is_refused(rank, size):
    group, exchange = dist.new_group(), Link._all_to_all

    def then_interrupt(*arguments, **options):
        exchange(*arguments, **options)
        raise KeyboardInterrupt

    with mock.patch.object(Link, "_all_to_all", then_interrupt), pytest.raises(KeyboardInterrupt):
        all_reduce(torch.ones(3), gw.Encoder("raw"), group)
    with pytest.raises(gw.GradwireError, match="cut short"):
        all_reduce(torch.ones(3), gw.Encoder("raw"), group)


@on_ranks(2)
def test_an_interrupted_outer_step_refuses_to_go_on_until_it_is_restored(rank, size):
    diloco, batches = make(), torch.randn(4, 8, 160)
    train(diloco, batches[:2])
    weights, saved = copied(diloco.model.state_dict()), diloco.state_dict()
    train(diloco, batches[2:])
    expected = bits(diloco.model.state_dict().values())
    step = diloco.outer_optimizer.step

    def then_interrupt():
        step()
        raise KeyboardInterrupt

    with (
        mock.patch.object(diloco.outer_optimizer, "step", then_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train(diloco, batches[2:])
    for call in diloco.step, diloco.sync, diloco.state_dict:
        with pytest.raises(gw.GradwireError, match="interrupted"):
            call()
    diloco.model.load_state_dict(weights)
    diloco.load_state_dict(saved)
    train(diloco, batches[2:])
    assert bits(diloco.model.state_dict().values()) == expected


@on_ranks(2)
def test_a_second_thread_is_refused(rank, size):
    refusals, intruders = [], []

    def intrude():
        try:
            intruders.pop()()
        except gw.InputError as error:
            refusals.append(str(error))

    def rule(name, shape, dtype):
        while intruders:
            thread = threading.Thread(target=intrude)
            thread.start()
            thread.join()
        return "lossless"

    diloco, other = make(rule, nn.Linear(160, 160)), torch.ones(3)
    intruders += [diloco.step, diloco.state_dict, lambda: all_reduce(other, gw.Encoder("raw"))]
    train(diloco, torch.randn(2, 8, 160))
    assert [text.partition(":")[0][29:] for text in refusals] == ["process group", *["DiLoCo"] * 2]
    assert diloco.steps == 2
    assert_replicas_identical(diloco.model.parameters())


@needs_cuda
@on_ranks(2)
def test_a_group_that_has_only_nccl_takes_tensors_on_any_device(rank, size):
    assert dist.get_backend_config() == "cuda:nccl"
    with torch.device("cpu"):
        for devices in ["cpu"], ["cuda"], ["cpu", "cuda"]:
            tensors = [torch.full((3,), float(rank), device=device) for device in devices]
            all_reduce(tensors, gw.Encoder(TOPK.replace("0.1", "1")))
            assert [(one.device.type, one.tolist()) for one in tensors] == [
                (device, [0.5] * 3) for device in devices
            ]


@needs_cuda
@both_strategies
@on_ranks(2)
def test_an_nccl_group_is_used_in_order_with_the_backward_passs_collectives(rank, size, strategy):
    layers = (one for _ in range(4) for one in (nn.Linear(160, 160), nn.SyncBatchNorm(160)))
    model, state = wrap(nn.Sequential(*layers), strategy=strategy, group=dist.new_group())
    threads, exchange = set(), Link._all_to_all

    def watched(*arguments, **options):
        threads.add(threading.current_thread().name)
        return exchange(*arguments, **options)

    model.module[2].weight.register_hook(lambda _: time.sleep(0.02 * rank))
    with mock.patch.object(Link, "_all_to_all", watched):
        assert_conserved(model, state, torch.randn(3, 1, 4, 160))
    assert threads and not any(name.startswith("gradwire") for name in threads)


@needs_cuda
@on_ranks(2)
def test_the_sender_takes_the_models_device_before_any_stream(rank, size):
    model, _ = wrap(mlp())
    calls = []

    def watched(name):
        real = getattr(torch.cuda, name)

        def call(argument):
            if threading.current_thread().name.startswith("gradwire"):
                calls.append((name, argument))
            return real(argument)

        return mock.patch.object(torch.cuda, name, call)

    with watched("set_device"), watched("stream"):
        for x in torch.randn(3, 4, 160):
            backward(model, x)
    assert calls[0] == ("set_device", model.device)
    assert calls[1][0] == "stream"


@needs_cuda
@on_ranks(2)
def test_training_on_a_side_stream_behind_slow_kernels(rank, size):
    with torch.cuda.stream(torch.cuda.Stream()):
        model, state = wrap(mlp())
        for layer in model.module[::2]:
            layer.weight.register_hook(lambda _: torch.cuda._sleep(5_000_000))
        assert_conserved(model, state, torch.randn(3, 1, 4, 160))


@needs_cuda
@on_ranks(2)
def test_diloco_with_one_rank_on_a_gpu_and_one_on_the_cpu(rank, size):
    with torch.device("cuda" if rank else "cpu"):
        diloco = make(TOPK)
        train(diloco, torch.randn(8, 8, 160))
    assert_replicas_identical(diloco.model.state_dict().values())

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_replicas_identical, bits, from_all, on_ranks, summed, through_a_file
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import DeviceEncoder, all_reduce

both_strategies = pytest.mark.parametrize("strategy", ["gather", "sharded"])
TOPK = "topk(ratio=0.1) + affine(bits=4)"


def gradients():
    """Enough values for three shards, with a cut through each large tensor."""
    return {"w": torch.randn(200, 130), "b": torch.randn(7), "conv": torch.randn(8, 400, 3, 3)}


def copied(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


@both_strategies
@on_ranks(2, 3)
def test_lossless_gives_the_mean_of_every_kind_of_tensor(rank, size, strategy):
    tensors = gradients() | {
        "transposed": torch.randn(5, 3).T,
        "scalar": torch.randn(()),
        "empty": torch.zeros(3, 0),
        "double": torch.randn(4, dtype=torch.float64),
        "complex": torch.randn(4, dtype=torch.complex64),
        "zeros on one rank": torch.randn(5000) * rank,
        "leaf": torch.randn(3, requires_grad=True),
    }
    expected = {name: summed(tensor) / size for name, tensor in tensors.items()}
    expected["half"] = torch.tensor([60000], dtype=torch.float16)
    expected["count"] = torch.tensor(2**53 + size)
    tensors |= {"half": expected["half"].clone(), "count": torch.tensor(2**53 + 1 + rank)}
    assert all_reduce(tensors, gw.Encoder("lossless"), strategy=strategy) is tensors
    assert_close(tensors, expected)
    assert_replicas_identical(tensors.values())


@both_strategies
@on_ranks(3)
def test_one_tensor_a_list_nothing_and_a_sum(rank, size, strategy):
    def reduce(tensors, **options):
        return all_reduce(tensors, gw.Encoder("lossless"), strategy=strategy, **options)

    assert_close(reduce(torch.tensor([3.0 * rank])), torch.tensor([3.0]))
    assert_close(reduce([torch.ones(2)], average=False), [torch.full((2,), 3.0)])
    assert reduce([]) == []


@both_strategies
@pytest.mark.parametrize("codec", [TOPK, "budget(bits=1)", "lowrank(rank=2)", "randk(ratio=0.2)"])
@on_ranks(3)
def test_feedback_loses_nothing_and_replicas_agree(rank, size, strategy, codec):
    encoder = gw.Encoder(lambda step: codec if step < 3 else "lossless")
    owed = dict.fromkeys(gradients(), 0)
    for _ in range(4):
        tensors = gradients()
        owed = {name: owed[name] + summed(tensor) / size for name, tensor in tensors.items()}
        all_reduce(tensors, encoder, strategy=strategy)
        assert_replicas_identical(tensors.values())
        owed = {name: owed[name] - tensor for name, tensor in tensors.items()}
    assert max(left.abs().max() for left in owed.values()) < 1e-5


@both_strategies
@on_ranks(3)
def test_sparse_tensors_stay_sparse(rank, size, strategy):
    rows = torch.tensor([[rank, 7, 7]])
    tensor = torch.sparse_coo_tensor(rows, torch.randn(3, 4), (10, 4), check_invariants=True)
    expected = summed(tensor) / size
    all_reduce([tensor, torch.ones(3)], gw.Encoder("lossless"), strategy=strategy)
    assert tensor.coalesce().indices().tolist() == [[0, 1, 2, 7]]
    assert_close(tensor.to_dense(), expected)


@both_strategies
@on_ranks(2)
def test_sparse_integers_take_their_maximum(rank, size, strategy):
    tensor = torch.tensor([[3, -1, 0, -4], [5, 0, 0, -2]][rank]).to_sparse()
    all_reduce([tensor], gw.Encoder("lossless"), strategy=strategy)
    assert tensor.to_dense().tolist() == [5, 0, 0, -2]


@on_ranks(3)
def test_rules_see_whole_tensors_under_their_own_names(rank, size):
    tensors, seen = gradients(), set()
    expected = summed(tensors["w"]) / size

    def rule(name, shape, dtype):
        seen.add((name, shape))
        return "lossless" if name == "w" else TOPK

    for rules in (rule, {"w": "lossless", "*": TOPK}):
        encoder = gw.Encoder(rules)
        result = all_reduce(copied(tensors), encoder, strategy="sharded")
        assert_close(result["w"], expected)
        assert (result["conv"] == 0).float().mean() > 0.85
        assert encoder.codec is rules
    assert seen == {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}


@both_strategies
@on_ranks(3)
def test_a_restored_encoder_and_a_device_encoder_give_the_same_bits(rank, size, strategy):
    encoders = [gw.Encoder(TOPK), gw.Encoder(TOPK), DeviceEncoder(TOPK)]
    for _ in range(3):
        tensors = gradients()
        results = [
            bits(all_reduce(copied(tensors), e, strategy=strategy).values()) for e in encoders
        ]
        assert results[0] == results[1] == results[2]
        saved, encoders[1] = through_a_file(encoders[1].state_dict()), gw.Encoder(TOPK)
        encoders[1].load_state_dict(saved)


@both_strategies
@on_ranks(3)
def test_a_failure_on_one_rank_is_raised_on_all_and_changes_nothing(rank, size, strategy):
    encoder = gw.Encoder(TOPK)
    all_reduce(gradients(), encoder, strategy=strategy)
    before = encoder.state_dict()

    def refused(kind, match, **changes):
        tensors = gradients() | (changes if rank == 1 else {})
        given = bits([tensors["w"]])
        with pytest.raises(kind, match=match):
            all_reduce(tensors, encoder, strategy=strategy)
        assert bits([tensors["w"]]) == given
        assert encoder.state_dict() == before

    refused(gw.NonFiniteError, "rank [01].*'b'", b=torch.full((7,), torch.inf))
    refused(gw.InputError, "rank 1: expected a torch tensor", b=[1.0])
    refused(gw.InputError, "rank 1: an expanded tensor", b=torch.ones(1).expand(7))
    refused(gw.MismatchError, "rank", extra=torch.ones(2))
    for fault, kind in (
        (gw.CorruptError("bad"), gw.CorruptError),
        (OSError("bad"), gw.GradwireError),
    ):
        failing = mock.patch.object(gw.Accumulator, "add", side_effect=fault)
        with failing if rank == 2 else nullcontext():
            refused(kind, "rank 2: .*bad")
    all_reduce(gradients(), encoder, strategy=strategy)


@both_strategies
@on_ranks(3)
def test_kept_infinities_reach_every_rank_and_no_residual(rank, size, strategy):
    encoder, tensors = gw.Encoder(TOPK, nonfinite="keep"), gradients()
    if rank == 1:
        tensors["w"][3, 4] = torch.inf
    all_reduce(tensors, encoder, strategy=strategy)
    assert tensors["w"].isinf().nonzero().tolist() == [[3, 4]]
    assert not encoder.residuals


@on_ranks(2)
def test_a_budget_too_small_for_its_headers_says_so_on_every_rank(rank, size):
    with pytest.raises(gw.BudgetError) as raised:
        all_reduce(torch.ones(8), gw.Encoder("budget(bits=0.5)" if rank else "lossless"))
    assert min(from_all(raised.value.minimum)) > 0


@on_ranks(2)
def test_an_error_keeps_its_fields_on_every_rank(rank, size):
    fault = gw.Limits(max_bytes=1).exceeded("max_bytes", 9).at("w", 5)
    failing = mock.patch.object(gw.Accumulator, "add", side_effect=fault)
    with failing if rank else nullcontext(), pytest.raises(gw.LimitError) as raised:
        all_reduce(torch.ones(8), gw.Encoder("lossless"))
    error = raised.value
    assert (error.limit, error.needed, error.refusal) == ("max_bytes", 9, fault.refusal)
    assert str(error) == f"rank 1: {fault}"


@on_ranks(3)
def test_a_subgroup(rank, size):
    group, tensor = dist.new_group([1, 2]), torch.tensor([float(rank)])
    if rank:
        assert all_reduce(tensor, gw.Encoder("lossless"), group) == 1.5
    else:
        with pytest.raises(gw.InputError, match="not a member"):
            all_reduce(tensor, gw.Encoder("lossless"), group)


@both_strategies
@on_ranks(2)
def test_a_dtensor_is_reduced_only_among_ranks_that_hold_the_same_part(rank, size, strategy):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    plain = torch.full((2,), float(rank))
    mesh = init_device_mesh(plain.device.type, (size,))
    replicated = DTensor.from_local(plain.clone(), mesh)
    sharded = DTensor.from_local(plain.clone(), mesh, [Shard(0)])
    with pytest.raises(gw.MismatchError, match=r"shards differ.*'1'"):
        all_reduce([plain, sharded], gw.Encoder("lossless"), strategy=strategy)
    all_reduce([plain, replicated], gw.Encoder("lossless"), strategy=strategy)
    assert plain.tolist() == replicated.to_local().tolist() == [0.5, 0.5]


@on_ranks(2)
def test_bad_arguments(rank, size):
    with pytest.raises(gw.InputError, match="strategy"):
        all_reduce(torch.ones(1), gw.Encoder(TOPK), strategy="ring")
    with pytest.raises(gw.InputError, match="Encoder"):
        all_reduce(torch.ones(1), TOPK)


def test_without_a_process_group():
    with pytest.raises(gw.InputError, match="init_process_group"):
        all_reduce(torch.ones(1), gw.Encoder(TOPK))

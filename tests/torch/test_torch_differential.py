"""With an exact codec, the wrappers give what torch's own collectives give, on generated models."""

import copy
import math
import random

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import DEVICE, assert_replicas_identical, on_ranks
from test_torch_all_reduce import both_strategies
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import all_reduce, compress_ddp

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128, torch.complex32),
]
SHAPES = [(), (1,), (7,), (5, 3), (1, 9), (3, 0), (4, 3, 2, 2), (2, 3, 4), (190, 210)]
CASES = 12


def small_integers(shape, dtype, size=1):
    """Multiples of `size`, whose sums and means are exact in every dtype and in any order."""
    parts = torch.randint(-4, 5, (*shape, 2)).float() * size
    return (torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0].clone()).to(dtype)


def laid_out(tensor, dice):
    """The same values: contiguous, with their axes in another order in memory, or with gaps."""
    kind, axes = dice.choice(["plain", "permuted", "gaps"]), list(range(tensor.ndim))
    if kind == "permuted":
        dice.shuffle(axes)
        back = [axes.index(axis) for axis in range(tensor.ndim)]
        return tensor.permute(axes).contiguous().permute(back)
    if kind == "gaps" and tensor.ndim:
        return tensor.new_empty(*tensor.shape[:-1], 2 * tensor.shape[-1])[..., ::2].copy_(tensor)
    return tensor


def wide(tensor):
    tensor = tensor.detach().to_dense()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class Generated(nn.Module):
    """Its loss is linear in each parameter, so the gradients are the inputs."""

    def __init__(self, dice):
        super().__init__()
        self.parts = nn.ModuleList(nn.Module() for _ in range(dice.randint(2, 9)))
        for number, part in enumerate(self.parts):
            zeros = torch.zeros(dice.choice(SHAPES), dtype=dice.choice(DTYPES))
            part.weight = nn.Parameter(laid_out(zeros, dice), requires_grad=dice.random() < 0.85)
            if number and dice.random() < 0.15:
                part.weight = self.parts[dice.randrange(number)].weight
        self.always = nn.Parameter(torch.zeros(3))
        # NCCL cannot reduce sparse gradients, so plain DDP would have no answer to compare with.
        self.table = nn.Embedding(20, 3, sparse=DEVICE == "cpu" and dice.random() < 0.3)

    def forward(self, inputs, rows, size):
        loss = (self.always.sum() + self.table(rows).sum()) * size
        for number, x in inputs.items():
            loss = loss + (wide_with_grad(self.parts[number].weight) * wide(x)).sum().real
        return loss


def wide_with_grad(weight):
    return weight.to(torch.complex128 if weight.is_complex() else torch.float64)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@both_strategies
@pytest.mark.parametrize("case", range(CASES))
@on_ranks(2, 3)
def test_the_hook_equals_plain_ddp(rank, size, strategy, case):
    def build():
        dice = random.Random(case)
        module = Generated(dice)
        options = {
            "bucket_cap_mb": dice.choice([1e-5, 0.001, 0.1, 25]),
            # Plain DDP cannot divide a view of complex32.
            "gradient_as_bucket_view": dice.random() < 0.7
            and all(one.dtype != torch.complex32 for one in module.parameters()),
        }
        options |= dice.choice([{}, {"find_unused_parameters": True}, {"static_graph": True}])
        return DistributedDataParallel(module, **options)

    plain, model = build(), build()
    compress_ddp(
        model, ["lossless", "raw"][case % 2], strategy=strategy, warmup_steps=case % 3 // 2
    )
    own = random.Random(f"{case} {rank}")
    for step in range(3):
        inputs = {
            number: small_integers(part.weight.shape, part.weight.dtype, size)
            for number, part in enumerate(model.module.parts)
            if not model.find_unused_parameters or own.random() < 0.5
        }
        rows = torch.randint(20, (5,))
        for one in plain, model:
            # The last step adds to the gradients of the one before.
            if step < 2:
                one.zero_grad()
            one(inputs, rows, size).backward()
        pairs = zip(model.named_parameters(), plain.parameters(), strict=True)
        for (name, ours), theirs in pairs:
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert (ours.grad.dtype, ours.grad.layout) == (
                    theirs.grad.dtype,
                    theirs.grad.layout,
                )
                assert_same(ours.grad, theirs.grad, size)
        assert_replicas_identical(wide(p.grad) for p in model.parameters() if p.grad is not None)


def assert_same(ours, theirs, size):
    """Exactly, if dividing by `size` is exact. Otherwise to the rounding of a third."""
    tolerance = 0 if size == 2 else 16 * torch.finfo(ours.dtype).eps
    assert_close(wide(ours), wide(theirs), rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@both_strategies
@pytest.mark.parametrize("case", range(CASES))
@on_ranks(2, 3)
def test_all_reduce_equals_torchs(rank, size, strategy, case):
    dice, own = random.Random(case), random.Random(f"{case} {rank}")
    tensors, expected, average = {}, {}, dice.random() < 0.7
    for number in range(dice.randint(1, 9)):
        name, dtype = f"t{number}", dice.choice([*DTYPES, torch.int64, torch.uint8])
        values = small_integers(dice.choice(SHAPES), dtype, size)
        if dtype.is_floating_point or dtype.is_complex:
            expected[name] = wide(values).clone()
            dist.all_reduce(expected[name])
            expected[name] /= size if average else 1
        else:
            expected[name] = values.clone()
            dist.all_reduce(expected[name], dist.ReduceOp.MAX)
        sparse = dtype == torch.float32 and math.prod(values.shape) > 1 and own.random() < 0.3
        with torch.inference_mode(not sparse and own.random() < 0.2):
            tensors[name] = values.to_sparse(1) if sparse else laid_out(values.clone(), own)
    if dice.random() < 0.5:
        tensors["tied"], expected["tied"] = tensors["t0"], expected["t0"]
    shuffled = dict(own.sample(list(tensors.items()), len(tensors)))
    all_reduce(shuffled, gw.Encoder("lossless"), strategy=strategy, average=average)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() or tensor.is_complex():
            assert_same(tensor, expected[name], size)
        else:
            assert tensor.equal(expected[name])
    assert_replicas_identical(map(wide, tensors.values()))


@pytest.mark.parametrize("codec", ["lossless", "affine(bits=8)"])
@on_ranks(2)
def test_a_complex_layer(rank, size, codec):
    module = nn.Linear(4, 1, dtype=torch.cfloat)
    plain, model = DistributedDataParallel(copy.deepcopy(module)), DistributedDataParallel(module)
    state, x = compress_ddp(model, codec), torch.randn(5, 4, dtype=torch.cfloat)
    for one in plain, model:
        one(x).abs().sum().backward()
    tolerance = 1e-6 if codec == "lossless" else 0.05
    assert_close(module.weight.grad, plain.module.weight.grad, atol=tolerance, rtol=0)
    assert_close(module.bias.grad, plain.module.bias.grad, atol=tolerance, rtol=0)
    if codec != "lossless":
        residual = state.residuals["weight"]
        assert (residual.shape, residual.dtype) == ((1, 4), torch.cfloat)

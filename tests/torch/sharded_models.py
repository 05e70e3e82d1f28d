"""Two islands of two ranks, and a model with all that makes sharding awkward."""

import functools

import torch
from gloo_ranks import DEVICE, bits, from_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

WORDS, WIDTH = 37, 33


@functools.cache
def mesh():
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("across", "shard"))


def across():
    return mesh().get_group("across")


class Network(nn.Module):
    """Its sizes are odd, the second shard of `gate` is empty, `head` is tied, and one bias
    frozen."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.gate, self.spare = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.layers[0].bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.full((WIDTH,), 0.3))

    def forward(self, words, spare=False):
        x = self.embed(words)
        for layer in self.layers:
            x = x + layer(x).tanh()
        x = x * self.gate(x).sigmoid()
        x = x + self.spare(x) if spare else x
        logits = self.head(x * self.gain.to(x.dtype)).float()
        return nn.functional.cross_entropy(logits, (words + 1) % WORDS)


def sharded(model=None, ignore_gain=False, over=None, **options):
    model = Network() if model is None else model
    options["mesh"] = mesh()["shard"] if over is None else over
    for unit in (*model.layers, model.gate, model.spare):
        fully_shard(unit, **options)
    return fully_shard(model, ignored_params={model.gain} if ignore_gain else None, **options)


def batch(step, *ranks):
    seeds = (torch.Generator(DEVICE).manual_seed(100 * step + rank) for rank in ranks)
    return torch.cat([torch.randint(WORDS, (8,), generator=seed) for seed in seeds])


def local(tensors):
    return [one.to_local() if isinstance(one, DTensor) else one for one in tensors]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def islands_are_identical(tensors):
    found = from_all(bits(local(tensors)))
    return found[:2] == found[2:]


def assert_same_weights(model, unsharded, **tolerances):
    found = {name: whole(one) for name, one in model.state_dict().items()}
    assert_close(found, dict(unsharded.state_dict()), **tolerances)

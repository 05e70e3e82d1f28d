"""What the trainers' tests share. They import a framework only in the ranks, since that is slow."""

import os
import shutil
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import gradwire as gw
from gradwire.torch import HookState

sys.path.append(str(Path(__file__).parents[1] / "torch"))

from gloo_ranks import assert_replicas_identical, bits, on_ranks

__all__ = ["on_ranks"]

CODEC = "budget(bits=2, equalize=true)"


def as_launched():
    """Sets what `torchrun` would. The group exists already, so nothing connects to the address."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32))


def loader():
    data = torch.randn(2, 24, 32, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), batch_size=2)


def scaler():
    """Its scale changes every other step, so residuals that were kept scaled would show."""
    return torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)


def weights(model):
    assert_replicas_identical(model.parameters())
    return bits(model.parameters())


def residuals_lost():
    """Makes a resume restore all but the residuals, which a test of it must notice."""
    load = HookState.load_state_dict

    def without(self, state, **_):
        load(self, state | {"encoder": state["encoder"] | {"residuals": {}}})

    return mock.patch.object(HookState, "load_state_dict", without)


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", gw.GradwireWarning)
        yield


def once(action, *arguments):
    """Changes files on one rank, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def copied(folder, name):
    once(shutil.copytree, folder, folder.with_name(name))
    return folder.with_name(name)

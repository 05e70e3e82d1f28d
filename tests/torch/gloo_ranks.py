"""Runs a test's body on real processes, under a time limit: gloo ranks, or NCCL ones on CUDA.

`GRADWIRE_TEST_DEVICE` names the default device of every test's tensors.

Importing torch costs more than most tests do, so each group of ranks is started once and reused. A
group that fails or hangs is killed, and the next test starts another.
"""

import atexit
import faulthandler
import functools
import importlib
import inspect
import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
DEVICE = os.environ.get("GRADWIRE_TEST_DEVICE", "cpu")
_SECONDS = 120
_groups = {}
# In a rank: a gloo group for the tests' own traffic.
_own = []

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="runs under `make test-cuda`")


def on_ranks(*sizes):
    """Makes `body(rank, size, ...)` a test for each size. Other arguments come from pytest."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, **arguments):
            _run(size, (body.__module__, body.__name__, arguments))

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def from_all(value):
    values = [None] * dist.get_world_size()
    with torch.device("cpu"):
        dist.all_gather_object(values, value, _own[0])
    return values


def bits(tensors):
    dense = [tensor.detach().to_dense().cpu().reshape(-1) for tensor in tensors]
    packed = [tensor.new_empty(len(tensor)).copy_(tensor) for tensor in dense]
    return [tensor.view(torch.uint8).numpy().tobytes() for tensor in packed]


def assert_replicas_identical(tensors):
    first, *others = from_all(bits(tensors))
    assert all(other == first for other in others)


def summed(tensor):
    return torch.stack(from_all(tensor.detach().to_dense().cpu())).sum(0).to(tensor.device)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class _Group:
    def __init__(self, size):
        context = multiprocessing.get_context("spawn")
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, f"file://{self.folder.name}/store", theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        atexit.register(self.kill)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _run(size, job):
    group = _groups.pop(size, None) or _Group(size)
    try:
        for pipe in group.pipes:
            pipe.send(job)
        waiting, deadline = set(group.pipes), time.monotonic() + _SECONDS
        while waiting:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"{len(waiting)} of {size} ranks hung", pytrace=False)
            for pipe in ready:
                if failure := pipe.recv():
                    pytest.fail(f"rank {group.pipes.index(pipe)}:\n{failure}", pytrace=False)
                waiting.remove(pipe)
    except BaseException:
        group.kill()
        raise
    _groups[size] = group


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        if size > torch.cuda.device_count():
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME=LOOPBACK)
        torch.cuda.set_device(rank % torch.cuda.device_count())
        # With no backend named, torch makes a group that has only NCCL.
        dist.init_process_group(None, store, rank=rank, world_size=size)
        torch.set_default_device("cuda")
    else:
        dist.init_process_group("gloo", store, rank=rank, world_size=size)
    _own.append(dist.new_group(backend="gloo"))
    while True:
        module, name, arguments = pipe.recv()
        # Shows where a rank hangs, just before it is killed.
        faulthandler.dump_traceback_later(_SECONDS - 10)
        try:
            torch.manual_seed(rank)
            getattr(importlib.import_module(module), name).__wrapped__(rank, size, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()

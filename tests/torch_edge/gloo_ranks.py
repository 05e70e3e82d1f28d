"""Runs a test's body on real gloo processes, under a time limit.

Importing torch costs more than most tests do, so each group of ranks is started once and reused. A
group that fails or hangs is killed, and the next test starts another.
"""

import atexit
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
_SECONDS = 120
_groups = {}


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
    dist.all_gather_object(values, value)
    return values


def bits(tensors):
    dense = [tensor.detach().to_dense().contiguous().view(-1) for tensor in tensors]
    return [tensor.view(torch.uint8).numpy().tobytes() for tensor in dense]


def assert_replicas_identical(tensors):
    first, *others = from_all(bits(tensors))
    assert all(other == first for other in others)


def summed(tensor):
    return torch.stack(from_all(tensor.detach().to_dense())).sum(0)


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
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(rank)
            getattr(importlib.import_module(module), name).__wrapped__(rank, size, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())

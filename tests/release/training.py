"""The torch runs that the release saved half way, and then carried on. Run, it is one gloo rank.

Gradients are given, and every rate is a power of two, so no result depends on BLAS or on fused
arithmetic. Most rows of the large weight stay zero, which keeps the compressed states small.
"""

import io
import lzma
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import gradwire as gw
from gradwire.torch import DeviceEncoder, DiLoCo, compress_ddp

from .common import DATA, TOPK, gradient, noise, python, write

RANKS = 2
FEW = {"large": "topk(k=24) + affine(bits=8)", "*": TOPK}
# Each run's wrapper, codec and options.
RUNS = {
    "ddp-gather": ("ddp", FEW, {"strategy": "gather", "warmup_steps": 1}),
    "ddp-sharded": ("ddp", FEW, {"strategy": "sharded"}),
    "ddp-gather-on-device": ("ddp", FEW, {"strategy": "gather", "on_device": True}),
    "ddp-sharded-on-device": ("ddp", FEW, {"strategy": "sharded", "on_device": True}),
    "ddp-budget": ("ddp", "budget(bits=0.5, equalize=true)", {}),
    "diloco-gather": ("diloco", FEW, {"strategy": "gather", "decay": 0.5}),
    "diloco-sharded": ("diloco", FEW, {"strategy": "sharded"}),
    "diloco-on-device": ("diloco", FEW, {"on_device": True, "weight_decay": 0.25}),
    "diloco-budget": ("diloco", "budget(bits=0.5)", {}),
}
# With a synchronization every 3 steps, DiLoCo is saved between its first and its second.
SAVED_AT, STEPS = 4, 9


class Model(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.large = torch.nn.Parameter(torch.zeros(256, 160))  # Enough for two shards.
        self.small = torch.nn.Parameter(torch.from_numpy(noise("small", 8, 12)))
        self.bias = torch.nn.Parameter(torch.zeros(12))
        self.frozen = torch.nn.Parameter(torch.ones(3), requires_grad=False)
        self.table = torch.nn.Embedding.from_pretrained(torch.zeros(20, 4), False, sparse=sparse)
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, rank, step):
        def dot(tensor, make=noise):
            slope = make(f"{tuple(tensor.shape)} {rank} {step}", *tensor.shape)
            return (tensor * torch.from_numpy(slope)).sum()

        self.running_mean += torch.from_numpy(noise(f"mean {rank} {step}", 4))
        self.batches += 1 + rank
        rows = self.table(torch.tensor([step, step + 5 + rank]))
        return dot(self.large[::32, ::8], gradient) + dot(self.small) + dot(self.bias) + dot(rows)


class Run:
    def __init__(self, name, codec):
        self.kind, _, options = RUNS[name]
        # `budget` takes the defaults; the others have a sparse gradient and several buckets.
        varied = self.kind == "ddp" and "budget" not in name
        self.model = self.forward = Model(sparse=varied)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.25, 0.5 * (self.kind != "ddp"))
        if self.kind == "ddp":
            buckets = {"bucket_cap_mb": 0.0005} if varied else {}
            self.forward = torch.nn.parallel.DistributedDataParallel(self.model, **buckets)
            self.state = compress_ddp(self.forward, codec, **options)
        else:
            options = options | {"sync_every": 3, "outer_lr": 0.5, "outer_momentum": 0.5}
            self.state = DiLoCo(self.model, self.optimizer, codec, **options)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.forward(dist.get_rank(), step).backward()
            (self.optimizer if self.kind == "ddp" else self.state).step()

    def summary(self):
        found = {"model": self.model.state_dict(), "messages": self.state.stats.total.messages}
        if self.kind == "ddp":
            found |= {"residuals": self.state.residuals, "steps": self.state.steps}
        return from_bytes(to_bytes(found))


def to_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def read(name):
    return from_bytes(lzma.decompress((DATA / "torch" / f"{name}.pt.xz").read_bytes()))


def resume(name, saved, codec):
    run = Run(name, codec)
    run.model.load_state_dict(saved["summary"]["model"])
    run.state.load_state_dict(saved["state"])
    loaded = run.summary()
    run.train(range(SAVED_AT, STEPS))
    return {"loaded": loaded, "after": run.summary()}


def check(name, rank):
    saved, codec = read(f"{name}-{rank}"), RUNS[name][1]
    if "budget" not in name:
        return resume(name, saved, codec)
    # `budget` does not repeat, but an exact codec sends its residuals and does.
    return resume(name, saved, "raw") | {"budget": resume(name, saved, codec)["after"]}


def save(name, rank):
    run = Run(name, RUNS[name][1])
    run.train(range(SAVED_AT))
    saved = from_bytes(to_bytes({"state": run.state.state_dict(), "summary": run.summary()}))
    run.train(range(SAVED_AT, STEPS))
    after = resume(name, saved, "raw")["after"] if "budget" in name else run.summary()
    write(f"torch/{name}-{rank}.pt.xz", to_bytes(saved | {"after": after}))


def launch(job, folder):
    """Does `job` for every run on both ranks, and gives each rank's results."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [python("release.training", job, rank, folder) for rank in range(RANKS)]
    ranks = [subprocess.Popen(command, env=os.environ | loopback) for command in commands]
    try:
        assert [process.wait(240) for process in ranks] == [0] * RANKS
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return [from_bytes(Path(folder, f"{rank}.pt").read_bytes()) for rank in range(RANKS)]


def device_encoder():
    return DeviceEncoder({"hosted": "affine(bits=3)", "*": TOPK}, decay=0.5, seed=1)


def device_steps(encoder, steps):
    sent = []
    for step in steps:
        names = "kept", "narrow", "hosted"
        tensors = {name: torch.from_numpy(noise(f"{name}{step}", 8, 12)) for name in names}
        tensors["narrow"] = tensors["narrow"].bfloat16()
        sent.append(gw.decode(encoder.encode(tensors), framework="torch"))
    residuals = {name: torch.as_tensor(one) for name, one in encoder.residuals.items()}
    return {"sent": sent, "residuals": residuals, "step": encoder.step}


def _main(job, rank, folder):
    torch.set_num_threads(1)
    store, limit = Path(folder, "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", store, limit, world_size=RANKS, rank=rank)
    results = {name: {"save": save, "check": check}[job](name, rank) for name in RUNS}
    Path(folder, f"{rank}.pt").write_bytes(to_bytes(results))
    dist.barrier()
    # Gloo's threads can abort an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), sys.argv[3])

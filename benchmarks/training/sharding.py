"""Bytes that a rank sends under each strategy: on 2 to 8 real ranks, then projected to hundreds.

python -m benchmarks.training.sharding [--fresh]
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from benchmarks import corpus
from benchmarks.timing import hardware, one_thread, print_table
from benchmarks.training import task
from benchmarks.training.ranks import results
from gradwire.torch import compress_ddp, plan_shards

CODEC = "budget(bits=0.5)"
REAL, PROJECTED = (2, 3, 4, 6, 8), (8, 32, 128, 512)
# A sharded step has three exchanges, and each starts with a 16-byte header for every other rank.
_HEADERS = 3 * 16


def _measure(job: tuple[str, str, int]) -> tuple[int, float] | None:
    """The busiest rank's bytes in one step, and the error of the mean before any feedback."""
    codec, strategy, ranks = job
    members = list(range(ranks))
    own, spare = dist.new_group(members), dist.new_group(members)
    if dist.get_rank() >= ranks:
        return None
    torch.manual_seed(0)
    network = task.LanguageModel()
    rows = task.training_rows(torch.Generator().manual_seed(dist.get_rank()))

    def gradient(model: torch.nn.Module) -> torch.Tensor:
        model.zero_grad()
        model(rows).backward()
        return torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])

    true = gradient(network) / ranks
    dist.all_reduce(true, group=own)
    model = DistributedDataParallel(network, process_group=own)
    state = compress_ddp(model, codec, strategy=strategy, threads=1, group=spare)
    error = (gradient(model) - true).square().sum() / true.square().sum()
    sent = torch.tensor(state.bytes_sent)
    dist.all_reduce(sent, dist.ReduceOp.MAX, own)
    return int(sent), float(error)


def _project(tensors: dict[str, torch.Tensor], codec: str, ranks: int) -> tuple[int, float]:
    """The same two figures from really encoding every shard, with the error of one encoding."""
    sizes, lost, energy = [], 0.0, 0.0
    for owner, shard in enumerate(plan_shards({k: t.shape for k, t in tensors.items()}, ranks)):
        encoder = gw.Encoder(codec, seed=0, threads=1)
        pieces = {f"{piece.name}#{owner}": piece.of(tensors[piece.name]) for piece in shard}
        sizes.append(len(encoder.encode(pieces)) if pieces else 0)
        lost += encoder.stats.total.squared_error
        energy += encoder.stats.total.squared_input
    # A rank sends every other shard to its owner, and its own shard to every other rank.
    sent = sum(sizes) - max(sizes) + (ranks - 1) * (max(sizes) + _HEADERS)
    return sent if ranks > 1 else sizes[0], lost / energy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", action="store_true", help="ignore remembered results")
    fresh = parser.parse_args().fresh
    one_thread()
    print(hardware(), end="\n\n")

    jobs = [(CODEC, strategy, ranks) for ranks in REAL for strategy in ("gather", "sharded")]
    found = results(_measure, jobs, max(REAL), fresh)
    message = found[0][0]
    rows = [
        (ranks, *(cell for sent, error in pair for cell in (f"{sent:,}", sent / message, error)))
        for ranks, *pair in zip(REAL, found[::2], found[1::2], strict=True)
    ]
    figures = ("bytes", "messages", "error")
    print_table(("ranks", *(f"{s}: {f}" for s in ("gather", "sharded") for f in figures)), rows)

    gradient = corpus.load("lm_grad").values()
    tensors = {f"{number:x}": torch.from_numpy(array) for number, array in enumerate(gradient)}
    rows = []
    for codec in (CODEC, "lowrank(rank=4)", "topk(ratio=0.01) + affine(bits=8)"):
        message, error = _project(tensors, codec, 1)
        projected = (_project(tensors, codec, ranks) for ranks in PROJECTED)
        cells = (f"{sent / message:.2f} ({lost:.3f})" for sent, lost in projected)
        rows.append((f"`{codec}`", f"{message:,} ({error:.3f})", *cells))
    print_table(("codec", "one message, bytes", *(f"{ranks} ranks" for ranks in PROJECTED)), rows)


if __name__ == "__main__":
    main()

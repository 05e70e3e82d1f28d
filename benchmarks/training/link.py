"""Wall time to a fixed held-out loss over a slow link.

    python -m benchmarks.training.link

Needs Linux, root, `ip` and `tc`, and two idle cores. It makes two network namespaces of its own,
joins them by a veth pair shaped with tbf both ways, runs one rank in each, and removes them. Bytes
are the interface's own count. Evaluation is off the clock and off the count.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.timing import hardware, one_thread, print_table
from benchmarks.training.loss import DILOCO, EQUALIZED
from benchmarks.training.trainer import Run, Trainer

METHODS = {
    "dense DDP": Run("dense"),
    f"DDP, `{EQUALIZED}`": Run(EQUALIZED),
    "torch's fp16 hook": Run("fp16"),
    "torch's PowerSGD hook, rank 1": Run("powersgd:1"),
    "torch's PowerSGD hook, rank 4": Run("powersgd:4"),
    "DiLoCo, `budget(bits=0.5)`": DILOCO["`budget(bits=0.5)`"],
}
_INTERFACE = "wire"
_CHECK_EVERY, _ROWS = 10, 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=100, help="the link's rate each way")
    parser.add_argument("--loss", type=float, default=2.05, help="the held-out loss to reach")
    parser.add_argument("--width", type=int, default=Run.width, help="the model's width")
    parser.add_argument("--lr", type=float, default=Run.lr, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=225, help="for all methods together")
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="run the methods with any of these in their names"
    )
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [text for text in options.only or () if not any(text in m for m in METHODS)]:
        parser.error(f"no method has {unknown[0]} in its name, out of: {'; '.join(METHODS)}")
    if options.rank is not None:
        return _rank(options)
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc"))):
        parser.error("this needs Linux, root, and the commands ip and tc")
    print(f"{hardware()}, torch {torch.__version__}\n", flush=True)
    with _shaped_link(options.mbit) as spaces, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--store={folder}/store"]
        ranks = [
            subprocess.Popen(["ip", "netns", "exec", space, *command, f"--rank={rank}"])
            for rank, space in enumerate(spaces)
        ]
        try:
            if any(rank.wait(options.seconds + 60) for rank in ranks):
                sys.exit("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()


@contextmanager
def _shaped_link(mbit: int) -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    spaces = [f"gradwire-{os.getpid()}-{rank}" for rank in range(2)]
    # A millisecond's worth. A large burst would let small messages through at no cost in time.
    burst = max(125 * mbit, 3200)
    with ExitStack() as cleanup:
        for space in spaces:
            run(f"ip netns add {space}")
            cleanup.callback(run, f"ip netns delete {space}")
        run(
            f"ip -n {spaces[0]} link add {_INTERFACE} type veth peer {_INTERFACE} netns {spaces[1]}"
        )
        for host, space in enumerate(spaces, 1):
            run(f"ip -n {space} address add 10.0.0.{host}/24 dev {_INTERFACE}")
            run(f"ip -n {space} link set {_INTERFACE} up")
            run(f"ip -n {space} link set lo up")
            shaping = f"tbf rate {mbit}mbit burst {burst} latency 200ms"
            run(f"tc -n {space} qdisc add dev {_INTERFACE} root {shaping}")
        yield spaces


def _transmitted() -> int:
    lines = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(line[1].split()[8]) for line in lines if line[0].strip() == _INTERFACE)


def _rank(options: argparse.Namespace) -> None:
    deadline = time.monotonic() + options.seconds
    one_thread()
    os.environ["GLOO_SOCKET_IFNAME"] = _INTERFACE
    dist.init_process_group("gloo", f"file://{options.store}", rank=options.rank, world_size=2)
    rows, dense = [], math.nan
    for name, run in METHODS.items():
        if options.only and not any(text in name for text in options.only):
            continue
        run = replace(run, seed=options.seed, width=options.width, lr=options.lr)
        steps, seconds, sent, loss = _race(run, options.loss, deadline)
        reached = loss <= options.loss
        if run.codec == "dense" and reached:
            dense = seconds
        outcome = f"{seconds:.1f}" if reached else f"not reached: {loss:.3f} after {seconds:.1f}"
        sooner = dense / seconds if reached and not math.isnan(dense) else None
        rows.append((name, steps, 1000 * seconds / steps, sent / 1e6, outcome, sooner))
    if options.rank == 0:
        goal = f"seconds to a loss of {options.loss} at {options.mbit} Mbit/s"
        print_table(("method", "steps", "ms a step", "MB sent", goal, "times sooner"), rows)
    dist.destroy_process_group()


def _race(run: Run, goal: float, deadline: float) -> tuple[int, float, int, float]:
    """Steps, seconds, bytes and loss, on reaching the goal or running out of steps or time."""
    trainer, steps, seconds, sent = Trainer(run), 0, 0.0, 0
    while True:
        dist.barrier()
        before, start = _transmitted(), time.perf_counter()
        for _ in range(_CHECK_EVERY):
            trainer.step()
        seconds += time.perf_counter() - start
        sent += _transmitted() - before
        steps += _CHECK_EVERY
        loss, late = trainer.held_out_loss(_ROWS), torch.tensor(float(time.monotonic() > deadline))
        dist.all_reduce(late)
        if loss <= goal or steps >= run.steps or late:
            return steps, seconds, sent, loss


if __name__ == "__main__":
    main()

"""The link speed above which a codec costs more time than it saves, for two ranks and one thread.

python -m benchmarks.training.payoff

A step costs a rank one encode with feedback and two decodes. Times are CPU time, the median over
consecutive real gradients, and nothing is credited to overlap with the backward pass.
"""

import statistics
import time

import torch

import gradwire as gw
from benchmarks.timing import hardware, one_thread, print_table
from benchmarks.training import task

CODECS = (
    "budget(bits=0.5)",
    "budget(bits=0.5, effort=0)",
    "lowrank(rank=4)",
    "topk(ratio=0.01) + affine(bits=8)",
    "affine(bits=8)",
)
_WIDTHS, _STEPS = (task.WIDTH, 512), 7


def _gradients(width: int) -> list[dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    model, data, steps = task.LanguageModel(width), torch.Generator().manual_seed(0), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        model(task.training_rows(data)).backward()
        optimizer.step()
        steps.append({f"{n:x}": one.grad for n, one in enumerate(model.parameters())})
    return steps


def _cost(codec: str, steps: list[dict[str, torch.Tensor]]) -> tuple[float, float]:
    """Milliseconds a step, and the break-even rate in Mbit/s."""
    encoder, times = gw.Encoder(codec, seed=0, threads=1), []
    for tensors in steps:
        start = time.process_time()
        data = encoder.encode(tensors)
        for _ in range(2):
            gw.decode(data, like=tensors, dense=False, threads=1)
        times.append(time.process_time() - start)
    seconds, last = statistics.median(times), encoder.stats.last
    return 1000 * seconds, 8e-6 * (last.bytes_in - last.bytes_out) / seconds


def main() -> None:
    one_thread()
    print(hardware(), end="\n\n")
    models, header = [_gradients(width) for width in _WIDTHS], ["codec"]
    for steps in models:
        values = f"{sum(tensor.numel() for tensor in steps[0].values()) / 1e6:.2g}M"
        header += [f"{values} values: ms a step", f"{values}: pays below, Mbit/s"]
    rows = [(f"`{c}`", *(cell for steps in models for cell in _cost(c, steps))) for c in CODECS]
    print_table(header, rows)


if __name__ == "__main__":
    main()

"""Federated learning on unevenly split digits: accuracy against bytes sent, beside plain FedAvg.

Run it as `python -m benchmarks.federated`. The task is that of examples/flower_digits.py. Bytes are
those of Flower's whole serialized messages, its own envelopes and the metrics included.
"""

import argparse
import copy
import logging
import time
from pathlib import Path

import numpy as np
from flwr.serverapp.strategy import FedAvg
from matplotlib.figure import Figure

from benchmarks.timing import hardware, one_thread, print_table
from examples import flower_digits
from gradwire.flower import CompressedStrategy

_PLOT = Path(__file__).resolve().parents[1] / "docs/images/federated.png"
_TOPK = "topk(ratio=0.01) + affine(bits=8)"
_SETTINGS = {
    "FedAvg": None,
    "budget(bits=0.5)": {"codec": "budget(bits=0.5)"},
    "budget(bits=0.5), downlink budget(bits=1)": {
        "codec": "budget(bits=0.5)",
        "downlink": "budget(bits=1)",
    },
    "budget(bits=0.1)": {"codec": "budget(bits=0.1)"},
    _TOPK: {"codec": _TOPK},
    f"{_TOPK}, no feedback": {"codec": _TOPK, "error_feedback": False},
}


def serialized_size(message) -> int:
    """Flower sends a message as a tree of objects, each distinct one once."""
    # Serializing leaves views in an array, after which it can no longer be copied.
    sizes, waiting = {}, [copy.deepcopy(message)]
    while waiting:
        part = waiting.pop()
        sizes[part.object_id] = len(part.deflate())
        waiting += (part.children or {}).values()
    return sum(sizes.values())


class MeteredGrid(flower_digits.LocalGrid):
    def __init__(self) -> None:
        super().__init__(flower_digits.client, flower_digits.CLIENTS)
        self.up, self.down = [0], [0]

    def send_and_receive(self, messages, timeout=None):
        replies = super().send_and_receive(messages)
        if any(reply.has_error() for reply in replies):
            raise RuntimeError("a client failed, so its bytes would not be comparable")
        if replies:
            self.down.append(self.down[-1] + sum(map(serialized_size, messages)))
            self.up.append(self.up[-1] + sum(map(serialized_size, replies)))
        return replies


def train(options: dict | None, rounds: int, seed: int) -> np.ndarray:
    """Accuracy in percent, and bytes so far up and down, at the start and after each round."""
    strategy, grid = FedAvg(fraction_evaluate=0.0), MeteredGrid()
    if options:
        strategy = CompressedStrategy(strategy, seed=seed, **options)
    accuracy = flower_digits.run(strategy, grid, rounds, seed)
    return np.array([100 * np.array(accuracy), grid.up, grid.down])


def report(runs: dict[str, np.ndarray]) -> None:
    def spread(values: np.ndarray, sign: str = "") -> str:
        return f"{values.mean():{sign}.1f} ± {values.std(ddof=1):.1f}"

    dense, rows = runs["FedAvg"][..., -1], []
    for name, run in runs.items():
        last = run[..., -1]
        up, down = last[:, 1:].mean(0) / 1e6
        fewer = dense[:, 1:].mean(0) / last[:, 1:].mean(0)
        gain = spread(last[:, 0] - dense[:, 0], "+")
        rows.append([name, spread(last[:, 0]), gain, up, fewer[0], down, fewer[1]])
    header = ["codec", "accuracy, %", "against FedAvg", "MB up", "times fewer", "MB down"]
    print_table([*header, "times fewer"], rows)


def plot(runs: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        accuracy, up, down = run[..., 1:].transpose(1, 0, 2)
        # Dashed, since on the left it lies on the same codec's line.
        style = "--" if "downlink" in name else "-"
        for axes, sent in (left, up.mean(0) / 1e6), (right, (up + down).mean(0) / 1e6):
            label = name if axes is left else None
            (line,) = axes.plot(sent, accuracy.mean(0), style, label=label)
            axes.fill_between(
                sent, accuracy.min(0), accuracy.max(0), color=line.get_color(), alpha=0.15, lw=0
            )
    for axes, label in (left, "MB sent up"), (right, "MB sent up and down"):
        axes.set(xscale="log", xlabel=f"{label}, by all clients", ylim=(60, 100))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    left.set_ylabel("held-out accuracy, %")
    figure.suptitle("Digits on ten uneven clients: mean and range over seeds")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--plot", type=Path, default=_PLOT)
    given = parser.parse_args()
    one_thread()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    runs = {
        name: np.array([train(options, given.rounds, seed) for seed in range(3)])
        for name, options in _SETTINGS.items()
    }
    print(f"{hardware()}; {given.rounds} rounds, {time.process_time():.0f} s of CPU\n")
    report(runs)
    plot(runs, given.plot)


if __name__ == "__main__":
    main()

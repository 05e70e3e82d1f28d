"""The share of a training step that goes to checking that the ranks agree.

python -m benchmarks.training.agreement
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from benchmarks.timing import hardware, print_table
from benchmarks.training.ranks import results
from benchmarks.training.trainer import Run, Trainer
from gradwire.torch import DiLoCo, HookState
from gradwire.torch.link import Link
from gradwire.torch.shared_weights import SharedWeights

_STEPS = 100
_OUTER = {"outer_lr": 0.7, "outer_momentum": 0.3, "steps": _STEPS}
RUNS = {
    "DDP, `budget(bits=0.5, equalize=true)`": Run("budget(bits=0.5, equalize=true)", steps=_STEPS),
    "DDP, `topk(ratio=0.01)`": Run("topk(ratio=0.01)", steps=_STEPS),
    "DiLoCo, `budget(bits=0.5)`, every 10 steps": Run("budget(bits=0.5)", sync_every=10, **_OUTER),
    "DiLoCo, `budget(bits=0.5)`, every step": Run("budget(bits=0.5)", sync_every=1, **_OUTER),
}
# All the work of the check. Its eight bytes ride in a header that is sent anyway.
_PARTS = (Link, "begin"), (HookState, "_facts"), (DiLoCo, "_facts"), (SharedWeights, "facts")


def _measure(run: Run) -> tuple[float, float]:
    """Seconds a step: in all, and in the check."""
    trainer, spent = Trainer(run), []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    for _ in range(10):
        trainer.step()
    with ExitStack() as patches:
        for owner, name in _PARTS:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        start = time.perf_counter()
        for _ in range(_STEPS):
            trainer.step()
        return (time.perf_counter() - start) / _STEPS, sum(spent) / _STEPS


def main() -> None:
    print(hardware())
    measured = results(_measure, list(RUNS.values()), 2, fresh=True)
    rows = [
        [name, f"{1e3 * step:.1f}", f"{1e3 * check:.2f}", f"{check / step:.1%}"]
        for name, (step, check) in zip(RUNS, measured, strict=True)
    ]
    print_table(["run", "ms a step", "ms in the check", "share"], rows)


if __name__ == "__main__":
    main()

"""Learning curves: held-out loss against bytes sent."""

import sys
import time
from typing import Any

import torch.distributed as dist

from benchmarks.training.ranks import results
from benchmarks.training.trainer import Run, Trainer

_POINTS, _CURVE_ROWS, _FINAL_ROWS = 10, 96, 768


def curves(runs: list[Run], fresh: bool = False) -> list[dict[str, Any]]:
    """For each run its `points` (step, bytes, loss), and a `final` loss over more text."""
    found = {}
    for ranks in sorted({run.ranks for run in runs}):
        alike = [run for run in runs if run.ranks == ranks]
        found |= zip(alike, results(_train, alike, ranks, fresh), strict=True)
    return [found[run] for run in runs]


def _train(run: Run) -> dict[str, Any]:
    trainer, points, start = Trainer(run), [], time.process_time()
    for step in range(1, run.steps + 1):
        trainer.step()
        if step % (run.steps // _POINTS) == 0:
            points.append((step, trainer.bytes_sent, trainer.held_out_loss(_CURVE_ROWS)))
    trainer.finish()
    final = trainer.held_out_loss(_FINAL_ROWS)
    if dist.get_rank() == 0:
        spent = f"{trainer.bytes_sent:,} bytes, {time.process_time() - start:.0f} CPU s a rank"
        print(f"{run}: loss {final:.4f}, {spent}", file=sys.stderr, flush=True)
    return {"points": points, "final": final, "bytes": trainer.bytes_sent}

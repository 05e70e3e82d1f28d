"""DiLoCo's memory beyond the model, its gradients and its inner optimizer.

    python -m benchmarks.training.memory

It reads a rank's resident set from Linux, so whatever the allocator holds on to counts too.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.timing import hardware, print_table
from benchmarks.training.ranks import results
from gradwire.torch import DiLoCo

_LAYERS, _WIDTH = 32, 1024
_SYNC_EVERY, _INTERVALS = 4, 2


@dataclass(frozen=True)
class Mode:
    residual: str
    overlap: int


def _bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _copies(mode: Mode) -> tuple[float, float]:
    """The most after any step, and the most at any moment."""
    torch.manual_seed(dist.get_rank())
    model = torch.nn.ModuleList(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    size, before = sum(one.nbytes for one in model.parameters()), _bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    diloco = DiLoCo(model, optimizer, sync_every=_SYNC_EVERY, threads=1, **vars(mode))
    resident = 0
    for _ in range(_INTERVALS * _SYNC_EVERY + mode.overlap):
        diloco.step()
        resident = max(resident, _bytes("VmRSS"))
    diloco.sync()
    return (resident - before) / size, (_bytes("VmHWM") - before) / size


def main() -> None:
    print(f"{hardware()}, torch {torch.__version__}\n")
    modes = [Mode(residual, overlap) for residual in ("model", "buffer") for overlap in (0, 1)]
    # New processes for each, since freed memory would serve the next.
    rows = [(*vars(mode).values(), *results(_copies, [mode], 2, True)[0]) for mode in modes]
    print_table(("residual", "overlap", "copies between steps", "copies at the peak"), rows)


if __name__ == "__main__":
    main()

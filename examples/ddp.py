"""DistributedDataParallel at half a bit for each gradient value.

torchrun --standalone --nproc-per-node=2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

from gradwire.torch import compress_ddp

dist.init_process_group("gloo")
rank = dist.get_rank()

# Every rank learns the same function, from data of its own.
torch.manual_seed(0)
truth = torch.randn(64, 10)
torch.manual_seed(1 + rank)

network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 10))
model = nn.parallel.DistributedDataParallel(network)
state = compress_ddp(model, "budget(bits=0.5, equalize=true)")  # The one line that is new.
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

for step in range(61):
    x = torch.randn(128, 64)
    loss = nn.functional.cross_entropy(model(x), (x @ truth).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 20 == 0:
        print(f"step {step:2}  loss {loss.item():.3f}")

if rank == 0:
    print(f"sent {state.bytes_sent:,} bytes, {state.stats.total.ratio:.0f} times fewer than dense")
dist.destroy_process_group()

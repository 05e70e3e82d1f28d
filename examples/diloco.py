"""DiLoCo: ten local steps, then one exchange at half a bit for each parameter.

torchrun --standalone --nproc-per-node=2 examples/diloco.py
"""

import torch
import torch.distributed as dist
from torch import nn

from gradwire.torch import DiLoCo

STEPS = 200

dist.init_process_group("gloo")
rank = dist.get_rank()

# Every rank learns the same function, from data of its own.
torch.manual_seed(0)
truth = torch.randn(64, 10)
torch.manual_seed(1 + rank)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
diloco = DiLoCo(model, optimizer, "budget(bits=0.5)", sync_every=10, residual="model")

for step in range(STEPS):
    x = torch.randn(128, 64)
    loss = nn.functional.cross_entropy(model(x), (x @ truth).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    diloco.step()  # In place of optimizer.step().
    scheduler.step()
    if rank == 0 and step % 40 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")
diloco.sync()  # Takes in the last steps, and gives every rank the same weights.

if rank == 0:
    ratio = diloco.stats.total.ratio
    print(f"sent {diloco.bytes_sent:,} bytes, {ratio:.0f} times fewer than dense DiLoCo")
dist.destroy_process_group()

"""FSDP2 within each of two islands, and gradients at half a bit for each parameter between them.

torchrun --standalone --nproc-per-node=4 examples/fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gradwire.torch import compress_fsdp

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("across", "shard"))

# Every rank learns the same function, from data of its own.
torch.manual_seed(0)
truth = torch.randn(64, 10)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 10))
torch.manual_seed(1 + rank)

for module in model[0], model[2], model:
    fully_shard(module, mesh=mesh["shard"])  # Over one island, not over the whole mesh.
state = compress_fsdp(model, "budget(bits=0.5, equalize=true)", group=mesh.get_group("across"))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(31):
    x = torch.randn(128, 64)
    loss = nn.functional.cross_entropy(model(x), (x @ truth).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        print(f"step {step:2}  loss {loss.item():.3f}")

if rank == 0:
    print(f"sent {state.bytes_sent:,} bytes, {state.stats.total.ratio:.0f} times fewer than dense")
dist.destroy_process_group()

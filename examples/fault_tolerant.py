"""One island of a DiLoCo run that outlives any of its islands. Start a lighthouse, then this in
three terminals. Kill one, and start it again.

torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 2
python examples/fault_tolerant.py http://127.0.0.1:29510
"""

import argparse
import zlib
from datetime import timedelta

import torch
from torch import nn
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport

from gradwire.torch import DiLoCo

parser = argparse.ArgumentParser()
parser.add_argument("lighthouse")
parser.add_argument("--host", default="127.0.0.1", help="where the other islands reach this one")
parser.add_argument("--steps", type=int, default=20_000)
args = parser.parse_args()

store = TCPStore(args.host, 0, is_master=True, wait_for_workers=False)  # This island's own.
timeout = timedelta(seconds=60)
group = ProcessGroupGloo(timeout)
manager = Manager(
    group,
    load_state_dict=None,
    state_dict=None,
    min_replica_size=2,
    use_async_quorum=False,
    init_sync=False,
    quorum_timeout=timedelta(minutes=10),
    checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    rank=0,
    world_size=1,
    store_addr=args.host,
    store_port=store.port,
    hostname=args.host,
    lighthouse_addr=args.lighthouse,
)

# Every island learns the same function, from data of its own.
torch.manual_seed(0)
truth = torch.randn(64, 10)
torch.seed()

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
diloco = DiLoCo(model, optimizer, sync_every=10, residual="model", manager=manager)
print(f"joined at step {diloco.steps}")

while diloco.steps < args.steps:  # The islands' common count, which a late one takes over.
    x = torch.randn(128, 64)
    loss = nn.functional.cross_entropy(model(x), (x @ truth).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    if diloco.step() and diloco.steps % 50 == 0:
        print(f"step {diloco.steps}  islands {manager.num_participants()}  loss {loss.item():.3f}")
diloco.sync()

weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights {zlib.crc32(weights):08x}")
manager.shutdown()

"""Real torchft lighthouses and managers on loopback, and a small model for their islands."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

os.environ |= {"TORCHFT_USE_OTEL": "false", "GLOO_SOCKET_IFNAME": "lo"}

import torch
from torch import nn
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing import HTTPTransport as HTTPTransport
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer
from torchft.manager import WorldSizeMode as WorldSizeMode

from gradwire.torch import DiLoCo

HOST = "127.0.0.1"
TIMEOUT = timedelta(seconds=40)
TRUTH = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))


@contextmanager
def lighthouse(min_replicas):
    """It waits for every island that is alive, however busy the machine."""
    server = LighthouseServer(
        f"{HOST}:0",
        min_replicas,
        join_timeout_ms=60_000,
        quorum_tick_ms=20,
        heartbeat_timeout_ms=3000,
    )
    try:
        yield f"http://{HOST}:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


def new_store():
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Group(ProcessGroupGloo):
    """Calls `before` and `after` with what it sends in each exchange."""

    before = after = staticmethod(lambda sent: None)

    def alltoall_base(self, out, sent, *rest):
        self.before(sent)
        work = super().alltoall_base(out, sent, *rest)
        work.wait()
        self.after(sent)
        return work


def is_message(sent):
    """And no header, nor what the islands compare before an exchange."""
    return sent.dtype == torch.uint8 and bytes(sent[:1].tolist()) not in (b"{", b"")


@contextmanager
def managed(address, number, store=None, **options):
    store, group = store or new_store(), Group(TIMEOUT)
    defaults = {
        "min_replica_size": 1,
        "use_async_quorum": False,
        "rank": 0,
        "world_size": 1,
        "timeout": TIMEOUT,
        "quorum_timeout": TIMEOUT,
        "checkpoint_transport": PGTransport(group, TIMEOUT, torch.device("cpu")),
    }
    manager = Manager(
        group,
        None,
        None,
        store_addr=HOST,
        store_port=store.port,
        hostname=HOST,
        lighthouse_addr=address,
        replica_id=f"island{number}",
        **defaults | options,
    )
    manager.group = group
    try:
        yield manager
    finally:
        manager.shutdown()


def in_threads(count, island, min_replicas=None, **options):
    """What `island(number, manager)` gives for each."""

    def run(number):
        with managed(address, number, **options) as manager:
            return island(number, manager)

    with lighthouse(min_replicas or count) as address, ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def network(seed):
    """It has buffers and a frozen parameter, and differs with the seed."""
    model = nn.Sequential(
        nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32), nn.Linear(32, 8)
    )
    generator = torch.Generator().manual_seed(seed)
    for one in model.parameters():
        nn.init.normal_(one, std=0.2, generator=generator)
    model[4].bias.requires_grad_(False)
    return model


def wrap(model, manager, codec="topk(ratio=0.25)", **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return DiLoCo(model, optimizer, codec, manager=manager, **{"sync_every": 4} | options)


def loss_of(model, seed):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(model(x), x @ TRUTH)


def step(diloco, number):
    diloco.zero_grad()
    loss = loss_of(diloco.model, 1000 * number + diloco.steps)
    loss.backward()
    diloco.step()
    return loss.item()


def train(diloco, number, until):
    while diloco.steps < until:
        step(diloco, number)


def weights(model):
    return {name: one.numpy().tobytes() for name, one in model.state_dict().items()}

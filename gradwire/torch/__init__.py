"""Training with compressed gradients over `torch.distributed`.

state = gradwire.torch.compress_ddp(ddp_model, "budget(bits=0.5)")
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError("gradwire.torch needs PyTorch: run `pip install 'torch>=2.5'`") from None

from .checkpoint import Checkpoint
from .collectives import all_reduce
from .ddp import compress_ddp
from .device import DeviceEncoder
from .diloco import DiLoCo
from .fsdp import FSDPHookState, compress_fsdp
from .hook import HookState
from .shards import Piece, plan_shards

__all__ = [
    "Checkpoint",
    "DeviceEncoder",
    "DiLoCo",
    "FSDPHookState",
    "HookState",
    "Piece",
    "all_reduce",
    "compress_ddp",
    "compress_fsdp",
    "plan_shards",
]

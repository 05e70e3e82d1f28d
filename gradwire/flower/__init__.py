"""Compressed federated learning with Flower.

    client = ClientApp(mods=[compression_mod])
    strategy = CompressedStrategy(FedAvg(), "budget(bits=0.5)")

Neither the client's functions nor the wrapped strategy see anything but ordinary arrays.
With `NumPyClient`, the server's wrapper is `CompressedLegacyStrategy`.
"""

try:
    import flwr.serverapp.strategy  # noqa: F401
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "flwr":
        raise
    raise ImportError("gradwire.flower needs Flower: run `pip install 'flwr>=1.22'`") from None

from .choices import BUFFERS
from .legacy import CompressedLegacyStrategy
from .mod import compression_mod
from .strategy import CompressedStrategy, Traffic

__all__ = [
    "BUFFERS",
    "CompressedLegacyStrategy",
    "CompressedStrategy",
    "Traffic",
    "compression_mod",
]

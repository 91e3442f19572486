"""Networks that share one copy of their weights, under MegEngine Lite's names."""

from holdall.lite.config import IO, Config, LiteIOType, LiteTensorPhase, NetworkIO, Options
from holdall.lite.network import Network
from holdall.lite.runtime import Runtime
from holdall.lite.tensor import Layout, Tensor

__all__ = [
    "IO",
    "Config",
    "Layout",
    "LiteIOType",
    "LiteTensorPhase",
    "Network",
    "NetworkIO",
    "Options",
    "Runtime",
    "Tensor",
]

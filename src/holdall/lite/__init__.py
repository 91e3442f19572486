"""Networks that share one copy of their weights, under the names of MegEngine Lite's C++ and Python interfaces."""

from holdall.lite.config import IO, Config, LiteIOType, LiteTensorPhase, NetworkIO, Options
from holdall.lite.network import Network
from holdall.lite.pylite.collector import TensorBatchCollector
from holdall.lite.pylite.config import LiteConfig, LiteExtraConfig, LiteIO, LiteNetworkIO, LiteOptions
from holdall.lite.pylite.enums import LiteAlgoSelectStrategy, LiteBackend, LiteDataType, LiteDeviceType, LiteLogLevel
from holdall.lite.pylite.network import LiteNetwork, get_model_io_info
from holdall.lite.pylite.process import LiteGlobal, decryption_func, set_log_level, version
from holdall.lite.pylite.tensor import LiteLayout, LiteTensor, LiteTensorConcat, lite_dtype_2_numpy
from holdall.lite.runtime import Runtime
from holdall.lite.tensor import Layout, Tensor

__all__ = [
    "IO",
    "Config",
    "Layout",
    "LiteAlgoSelectStrategy",
    "LiteBackend",
    "LiteConfig",
    "LiteDataType",
    "LiteDeviceType",
    "LiteExtraConfig",
    "LiteGlobal",
    "LiteIO",
    "LiteIOType",
    "LiteLayout",
    "LiteLogLevel",
    "LiteNetwork",
    "LiteNetworkIO",
    "LiteOptions",
    "LiteTensor",
    "LiteTensorConcat",
    "LiteTensorPhase",
    "Network",
    "NetworkIO",
    "Options",
    "Runtime",
    "Tensor",
    "TensorBatchCollector",
    "decryption_func",
    "get_model_io_info",
    "lite_dtype_2_numpy",
    "set_log_level",
    "version",
]

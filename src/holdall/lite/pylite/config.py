"""What a `LiteNetwork` is told before it is loaded."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from holdall.base.errors import InputError
from holdall.lite.config import IO, Config, LiteIOType, NetworkIO, Options
from holdall.lite.pylite.enums import LiteBackend, LiteDeviceType
from holdall.lite.pylite.tensor import LiteLayout


def as_text(name: str | bytes) -> str:
    """A name, which Lite's callers also give as bytes."""
    return name.decode() if isinstance(name, bytes) else name


def refuse_encryption(name: str | bytes) -> NoReturn:
    raise InputError(f"Holdall has no encryption, such as {as_text(name)!r}; decrypt the model, and load its bytes")


@dataclass(slots=True)
class LiteOptions(Options):
    """The switches of `Options`, and those that only tune MegEngine, which are accepted and change nothing."""

    weight_preprocess: bool = False
    fuse_preprocess: bool = False
    var_sanity_check_first_run: bool = True
    no_profiling_on_shape_change: bool = False
    jit_level: int = 0
    comp_node_seq_record_level: int = 0
    async_exec_level: int = 1
    enable_nchw44: bool = False
    enable_nchw44_dot: bool = False
    enable_nchw88: bool = False
    enable_nhwcd4: bool = False
    enable_nchw4: bool = False
    enable_nchw32: bool = False
    enable_nchw64: bool = False


@dataclass(slots=True, init=False, kw_only=True)
class LiteConfig(Config):
    """A `Config` with Lite's further fields. A network refuses another device, and a `bare_model_cryption_name`.

    The input named by `discrete_input_name` is given as a tensor for each example. The other fields change nothing.
    """

    device_type: LiteDeviceType
    device_id: int
    bare_model_cryption_name: str | bytes
    discrete_input_name: str | bytes
    backend: LiteBackend
    has_compression: bool
    auto_optimize_inference: bool

    def __init__(
        self,
        device_type: LiteDeviceType = LiteDeviceType.LITE_CPU,
        option: LiteOptions | None = None,
        *,
        budget: int | str | None = None,
        spill: bool = True,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        Config.__init__(self, option or LiteOptions(), budget, spill, spill_dir)
        self.device_type, self.device_id, self.backend = device_type, 0, LiteBackend.LITE_DEFAULT
        self.bare_model_cryption_name = self.discrete_input_name = ""
        self.has_compression = self.auto_optimize_inference = False


@dataclass(slots=True)
class LiteExtraConfig:
    """Whether to ignore the configuration that is packed into a model. ONNX and .hold files have none."""

    disable_model_config: bool = False


class LiteIO(IO):
    """An `IO` that can be a dictionary's key. On the CPU, `is_host` changes nothing."""

    def __init__(
        self,
        name: str | bytes,
        is_host: bool = True,
        io_type: LiteIOType = LiteIOType.LITE_IO_VALUE,
        layout: LiteLayout | None = None,
    ) -> None:
        super().__init__(as_text(name), io_type=io_type, config_layout=layout or LiteLayout())
        self.is_host = is_host

    def __hash__(self) -> int:
        return hash(self.name)


class _CountedIO(NetworkIO):
    input_size = property(lambda self: len(self.inputs))
    output_size = property(lambda self: len(self.outputs))


class LiteNetworkIO:
    """The inputs and outputs that a network is configured with, each a `LiteIO` or a list of its arguments."""

    def __init__(self, inputs: Sequence[Any] | None = None, outputs: Sequence[Any] | None = None) -> None:
        self.inputs, self.outputs = [*map(_as_io, inputs or ())], [*map(_as_io, outputs or ())]

    def add_input(self, obj: LiteIO | str, *fields: Any, **named: Any) -> None:
        """Adds a `LiteIO`, or one that is made of these arguments."""
        self.inputs.append(obj if isinstance(obj, LiteIO) else LiteIO(obj, *fields, **named))

    def add_output(self, obj: LiteIO | str, *fields: Any, **named: Any) -> None:
        """Adds a `LiteIO`, or one that is made of these arguments."""
        self.outputs.append(obj if isinstance(obj, LiteIO) else LiteIO(obj, *fields, **named))

    def _create_network_io(self) -> NetworkIO:
        """The form that `Network` takes. Lite's callers know it by this name, and read its two sizes."""
        return _CountedIO([*self.inputs], [*self.outputs])

    def __repr__(self) -> str:
        return f"LiteNetworkIO(inputs={self.inputs}, outputs={self.outputs})"


def _as_io(given: Any) -> LiteIO:
    if not isinstance(given, LiteIO | list | tuple):
        raise InputError(f"a LiteNetworkIO lists LiteIOs, or lists of their arguments, but got {given!r}")
    return given if isinstance(given, LiteIO) else LiteIO(*given)

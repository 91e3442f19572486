"""A stand-in for ONNX Runtime's inference API: `import holdall.ort as ort`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from holdall.api.compiled import Compiled, run_into
from holdall.api.serving import ModelLike, budget_or_default, opened
from holdall.base.errors import InputError, StateError
from holdall.base.settings import single
from holdall.ir.types import Array, TensorType
from holdall.ort.binding import IOBinding
from holdall.ort.values import OrtValue, type_name
from holdall.runtime import Options

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

__version__ = "1.32.0"  # Of the ONNX Runtime that this is tested against, since callers compare it.

_PROVIDER = "CPUExecutionProvider"
_Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's levels of graph optimization, which are accepted and have no effect."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's sequential and parallel modes, which are accepted and have no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """A session's settings, with the `budget`, `spill` and `spill_dir` of `holdall.compile`, and its `threads` as
    `intra_op_num_threads`.

    With no budget, a session takes `$HOLDALL_BUDGET`. Without `enable_cpu_mem_arena`, the arena is freed after each
    run. The rest tune ONNX Runtime, and change nothing.
    """

    budget: int | str | None = None
    spill: bool = True
    spill_dir: str | os.PathLike[str] | None = None
    intra_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    inter_op_num_threads: int = 0
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry for `get_session_config_entry`. It has no other effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """What `add_session_config_entry` was given for this key."""
        if key not in self._entries:
            raise InputError(f"the options have no entry {key!r}; add it with add_session_config_entry")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """A run's settings. With `terminate` a run is refused, but one that has started goes on to its end."""

    terminate: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Accepts an entry, as ONNX Runtime does. It has no effect."""
        self._entries[key] = value


class NodeArg(NamedTuple):
    """An input or output, with a type such as `tensor(float)`."""

    name: str
    type: str
    shape: list[int | str]


class ModelMetadata(NamedTuple):
    """What the model's file says about itself."""

    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0


class InferenceSession:
    """A compiled model that any thread may `run`, one at a time. It runs on the CPU, whatever providers are named."""

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model = model = opened(path_or_bytes)
        # Callers that import ONNX Runtime too may pass its options, which have no budget.
        ours = options if isinstance(options, SessionOptions) else SessionOptions()
        threads = single("intra_op_num_threads", options.intra_op_num_threads) or None
        settings = Options(budget_or_default(ours.budget), threads, ours.spill, ours.spill_dir)
        self._compiled = Compiled(model, settings)
        self._keeps_arena = options.enable_cpu_mem_arena
        self._inputs, self._outputs = model.inputs, model.outputs
        self.set_providers(providers, provider_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """Runs the model, and returns the named outputs, or all of them."""
        names = output_names or list(self._outputs)
        if isinstance(names, str) or not all(name in self._outputs for name in names):
            raise InputError(f"output_names is None or a list out of {list(self._outputs)}, but got {output_names!r}")
        results = self._run(input_feed, {}, run_options)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Does as `run` does, and returns each output as an `OrtValue`."""
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def io_binding(self) -> IOBinding:
        """A new binding for this session, with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs the model on the bound inputs as they are now, and writes the bound outputs."""
        if not isinstance(iobinding, IOBinding):
            raise InputError(f"run_with_iobinding takes what io_binding() gives, but got a {type(iobinding).__name__}")
        iobinding._run(lambda feed, into: self._run(feed, into, run_options))

    def _run(
        self, feed: Mapping[str, Any], into: Mapping[str, Array], run_options: RunOptions | None
    ) -> dict[str, Array]:
        if run_options is not None and run_options.terminate:
            raise StateError("the run was refused because run_options.terminate is set")
        try:
            return run_into(self._compiled, feed, into)
        finally:
            if not self._keeps_arena:
                self._compiled._session.free_arena()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs, in the model's order. A symbolic size is a string."""
        return _arguments(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return _arguments(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have an initializer, which `run` uses unless they are fed."""
        return _arguments(self._model.source.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about itself. A .hold file keeps only the custom metadata."""
        original = self._model.source.original
        custom = dict(original.metadata if original else self._model.metadata)
        return ModelMetadata(custom, *(original.header() if original else ()))

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with. Changing them now has no effect."""
        return self._options

    def get_providers(self) -> list[str]:
        """The CPU's provider, whichever were named."""
        return get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider. The CPU's has none."""
        return {_PROVIDER: {}}

    def set_providers(
        self, providers: _Providers = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Warns of each provider that is not the CPU, as ONNX Runtime does of those that it lacks."""
        for provider in providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != _PROVIDER:
                warnings.warn(f"Holdall has no provider {name!r}, and runs on {_PROVIDER}", stacklevel=2)


def _arguments(types: Mapping[str, TensorType]) -> list[NodeArg]:
    return [NodeArg(name, type_name(dtype), list(shape)) for name, (dtype, shape) in types.items()]


def get_available_providers() -> list[str]:
    """The CPU's provider, which is the only one."""
    return [_PROVIDER]


def get_device() -> str:
    """The device that models run on, which is always "CPU"."""
    return "CPU"


def disable_telemetry_events() -> None:
    """Does nothing, since Holdall has no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """Does nothing, since Holdall logs nothing at any severity."""

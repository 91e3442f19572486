"""`Network`: a model, with tensors to fill and to read."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from holdall import runtime
from holdall.api.model import Model, compile_session, transformed
from holdall.api.serving import ModelLike, budget_or_default, opened
from holdall.base.errors import InputError, StateError
from holdall.base.settings import plain_settings
from holdall.ir.types import TensorType, show_shape
from holdall.lite.config import IO, Config, LiteIOType, LiteTensorPhase, NetworkIO
from holdall.lite.tensor import Layout, Tensor
from holdall.lite.worker import Worker
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes


class Port(NamedTuple):
    """An input or output of a network: its configuration and its tensor."""

    io: IO
    tensor: Tensor


Callback: TypeAlias = Callable[[dict[str, Port]], object]


class Loaded(NamedTuple):
    """What a network has once it is loaded."""

    model: Model
    session: runtime.Session
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Network:
    """A model that runs on its own thread: fill the inputs, call `forward` and `wait`, and read the outputs.

    It takes a `Config` and a `NetworkIO`, in either order, and keeps copies of them. One thread uses it at a time.
    """

    _tensor_type = Tensor

    def __init__(self, config: Config | NetworkIO | None = None, io: NetworkIO | Config | None = None) -> None:
        if isinstance(config, NetworkIO) or isinstance(io, Config):
            config, io = io, config
        if not isinstance(config, Config | None) or not isinstance(io, NetworkIO | None):
            raise InputError(f"a Network takes a Config and a NetworkIO, but got {config!r} and {io!r}")
        self._config, self._io = copy.deepcopy(config or Config()), copy.deepcopy(io or NetworkIO())
        self._threads: int | None = None
        self._arena, self._worker = Arena(), Worker()
        self._only_configured = self._must_finish = False
        self._state: Loaded | None = None
        self._fixed_shapes: Shapes | None = None
        self._on_start: Callback | None = None
        self._on_finish: Callback | None = None
        self._on_written: Callable[[], object] | None = None

    def load_model(self, source: ModelLike) -> None:
        """Loads a model from the path of an ONNX or .hold file, its bytes, a binary file, or a `holdall.Model`."""
        self._require_unloaded("load_model")
        self._state = self._open(opened(source), None)

    def compute_only_configured_output(self) -> None:
        """Leaves out the outputs that the `NetworkIO` does not list, and the work that only they need."""
        self._require_unloaded("compute_only_configured_output")
        if not self._io.outputs:
            raise InputError("compute_only_configured_output needs a NetworkIO that lists an output")
        self._only_configured = True

    def get_all_input_name(self) -> list[str]:
        """The names of the inputs, in the order of their indices, which is the model's."""
        return list(self._loaded.inputs)

    def get_all_output_name(self) -> list[str]:
        """The names of the outputs, in the order of their indices, which is the model's."""
        return list(self._loaded.outputs)

    def get_input_name(self, index: int) -> str:
        """The name of the input at this index."""
        return _name_at(self.get_all_input_name(), index, "input")

    def get_output_name(self, index: int) -> str:
        """The name of the output at this index."""
        return _name_at(self.get_all_output_name(), index, "output")

    def get_input_tensor(self, index: int) -> Tensor:
        """The tensor to fill before `forward`. It lasts as long as the network."""
        return self._loaded.inputs[self.get_input_name(index)].tensor

    def get_output_tensor(self, index: int) -> Tensor:
        """The tensor to read after `wait`. It lasts as long as the network."""
        return self._loaded.outputs[self.get_output_name(index)].tensor

    def get_io_tensor(self, name: str, phase: LiteTensorPhase = LiteTensorPhase.LITE_IO) -> Tensor:
        """The tensor of the input or output with this name. Inputs are searched first."""
        inputs = {} if phase == LiteTensorPhase.LITE_OUTPUT else self._loaded.inputs
        outputs = {} if phase == LiteTensorPhase.LITE_INPUT else self._loaded.outputs
        if not (port := inputs.get(name) or outputs.get(name)):
            raise InputError(f"no tensor is named {name!r}; there are {_listed([*inputs, *outputs])}")
        return port.tensor

    def set_start_callback(self, callback: Callback | None) -> Network:
        """Sets what `forward` first calls with the inputs: a dictionary from each name to its `IO` and `Tensor`."""
        self._on_start = _checked_callback(callback)
        return self

    def set_finish_callback(self, callback: Callback | None) -> Network:
        """Sets what gets the outputs of each run that succeeds: in `wait`, or after the async callback."""
        self._on_finish = _checked_callback(callback)
        return self

    def set_async_callback(self, callback: Callable[[], object] | None) -> Network:
        """Sets what is called on the network's thread once all outputs are written."""
        if callback is not None and self._worker.in_place:
            raise StateError("a network in inplace mode has no thread for an async callback; use set_finish_callback")
        self._on_written = _checked_callback(callback)
        return self

    def forward(self) -> None:
        """Starts a run, once the one before has ended, and returns. An error in the run comes out of `wait`."""
        loaded = self._loaded
        self._worker.settle()
        if self._on_start:
            self._on_start(dict(loaded.inputs))
        self._must_finish = self._on_written is None
        self._worker.start(partial(self._run, loaded, self._on_written))

    def wait(self) -> None:
        """Returns when the last run has ended, or raises its error. The network stays usable."""
        loaded = self._loaded
        self._worker.wait()
        if self._must_finish:
            self._must_finish = False
            self._finish(loaded)

    @property
    def _loaded(self) -> Loaded:
        if self._state is None:
            raise StateError("the network has no model; call load_model or Runtime.shared_weight_with_network first")
        return self._state

    def _require_unloaded(self, action: str) -> None:
        if self._state is not None:
            raise StateError(f"{action} is for a network that has no model yet; make a new Network")

    def _open(self, model: Model, source: Loaded | None) -> Loaded:
        config, options = self._config, self._config.options
        if options.force_output_dynamic_alloc and options.force_output_use_user_specified_memory:
            raise InputError("the two force_output options exclude each other; set only one")
        inputs = self._ports(model.inputs, self._io.inputs, "input")
        outputs = self._ports(model.outputs, self._io.outputs, "output")
        if self._only_configured:
            outputs = {name: port for name, port in outputs.items() if port.io in self._io.outputs}
        names = list(outputs)
        budget = budget_or_default(config.budget)
        settings = runtime.Options(budget, self._threads, config.spill, config.spill_dir, options.graph_opt_level > 0)
        like = source.session if source and list(source.outputs) == names else None
        session = compile_session(_with_outputs(model, names), settings, like, self._arena)
        loaded = Loaded(model, session, inputs, outputs)
        if self._io.inputs and all(port.tensor._layout._shape is not None for port in inputs.values()):
            self._lay_out_outputs(loaded)
        return loaded

    def _ports(self, types: Mapping[str, TensorType], listed: Sequence[IO], kind: str) -> dict[str, Port]:
        configured, ports = {io.name: io for io in listed}, {}
        if unknown := [name for name in configured if name not in types]:
            raise InputError(f"the model has no {kind} {_listed(unknown)}; it has {_listed(list(types))}")
        for name, declared in types.items():
            io = configured.get(name) or IO(name)
            tensor = self._tensor_type(Layout(fixed_shape(declared), declared.dtype))
            if io.config_layout._shape is not None:
                tensor.set_layout(io.config_layout)
            tensor._label, tensor._settle = f"{kind} {name!r}", self._worker.settle
            ports[name] = Port(io, tensor)
        return ports

    def _lay_out_outputs(self, loaded: Loaded) -> bool:
        """Plans for the inputs' layouts. The memory of outputs that no longer fit goes before the run takes any.

        False for a run in stages, which alone can tell the shapes of its outputs.
        """
        options = self._config.options
        shapes = input_shapes(loaded)
        for name, fixed in (self._fixed_shapes or {}).items():
            if shapes[name] != fixed:
                raise InputError(
                    f"const_shape has fixed input {name!r} at {show_shape(fixed)}, but it is "
                    f"{show_shape(shapes[name])}; use another network for that shape, or leave const_shape off"
                )
        known = loaded.session.output_shapes(shapes)
        for name, shape in known.items():
            self._lay_out_output(loaded, name, shape)
        if options.const_shape:
            self._fixed_shapes = shapes
        return bool(known)

    def _lay_out_output(self, loaded: Loaded, name: str, shape: tuple[int, ...]) -> None:
        tensor, layout = loaded.outputs[name].tensor, Layout(shape, loaded.model.outputs[name].dtype)
        is_fixed = tensor._is_borrowed and self._config.options.force_output_use_user_specified_memory
        if is_fixed and layout != tensor._layout:
            raise InputError(f"output {name!r} is {layout}, but shares a {tensor._layout}; share one that fits")
        tensor._lay_out(layout)

    def _run(self, loaded: Loaded, on_written: Callable[[], object] | None) -> None:
        options = self._config.options
        is_laid_out = self._lay_out_outputs(loaded)
        if options.fake_next_exec:
            options.fake_next_exec = False
        else:
            self._compute(loaded, is_laid_out)
        if on_written:
            on_written()
            self._finish(loaded)

    def _compute(self, loaded: Loaded, is_laid_out: bool) -> None:
        options, targets = self._config.options, {}
        for name, (io, tensor) in loaded.outputs.items():
            if io.io_type == LiteIOType.LITE_IO_SHAPE:
                continue
            is_stale = not (is_laid_out or tensor._is_borrowed)
            if options.force_output_dynamic_alloc or is_stale or not tensor._is_writable():
                tensor._array, tensor._is_borrowed = None, False
            if options.force_output_use_user_specified_memory and not tensor._is_borrowed:
                raise StateError(f"output {name!r} has no memory; give it a writable array with set_data_by_share")
            if is_laid_out:
                targets[name] = tensor._memory()
        try:
            results = loaded.session.run({name: port.tensor._memory() for name, port in loaded.inputs.items()}, targets)
        finally:
            if options.force_dynamic_alloc:
                loaded.session.free_arena()
        for name, (io, tensor) in loaded.outputs.items():
            if not is_laid_out:
                self._lay_out_output(loaded, name, results[name].shape)
            if io.io_type == LiteIOType.LITE_IO_SHAPE:
                continue
            if tensor._array is None and results[name].dtype == tensor._layout.dtype:
                tensor._array = results[name]
            elif results[name] is not tensor._array:
                with np.errstate(over="ignore"):
                    tensor._memory()[...] = results[name]

    def _finish(self, loaded: Loaded) -> None:
        if self._on_finish:
            self._on_finish(dict(loaded.outputs))


def _with_outputs(model: Model, names: Sequence[str]) -> Model:
    if len(names) == len(model.outputs):
        return model
    return transformed(model, lambda graph: replace(graph, outputs={x: graph.outputs[x] for x in names}).pruned())


def fixed_shape(declared: TensorType) -> list[int] | None:
    """The sizes of an input or output, or None if any is symbolic."""
    sizes = [size for size in declared.shape if isinstance(size, int)]
    return sizes if len(sizes) == len(declared.shape) else None


def input_shapes(loaded: Loaded) -> Shapes:
    return {name: _input_shape(port.tensor) for name, port in loaded.inputs.items()}


def _input_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor._layout._shape is None:
        raise InputError(f"{tensor._label} has symbolic sizes and no data; call set_data_by_copy or set_layout first")
    return tensor._layout.shapes


@plain_settings
def _name_at(names: Sequence[str], index: int, kind: str) -> str:
    if not hasattr(index, "__index__") or not 0 <= index < len(names):
        raise InputError(f"there is no {kind} {index!r}; the {len(names)} {kind}s are {_listed(names)}, from 0 on")
    return names[operator.index(index)]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _checked_callback(callback: Callable[..., object] | None) -> Callable[..., object] | None:
    if callback is not None and not callable(callback):
        raise InputError(f"a callback is a function or None, but got {callback!r}")
    return callback

"""`LiteNetwork`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeAlias, cast

from holdall.api.model import Model
from holdall.api.plan import public_plan
from holdall.api.serving import ModelLike, opened
from holdall.base.errors import InputError
from holdall.lite.config import LiteTensorPhase
from holdall.lite.network import Callback, Loaded, Network, Port, fixed_shape, input_shapes
from holdall.lite.pylite.config import LiteConfig, LiteExtraConfig, LiteIO, LiteNetworkIO, as_text, refuse_encryption
from holdall.lite.pylite.enums import require_cpu
from holdall.lite.pylite.records import Path, Records, make_folder
from holdall.lite.pylite.tensor import LiteLayout, LiteTensor, LiteTensorConcat
from holdall.lite.runtime import Runtime

LiteCallback: TypeAlias = Callable[[dict[LiteIO, LiteTensor]], object]


def _label(name: str, meaning: str) -> property:
    def set_label(network: LiteNetwork, number: int) -> None:
        network._require_unloaded(f"setting {name}")
        network._labels[name] = number

    return property(lambda network: network._labels[name], set_label, doc=meaning)


class LiteNetwork(Network):
    """A `Network` that is made from a `LiteConfig` and a `LiteNetworkIO`, with `Runtime`'s functions as methods.

    As in Lite, it computes on one thread unless `threads_number` is set.
    """

    _tensor_type = LiteTensor
    device_id = _label("device_id", "A label, which can be set before loading.")
    stream_id = _label("stream_id", "A label, which can be set before loading.")

    def __init__(self, config: LiteConfig | None = None, io: LiteNetworkIO | None = None) -> None:
        self.config, self.network_io = config or LiteConfig(), io or LiteNetworkIO()
        if not isinstance(self.config, LiteConfig) or not isinstance(self.network_io, LiteNetworkIO):
            raise InputError(f"a LiteNetwork takes a LiteConfig and a LiteNetworkIO, but got {config!r} and {io!r}")
        require_cpu(self.config.device_type)
        if self.config.bare_model_cryption_name:
            refuse_encryption(self.config.bare_model_cryption_name)
        super().__init__(self.config, self.network_io._create_network_io())
        self._threads, self._records = 1, Records()
        self._labels = {"device_id": self.config.device_id, "stream_id": 0}
        self._discrete_name = as_text(self.config.discrete_input_name)
        self._examples: list[LiteTensor] = []

    def load(self, file: ModelLike) -> None:
        """Loads an ONNX or .hold model, as `load_model` does. MegEngine's own files are refused."""
        self.load_model(file)

    def share_weights_with(self, src_network: Network) -> None:
        """Takes the place of `load`, with the weights of a loaded network."""
        Runtime.shared_weight_with_network(self, src_network)

    def share_runtime_memroy(self, src_network: Network) -> None:
        """Takes another network's arena, before loading, so that only one runs at a time. The spelling is Lite's."""
        Runtime.share_runtime_memory_with(self, src_network)

    threads_number = property(
        Runtime.get_cpu_threads_number,
        Runtime.set_cpu_threads_number,
        doc="How many threads compute, which can be set before loading. It changes no bit of an output.",
    )

    def enable_cpu_inplace_mode(self) -> None:
        """Makes `forward` compute on the calling thread. It comes before loading."""
        Runtime.set_cpu_inplace_mode(self)

    def is_cpu_inplace_mode(self) -> bool:
        """Whether `enable_cpu_inplace_mode` was called."""
        return Runtime.is_cpu_inplace_mode(self)

    def get_io_tensor(self, name: str | bytes, phase: LiteTensorPhase = LiteTensorPhase.LITE_IO) -> LiteTensor:
        """The tensor of the input or output with this name. Inputs are searched first."""
        return cast(LiteTensor, super().get_io_tensor(as_text(name), phase))

    def get_discrete_tensor(
        self, name: str | bytes, n_idx: int, phase: LiteTensorPhase = LiteTensorPhase.LITE_INPUT
    ) -> LiteTensor:
        """The tensor of one example of the config's discrete input. `forward` joins them into the batch."""
        self.get_io_tensor(name, phase)
        if as_text(name) != self._discrete_name:
            raise InputError(f"{name!r} is not the config's discrete_input_name; use get_io_tensor")
        if n_idx not in range(len(self._examples)):
            raise InputError(f"input {name!r} has {len(self._examples)} examples, from 0 on, and no {n_idx!r}")
        return self._examples[n_idx]

    def forward(self) -> None:
        """Starts a run, once the one before has ended, and returns. An error in the run comes out of `wait`."""
        if self._examples:
            self.get_io_tensor(self._discrete_name).share_memory_with(LiteTensorConcat(self._examples, 0))
        super().forward()

    def async_with_callback(self, async_callback: Callable[[], object] | None) -> None:
        """Sets what is called on the network's thread once all outputs are written."""
        self.set_async_callback(async_callback)

    def set_start_callback(self, start_callback: LiteCallback | None) -> Network:  # type: ignore[override]
        """Sets what `forward` first calls with the inputs: a dictionary from each `LiteIO` to its tensor."""
        return super().set_start_callback(_by_io(start_callback))

    def set_finish_callback(self, finish_callback: LiteCallback | None) -> Network:  # type: ignore[override]
        """Sets what gets the outputs of each run that succeeds, in such a dictionary."""
        return super().set_finish_callback(_by_io(finish_callback))

    def enable_profile_performance(self, profile_file: Path) -> None:
        """Has each run write its kernel calls and their times to this file, as a JSON trace for Perfetto."""
        self._records.profile_file = profile_file

    def io_txt_dump(self, txt_file: Path) -> None:
        """Starts this file, to which each run adds the layout and a summary of each input and output."""
        self._records.start_text(txt_file)

    def io_bin_dump(self, bin_dir: Path) -> None:
        """Has each run write its inputs and outputs into this folder, as `run-0.npz` and so on."""
        self._records.array_folder = make_folder(bin_dir)

    def get_static_memory_alloc_info(self, log_dir: Path = "logs/test") -> None:
        """Writes the page of the plan for the inputs' layouts into this folder, as `plan.html`."""
        self._worker.settle()
        plan = public_plan(self._loaded.session.plan(input_shapes(self._loaded)))
        plan.save_html(os.path.join(make_folder(log_dir), "plan.html"))

    def dump_layout_transform_model(self, model_file: Path) -> None:
        """Writes the model as `Model.save` does. Layouts are chosen in each plan, so it needs no transform."""
        self._loaded.model.save(model_file)

    def enable_global_layout_transform(self) -> None:
        """Does nothing: it only tunes MegEngine."""

    def set_network_algo_workspace_limit(self, size_limit: int) -> None:
        """Does nothing: it only tunes MegEngine. The config's `budget` limits all memory."""

    def set_network_algo_policy(
        self, policy: int, shared_batch_size: int = 0, binary_equal_between_batch: bool = False
    ) -> None:
        """Does nothing: it only tunes MegEngine."""

    def extra_configure(self, extra_config: LiteExtraConfig) -> None:
        """Does nothing: it concerns only MegEngine's packed models."""

    def use_tensorrt(self) -> None:
        """Refuses, since there is no device but the CPU."""
        raise InputError("Holdall has no TensorRT, and no device but the CPU; leave out use_tensorrt")

    def _open(self, model: Model, source: Loaded | None) -> Loaded:
        loaded = super()._open(model, source)
        if name := self._discrete_name:
            if name not in loaded.inputs:
                raise InputError(f"discrete_input_name is {name!r}, but the inputs are {list(loaded.inputs)}")
            if not (batch := loaded.inputs[name].tensor.layout).ndim:
                raise InputError(f"the discrete input {name!r} needs a number of examples; give its LiteIO a layout")
            self._examples = [
                LiteTensor(shapes=[1, *batch.shapes[1:]], dtype=batch.dtype) for _ in range(batch.shapes[0])
            ]
        return loaded

    def _compute(self, loaded: Loaded, is_laid_out: bool) -> None:
        with self._records.of_run(loaded):
            super()._compute(loaded, is_laid_out)


def _by_io(callback: LiteCallback | None) -> Callback | None:
    if not callable(callback):
        return callback

    def call(ports: dict[str, Port]) -> object:
        tensors: dict[LiteIO, Any] = {
            io if isinstance(io, LiteIO) else LiteIO(io.name, layout=tensor.layout): tensor
            for io, tensor in ports.values()
        }
        return callback(tensors)

    return call


def get_model_io_info(model_path: ModelLike, config: LiteConfig | None = None) -> LiteNetworkIO:
    """A model's inputs and outputs, read without compiling it. One with symbolic sizes has a layout with no shape."""
    model = opened(model_path)
    inputs, outputs = (
        [LiteIO(name, layout=LiteLayout(fixed_shape(each), each.dtype)) for name, each in types.items()]
        for types in (model.inputs, model.outputs)
    )
    return LiteNetworkIO(inputs, outputs)

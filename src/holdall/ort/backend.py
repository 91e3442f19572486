"""ONNX's backend interface, as in `onnxruntime.backend`: what the standard's test suite drives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from holdall.base.errors import InputError
from holdall.ir.types import Array
from holdall.ort import InferenceSession, SessionOptions

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["prepare", "run_model", "supports_device"]

_Inputs = Mapping[str, Any] | Sequence[Any] | Array


class PreparedModel:
    """A compiled model, as `prepare` gives it."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: _Inputs) -> list[Array]:
        """Returns every output, for inputs by name, a list of them in order, or the only one."""
        if isinstance(inputs, Mapping):
            return self._session.run(None, inputs)
        names = [each.name for each in self._session.get_inputs()]
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(listed) != len(names):
            raise InputError(f"the model has {len(names)} input(s), {names}, but got {len(listed)}")
        return self._session.run(None, dict(zip(names, listed, strict=True)))


def supports_device(device: str) -> bool:
    """Whether models can run on a device, which is so only for the CPU."""
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    """Compiles a model. `options` are those of `SessionOptions`, and the suite's tolerances, which are ignored."""
    if not supports_device(device):
        raise InputError(f"Holdall runs on the device 'CPU', not {device!r}")
    settings = SessionOptions(**{key: value for key, value in options.items() if key not in ("rtol", "atol")})
    return PreparedModel(InferenceSession(model.SerializeToString(), settings))


def run_model(model: ModelProto, inputs: _Inputs, device: str = "CPU", **options: Any) -> list[Array]:
    """Prepares the model, and runs it once."""
    return prepare(model, device, **options).run(inputs)

"""`IOBinding`: the memory that a session's runs read and write, named before they start."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from holdall.api.serving import array_at
from holdall.base.errors import InputError, StateError
from holdall.ir.types import Array
from holdall.ort.values import OrtValue, checked_layout, require_cpu, shown


class IOBinding:
    """The inputs and outputs for a session's `run_with_iobinding`. Nothing is copied when it is bound.

    Memory that is bound by its address is the caller's, who keeps it alive for as long as it stays bound.
    """

    def __init__(self, session: Any) -> None:
        self._input_names = [each.name for each in session.get_inputs() + session.get_overridable_initializers()]
        self._output_names = [each.name for each in session.get_outputs()]
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array | None] = {}  # None for one that each run allocates.
        self._results: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an input to an array, so that later edits of the array reach the next run."""
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an input to a value."""
        self._inputs[_checked_name(name, self._input_names, "input")] = _array_of(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to the memory at an address. The element type is NumPy's, or its number in ONNX."""
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, *checked_layout(shape, element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to a value, which must have its shape and type."""
        self._bind_output(name, _array_of(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to the memory at an address, or with none, to new memory at each run."""
        require_cpu(device_type)
        array = None if buffer_ptr is None else array_at(buffer_ptr, *checked_layout(shape, element_type))
        self._bind_output(name, array)

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs, in the order in which they were first bound."""
        if absent := [name for name in self._outputs if name not in self._results]:
            raise StateError(f"output {absent[0]!r} has no value yet; call run_with_iobinding first")
        return [OrtValue(self._results[name]) for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Array]:
        """A copy of each of `get_outputs`, as an array."""
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbinds every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbinds every output."""
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing, since there is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """Does nothing, since a run has written its outputs when it returns."""

    def _bind_output(self, name: str, array: Array | None) -> None:
        _checked_name(name, self._output_names, "output")
        if array is not None and not array.flags.writeable:
            raise InputError(f"output {name!r} cannot be bound to a read-only array")
        self._outputs[name] = array
        self._results.pop(name, None)
        if array is not None:
            self._results[name] = array

    def _run(self, run: Callable[[Mapping[str, Array], Mapping[str, Array]], Mapping[str, Array]]) -> None:
        if not self._outputs:
            raise InputError(f"no output is bound; call bind_output with one of {self._output_names}")
        # The last run's outputs go first, or they would stay beside this one's, outside the budget.
        self._results = into = {name: array for name, array in self._outputs.items() if array is not None}
        results = run(self._inputs, into)
        for name, array in into.items():
            result = results[name]
            if (result.dtype, result.shape) != (array.dtype, array.shape):
                raise InputError(f"output {name!r} is {shown(result)}, but is bound to {shown(array)}; bind it again")
            if result is not array:  # It overlaps an input, or is computed in a wider type.
                array[...] = result
        self._results = {name: into.get(name, results[name]) for name in self._outputs}


def _checked_name(name: str, names: list[str], kind: str) -> str:
    if name not in names:
        raise InputError(f"the model has no {kind} {name!r} to bind; it has {names}")
    return name


def _array_of(value: OrtValue) -> Array:
    if not isinstance(value, OrtValue):
        raise InputError(f"expected an OrtValue, from OrtValue.ortvalue_from_numpy, but got a {type(value).__name__}")
    return value.numpy()

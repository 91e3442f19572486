"""The table of operators. An operator's function is its schema too.

Inputs arrive by position and attributes by name, so one parameter serves for what an opset moved from an attribute
to an input. A function that has a parameter `opset` or `outputs` is told the opset or its number of outputs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from holdall.control.tracing import Tracer
from holdall.formats.onnx.folding import depends_on_data, folder, is_known
from holdall.formats.onnx.schema import Undecided, Unsupported
from holdall.ir.sizes import Dim, Size
from holdall.ir.types import INT64
from holdall.ops.tensor import Tensor

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Texts: TypeAlias = tuple[str, ...]
Listed: TypeAlias = Tensor | tuple[int, ...] | None  # Integers that some opsets give as an attribute.
Builder = TypeVar("Builder", bound=Callable[..., Any])

_CONTEXT = ("opset", "outputs")
_SCALAR_TYPES = {"int": int, "float": float, "str": str, "Tensor": Tensor}
_ENTRY_TYPES = {"Ints": int, "Listed": int, "Floats": float, "Texts": str}


@dataclass(frozen=True, eq=False)
class TensorList:
    """A sequence of tensors."""

    tensors: tuple[Tensor, ...]


ABSENT = TensorList(())  # An optional that holds nothing.


class Subgraph(ABC):
    """A branch or a body, with the values around it. Running it raises InputError if its nodes do not fit."""

    @abstractmethod
    def inlined(self, label: str, *inputs: Any) -> list[Any]:
        """Builds the subgraph's nodes in the current graph. `label` tells this use of it from the node's others."""

    @abstractmethod
    def again(self, label: str) -> Subgraph:
        """Copies the subgraph for another use by the same node."""

    @abstractmethod
    def tracer(self, trace: Callable[..., Sequence[Any]], operands: Sequence[Tensor] = ()) -> Tracer:
        """Has `trace` build an inner graph, from what runs this one, the carried values, and the operands."""

    @abstractmethod
    def input_rank(self, index: int) -> int: ...

    @abstractmethod
    def inputs_behind(self, output: int) -> set[int]:
        """The positions of the inputs on which an output depends."""

    @abstractmethod
    def empty_stacks(self, count: int) -> list[Tensor]:
        """Makes an empty stack for each of so many last outputs, in its declared type."""


@dataclass(frozen=True)
class Operator:
    """The function that builds an ONNX operator, and the attributes that it takes."""

    build: Callable[..., Tensor | TensorList | Sequence[Any]]
    attributes: Mapping[str, str]  # The annotation of each parameter.

    def __call__(self, inputs: Sequence[Tensor | None], settings: Mapping[str, Any], **context: int) -> list[Any]:
        for name, setting in settings.items():
            if not any(_is_of_kind(setting, kind) for kind in self.attributes[name].split(" | ")):
                raise TypeError(name)
        own = self.build.__annotations__ if self.attributes else {}  # One that is only passed on comes from the node.
        wanted = {name: context[name] for name in _CONTEXT if name in own}
        results = self.build(*inputs, **settings, **wanted)
        return [results] if isinstance(results, Tensor | TensorList) else list(results)


def _is_of_kind(setting: object, kind: str) -> bool:
    if isinstance(setting, tuple):
        return kind in _ENTRY_TYPES and all(isinstance(entry, _ENTRY_TYPES[kind]) for entry in setting)
    return kind == "Any" or isinstance(setting, Subgraph if kind == "Subgraph" else _SCALAR_TYPES.get(kind, ()))


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, passing_to: Callable[..., object] | None = None) -> Callable[[Builder], Builder]:
    """Registers a function as these operators. One that passes attributes on names the function in `passing_to`."""

    def register(build: Builder) -> Builder:
        attributes = {**(passing_to.__annotations__ if passing_to else {}), **build.__annotations__}
        OPERATORS.update(dict.fromkeys(names, Operator(build, attributes)))
        return build

    return register


def plain(builders: Mapping[str, Callable[..., Tensor]]) -> None:
    """Registers operators that have no attributes."""
    OPERATORS.update({name: Operator(build, {}) for name, build in builders.items()})


def require(condition: bool, feature: str) -> None:
    if not condition:
        raise Unsupported(feature)


def require_among(setting: object, choices: Container[object], feature: str) -> None:
    require(setting in choices, f"{feature} {setting!a}")


def _entries(given: Tensor | Sequence[Any], *, whole: bool = False) -> list[Any]:
    if not isinstance(given, Tensor):
        return list(given)
    measurer = folder().measurer
    role = measurer.role_of(given)
    if depends_on_data(given):
        truncates = whole and given.dtype.kind == "f"
        return measurer.entries(given.astype(INT64), f"{role} whole") if truncates else measurer.entries(given, role)
    if not is_known(given):
        raise Undecided("needs a shape, axis or condition that cannot be worked out from these sizes")
    entries: list[Any] = given.array.reshape(-1).tolist()
    return entries


def dims(given: Tensor | Sequence[int]) -> list[Dim]:
    """The entries of a tensor that shape arithmetic made."""
    return [entry if isinstance(entry, Size) else int(entry) for entry in _entries(given, whole=True)]


def numbers(given: Tensor | Sequence[float | Size]) -> list[Any]:
    """The entries of a tensor that cannot stay symbolic."""
    entries = _entries(given)
    if symbolic := [entry for entry in entries if isinstance(entry, Size)]:
        raise Undecided(f"needs a number in place of the symbolic size {symbolic[0]}")
    return entries

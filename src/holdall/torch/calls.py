"""One call of a PyTorch module, seen as named tensors in and named tensors out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch

from holdall.base.errors import InputError

Axes: TypeAlias = Mapping[str, Mapping[int, str]]  # For each input, the axes that may vary, and what to call them.

BATCH, SEQUENCE = "batch", "sequence"
_IMAGE_RANK = 4


@dataclass(frozen=True)
class Call:
    """A call of `module`, made by `run` on tensors like `inputs`. The `attempts` come most dynamic first."""

    module: torch.nn.Module
    inputs: Mapping[str, torch.Tensor]
    run: Callable[[Mapping[str, torch.Tensor]], Any]
    attempts: Sequence[Axes]

    @classmethod
    def of(cls, module: torch.nn.Module, examples: Any) -> Call:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"from_torch takes a torch.nn.Module, but got a {type(module).__name__}")
        positional = () if isinstance(examples, Mapping) else examples
        positional = tuple(positional) if isinstance(positional, list | tuple) else (positional,)
        names = _argument_names(module, len(positional))
        arguments = dict(examples) if isinstance(examples, Mapping) else dict(zip(names, positional, strict=True))
        inputs = named_tensors(arguments)
        if not inputs:
            raise InputError("example_inputs is a tensor, a tuple of arguments or a dictionary, but it holds no tensor")

        def run(tensors: Mapping[str, torch.Tensor]) -> Any:
            given = _replacing(arguments, tensors)
            return module(*given.values()) if positional else module(**given)

        axes = {name: _likely_axes(name, tensor) for name, tensor in inputs.items()}
        return cls(module, inputs, run, [axes, {name: {0: BATCH} for name in inputs if axes[name]}])

    def batched(self) -> Call:
        """The call with a batch of one doubled, since PyTorch takes every size of 1 for a constant."""
        if any(tensor.ndim and len(tensor) != 1 for tensor in self.inputs.values()):
            return self
        return replace(self, inputs={name: torch.cat([x, x]) if x.ndim else x for name, x in self.inputs.items()})


def _likely_axes(name: str, tensor: torch.Tensor) -> dict[int, str]:
    """Guesses which axes vary. Tracing makes numbers of those that the module fixes, and images keep their size."""
    names = [BATCH, SEQUENCE, f"{name}_2"] if tensor.ndim < _IMAGE_RANK else [BATCH]
    return dict(enumerate(names[: tensor.ndim]))


def _argument_names(module: torch.nn.Module, count: int) -> list[str]:
    names: list[str] = []
    for each in inspect.signature(module.forward).parameters.values():
        if each.kind == each.VAR_POSITIONAL:
            names += [f"{each.name}_{index}" for index in range(count - len(names))]
        elif each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            names.append(each.name)
    if len(names) < count:
        raise InputError(f"the module's forward takes {len(names)} argument(s), but there are {count} example inputs")
    return names[:count]


def _children(item: Any, path: str) -> Iterator[tuple[Any, str, Any]]:
    pairs = item.items() if isinstance(item, Mapping) else enumerate(item) if isinstance(item, list | tuple) else ()
    return ((key, f"{path}.{key}" if path else str(key), child) for key, child in pairs)


def named_tensors(item: Any, path: str = "") -> dict[str, torch.Tensor]:
    """The tensors in nested dictionaries and sequences, under names such as `present.0.key`."""
    if isinstance(item, np.ndarray):
        return {path: torch.tensor(item)}
    if isinstance(item, torch.Tensor):
        return {path: item}
    return {name: x for _, inner, child in _children(item, path) for name, x in named_tensors(child, inner).items()}


def _replacing(item: Any, tensors: Mapping[str, torch.Tensor], path: str = "") -> Any:
    if isinstance(item, np.ndarray | torch.Tensor):
        return tensors[path]
    if not named_tensors(item):
        return item
    children = {key: _replacing(child, tensors, inner) for key, inner, child in _children(item, path)}
    if isinstance(item, Mapping):
        return children
    return type(item)(*children.values()) if hasattr(item, "_fields") else type(item)(children.values())


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """Names a module's outputs as `capture` does. What is no tensor is left out."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif isinstance(result, list | tuple):
        result = {f"output_{index}": each for index, each in enumerate(result)}
    outputs = named_tensors(result if isinstance(result, Mapping) else {"output": result})
    if not outputs:
        raise InputError(f"the module returns a {type(result).__name__}; return tensors, in a tuple or a dictionary")
    return outputs

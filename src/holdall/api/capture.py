"""`capture`: a model from what a function does to its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from holdall.api.model import Model, trained_from
from holdall.base.errors import InputError
from holdall.formats.source import Source
from holdall.ir.graph import Graph
from holdall.ir.sizes import Shape
from holdall.ir.types import Array, TensorType, ValueType
from holdall.ir.weights import HeldWeight
from holdall.ops.builder import GraphBuilder
from holdall.ops.tensor import Operators, Tensor, TensorLike, as_shape, as_tensor, checked_dtype, constant

if TYPE_CHECKING:
    pass


def capture(fn: Callable[..., Any], *examples: TensorLike | TensorType) -> Model:
    """Records what `fn` does to arguments like the examples. The variables that it reads or assigns are the weights.

    An example is a tensor, an array, or a `TensorType`, whose dimensions may be names. The inputs are named after
    the parameters of `fn`, and the outputs after the keys of the dictionary that it returns, or else `output`
    (`output_0`, `output_1` and so on, for a sequence).
    """
    types = dict(zip(_argument_names(fn, len(examples)), map(_example_type, examples), strict=True))
    graph, arrays = _trace(fn, types)

    def rebuild(shapes: Mapping[str, Shape]) -> Graph:
        return _trace(fn, {name: ValueType(each.dtype, tuple(shapes[name])) for name, each in types.items()})[0]

    store = {name: HeldWeight(arrays[name]) for name in graph.parameters}
    trainable = {name: store[name] for name, each in graph.parameters.items() if each.trainable}
    return trained_from(Model(Source(graph, rebuild), store), trainable)


def _trace(fn: Callable[..., Any], types: Mapping[str, ValueType]) -> tuple[Graph, Mapping[str, Array]]:
    builder = GraphBuilder()
    with builder.active():
        outputs = _named_outputs(fn(*(builder.input(name, each) for name, each in types.items())))
    return builder.finish(outputs), builder.initial_weights


def _named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Mapping):
        return {str(name): as_tensor(each) for name, each in result.items()}
    if isinstance(result, list | tuple):
        return {f"output_{index}": as_tensor(each) for index, each in enumerate(result)}
    return {} if result is None else {"output": as_tensor(result)}


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        arguments = inspect.signature(fn).bind(*range(count)).arguments
    except TypeError as error:
        raise InputError(f"capture cannot call {fn!r} with {count} example(s): {error}") from None
    except ValueError:  # A built-in has no signature.
        arguments = {"input": tuple(range(count))}
    names = []
    for name, given in arguments.items():
        names += [f"{name}_{index}" for index in range(len(given))] if isinstance(given, tuple) else [name]
    return names


def _example_type(example: TensorLike | TensorType) -> ValueType:
    if isinstance(example, TensorType):
        if not all(isinstance(size, str) or (hasattr(size, "__index__") and size >= 0) for size in example.shape):
            raise InputError(f"a dimension is a name or a number from 0 on, but got {example}")
        return ValueType.of(TensorType(checked_dtype(example.dtype), example.shape))
    if isinstance(example, Operators | np.ndarray):
        return ValueType(checked_dtype(example.dtype), as_shape(example.shape))
    return constant(example).type

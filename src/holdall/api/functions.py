"""`function`: a Python function of tensors, captured once for each kind of arguments and run from a plan."""

from __future__ import annotations

import functools
import inspect
import os
import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from holdall.api.plan import Plan, public_plan
from holdall.base.errors import InputError
from holdall.eager import nests
from holdall.eager.recording import recording
from holdall.ir.graph import Graph
from holdall.ir.types import FLOAT32, TensorType, ValueType
from holdall.ir.weights import ZeroWeight
from holdall.ops.builder import GraphBuilder, capturing
from holdall.ops.storage import borrowed, numbers
from holdall.ops.tensor import Tensor, Variable, as_shape, as_tensor, checked_dtype, constant
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.passes import optimized
from holdall.runtime import Options, Session
from holdall.runtime.arena import Arena
from holdall.runtime.variables import run_with_variables
from holdall.system.forks import Lock

CACHED_TRACES = 16


@dataclass(frozen=True)
class _Place:
    """Stands for a tensor among the arguments or the results."""

    name: str
    type: ValueType


class _Arguments:
    """A call taken apart into its tensors, by name, and the rest. Calls with equal `key`s can share a graph."""

    def __init__(self, bound: inspect.BoundArguments) -> None:
        self.tensors: dict[str, Any] = {}
        self.key: list[Hashable] = []
        bound.arguments = {name: self._emptied(name, value) for name, value in bound.arguments.items()}
        self.bound = bound

    def _emptied(self, name: str, value: Any) -> Any:
        if isinstance(value, list) and value and all(type(leaf) in (float, int, bool) for leaf in nests.leaves(value)):
            value = constant(value)
        if isinstance(value, TensorType | Tensor) or (
            hasattr(type(value), "__array__") and not isinstance(value, Variable)
        ):
            name += "_" * sum(taken.rstrip("_") == name.rstrip("_") for taken in self.tensors)
            self.tensors[name] = value = value if isinstance(value, TensorType | Tensor) else np.asarray(value)
            self.key.append(place := _Place(name, ValueType(checked_dtype(value.dtype), as_shape(value.shape))))
            return place
        if isinstance(value, Mapping):
            self.key.append((name, dict, *value))
            return {key: self._emptied(f"{name}.{key}", each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            self.key.append((name, type(value), len(value)))
            return nests.like(value, [self._emptied(f"{name}.{index}", each) for index, each in enumerate(value)])
        if not isinstance(value, Hashable):
            raise InputError(f"argument {name!r} is a {type(value).__name__}; pass a tensor, or something hashable")
        # The trace keeps a variable alive, so that its id stays its own.
        same = id(value) if isinstance(value, Variable) else repr(value) if isinstance(value, float) else value
        self.key.append((name, type(value), same))
        return value


class _Trace:
    def __init__(self, fn: Callable[..., Any], arguments: _Arguments, options: Options, arena: Arena) -> None:
        builder = GraphBuilder()
        outputs: dict[str, Tensor] = {}

        def placed(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | Variable):
                return leaf
            outputs[name := f"output_{len(outputs)}"] = as_tensor(leaf)
            return _Place(name, leaf.type)

        self.key, self.bound = arguments.key, arguments.bound
        with builder.active():
            args, kwargs = _filled((self.bound.args, self.bound.kwargs), lambda x: builder.input(x.name, x.type))
            self._results = nests.mapped(placed, fn(*args, **kwargs))
        self.graph, self._switches = builder.finish(outputs), [*builder.switches.values()]
        variables = {name: variable for variable, name in builder.variables.items() if name in self.graph.parameters}
        self._changed = {name: variable for name, variable in variables.items() if name in self.graph.updates}
        self._read = {name: variable for name, variable in variables.items() if name not in self.graph.updates}
        stand_ins = {name: ZeroWeight(variable.type) for name, variable in variables.items()}
        self.session = Session(self.graph, stand_ins, options, arena=arena)

    def fits(self, arguments: _Arguments) -> bool:
        return self.key == arguments.key and all(getattr(owner, name) == was for owner, name, was in self._switches)

    def run(self, feed: Mapping[str, Any]) -> Any:
        arrays = run_with_variables(self.session, feed, self._read, self._changed)
        return _filled(self._results, lambda place: Tensor(*borrowed(arrays[place.name])))


def _filled(nest: Any, tensor_at: Callable[[_Place], Any]) -> Any:
    return nests.mapped(lambda leaf: tensor_at(leaf) if isinstance(leaf, _Place) else leaf, nest)


class Function:
    """A Python function that runs from plans, as `function` returns it. It runs one call at a time."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        if not callable(fn):
            raise InputError(f"function takes something to call, but got a {type(fn).__name__}")
        options.budget_bytes(), options.thread_count()  # Bad options are refused now, not at the first call.
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options, self._signature = fn, options, inspect.signature(fn)
        self._traces: list[_Trace] = []  # The one used last comes first.
        self._arena = Arena()  # One budget covers all the traces.
        self._lock = Lock()

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """Gives each object a function of its own, whose traces go when the object does."""
        if instance is None:
            return self
        own: Function = vars(instance).get(self._attribute) or Function(
            types.MethodType(self._fn, instance), self._options
        )
        vars(instance)[self._attribute] = own
        return own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _Arguments(self._signature.bind(*args, **kwargs))
        if capturing() or recording()[1]:
            bound = arguments.bound
            args, kwargs = _filled((bound.args, bound.kwargs), lambda x: as_tensor(arguments.tensors[x.name]))
            return self._fn(*args, **kwargs)
        with self._lock:
            return self._trace(arguments).run(arguments.tensors)

    @property
    def graph(self) -> Graph:
        """The graph of the latest call or plan."""
        if not self._traces:
            raise InputError("this function has no graph until it is called; call it or its plan method first")
        return optimized(self._traces[0].graph, self._options.rewriter)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Returns what a call will hold and do. It runs nothing.

        It takes the call's arguments, with a `TensorType` for any tensor, or one dictionary of shapes by argument
        name. The element types are then those of the latest call, or else float32.
        """
        with self._lock:
            by_shapes = len(args) == 1 and not kwargs and self._is_shapes(args[0])
            arguments = _Arguments(self._reshaped(args[0]) if by_shapes else self._signature.bind(*args, **kwargs))
            session = self._trace(arguments).session
            return public_plan(session.plan({name: numbers(each.shape) for name, each in session.inputs.items()}))

    def _is_shapes(self, given: Any) -> bool:
        names = self._traces[0].graph.inputs if self._traces else self._signature.parameters
        return isinstance(given, Mapping) and all(name in names and type(x) is tuple for name, x in given.items())

    def _reshaped(self, shapes: Mapping[str, Any]) -> inspect.BoundArguments:
        if not self._traces:
            arguments = {name: TensorType(FLOAT32, shape) for name, shape in shapes.items()}
        else:
            latest = self._traces[0].bound.arguments
            arguments = _filled(latest, lambda x: TensorType(x.type.dtype, shapes.get(x.name, x.type.shape)))
        return inspect.BoundArguments(self._signature, arguments)

    def _trace(self, arguments: _Arguments) -> _Trace:
        traces = self._traces
        trace = next((each for each in traces if each.fits(arguments)), None)
        if trace is None:
            trace = _Trace(self._fn, arguments, self._options, self._arena)
            if len(traces) == CACHED_TRACES:
                traces.pop()
                warnings.warn(
                    f"a function was captured more than {CACHED_TRACES} times, which is slow; pad tensors to a few "
                    "shapes, and pass numbers that change as tensors",
                    stacklevel=3,
                )
        self._traces = [trace, *(each for each in traces if each is not trace)]
        return trace


def function(
    fn: Callable[..., Any] | None = None,
    *,
    budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
    spill_dir: str | os.PathLike[str] | None = None,
    rewriter: RewriterConfig | None = None,
    optimize: bool = True,
) -> Any:
    """Captures all that `fn` does to tensors and variables, tapes and optimizers included, and runs it from a plan.

    `fn` runs as Python once for each set of shapes, element types and other argument values. Arrays and lists of
    numbers count as tensors. Under a tape or in another capture it is simply called. The options are `compile`'s;
    without `fn`, the result is a decorator.
    """
    options = Options(budget, threads, spill, spill_dir, optimize, rewriter)
    return functools.partial(Function, options=options) if fn is None else Function(fn, options)

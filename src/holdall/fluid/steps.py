"""`Step`: a program compiled for one kind of feed and one fetch list."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from holdall.base.errors import InputError
from holdall.fluid.framework import Block, MemorySettings
from holdall.fluid.initializer import initial_value
from holdall.fluid.operator import Operator
from holdall.fluid.reuse import LimitedReuse
from holdall.fluid.scope import Scope
from holdall.fluid.tracing import owners, traced
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import Dim, symbol
from holdall.ir.types import INT64, Array, ValueType
from holdall.ir.weights import ZeroWeight
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.passes import optimized
from holdall.runtime import Options, Session
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes
from holdall.runtime.variables import run_with_variables

STEP_SUFFIX = "@STEP"  # Of a dropout's count of runs, which starts at 0 even with no startup program.
_HEEDING_HINTS = RewriterConfig(memory_optimization=RewriterConfig.MANUAL)


def feed_types(block: Block, shapes: Shapes) -> dict[str, ValueType]:
    """The feed's types, with names for sizes declared unknown, so that one graph serves every batch."""
    names: dict[tuple[int, int], Dim] = {}
    types = {}
    for name, shape in shapes.items():
        variable = block.var(name)
        declared = variable.shape if variable.shape is not None and len(variable.shape) == len(shape) else shape
        sizes = (
            names.setdefault((axis, size), symbol(f"size_{len(names)}")) if wanted < 0 else size
            for axis, (size, wanted) in enumerate(zip(shape, declared, strict=True))
        )
        types[name] = ValueType(variable.dtype, tuple(sizes))
    return types


def bound_types(block: Block, shapes: Shapes) -> dict[str, ValueType]:
    return {name: ValueType(block.var(name).dtype, shape) for name, shape in shapes.items()}


class Step:
    """A compiled program. Initializers run first; the other ops are one graph, which changes all weights or none."""

    def __init__(
        self,
        block: Block,
        ops: Sequence[Operator],
        types: Mapping[str, ValueType],
        fetches: Sequence[str],
        memory: MemorySettings | None,
        arena: Arena | None = None,
    ) -> None:
        self._block = block
        self._initializers = [op for op in ops if op.role == "initialize"]
        self._ops = [op for op in ops if op.role != "initialize"]
        self._fetches = fetches
        self.graph, self._state, self._stored = traced(block, self._ops, types, self._fetches)
        store = {name: ZeroWeight(each.value.type) for name, each in self.graph.parameters.items()}
        new_session = partial(Session, self.graph, store, graph_for=self._graph_for, arena=arena)
        if memory is None:
            self.session = new_session(Options(optimize=False))
        else:
            skipped = {x.name for x, name in self.owners().items() if name in memory.skipped} if memory.skipped else ()
            compiler = partial(LimitedReuse, skipped=skipped, by_type=memory.level == 0 and memory.budget is None)
            self.session = new_session(Options(memory.budget, rewriter=_HEEDING_HINTS), new_compiler=compiler)

    def owners(self) -> dict[Value, str]:
        """The variable behind each value that an optimized plan holds."""
        return owners(self._block, optimized(self.graph, _HEEDING_HINTS))

    def _graph_for(self, shapes: Shapes) -> Graph:
        graph = traced(self._block, self._ops, bound_types(self._block, shapes), self._fetches).graph
        if graph.updates.keys() != self.graph.updates.keys() or graph.parameters.keys() - self.graph.parameters.keys():
            raise InputError(f"the program uses other persistable variables for {dict(shapes)} than for other sizes")
        return graph

    def run(self, feed: Mapping[str, Array], scope: Scope) -> dict[str, Array]:
        for op in self._initializers:
            scope._store(op.output_arg_names[0], initial_value(op))
        outputs = self._run_on(feed, scope) if self._state else self.session.run(feed)
        for name in self._stored:
            scope._store(name, outputs[name].copy())
        return outputs

    def _run_on(self, feed: Mapping[str, Array], scope: Scope) -> dict[str, Array]:
        for name in self._state:
            if name.endswith(STEP_SUFFIX) and scope.find_var(name) is None:
                scope._store(name, np.zeros(1, INT64))
        values = {name: scope._value(name, declared) for name, declared in self._state.items()}
        changed = {name: values[name] for name in self.graph.updates}
        read = {name: values[name] for name in self.graph.parameters if name not in changed}
        return run_with_variables(self.session, feed, read, changed)

"""A program's ops as one graph, for given feeds and fetches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from holdall import ops
from holdall.autodiff import pulled_back
from holdall.base.errors import InputError
from holdall.fluid.framework import Block
from holdall.fluid.operator import EMPTY, FORWARD_OP, RECOMPUTED, Operator
from holdall.fluid.rules import applied
from holdall.fluid.variable import Parameter
from holdall.ir.graph import RECOMPUTE, Graph, Node, Value
from holdall.ir.primitive import same_shape
from holdall.ir.types import ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.fused import Fused
from holdall.ops.interpreter import apply
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape
from holdall.rewrite.config import DEFAULT_TARGET_SCOPE


class Traced(NamedTuple):
    """A program's graph, the `state` that it needs in the scope, and the outputs to be `stored` there."""

    graph: Graph
    state: dict[str, ValueType]
    stored: list[str]


class _Record(NamedTuple):
    """What an op did, for the backward ops that go back to it. Later writes to its variables do not matter."""

    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    nodes: list[Node]


def traced(block: Block, program: Sequence[Operator], feed: Mapping[str, ValueType], fetches: Iterable[str]) -> Traced:
    """Traces ops into a graph, whose inputs, weights and outputs have the names of the variables."""
    tracer = _Tracer(block, program)
    with tracer.builder.active():
        tracer.values.update({name: tracer.builder.input(name, each) for name, each in feed.items()})
        for op in program:
            tracer.run(op)
        return tracer.finish(fetches)


def owners(block: Block, optimized: Graph) -> dict[Value, str]:
    """For each result in a rewritten graph, the variable that it is or helps to make, or else its own name."""
    names = {}
    for node in optimized.nodes:
        fused = node.primitive
        for index, value in enumerate(node.outputs):
            made_by = fused.origins[fused.results[index] - len(node.inputs)] if isinstance(fused, Fused) else node
            name = made_by.name.removeprefix(DEFAULT_TARGET_SCOPE)
            parents = (name.rsplit("/", depth)[0] for depth in range(name.count("/") + 1))
            names[value] = next(filter(block.has_var, parents), value.name)
    return names


class _Tracer:
    def __init__(self, block: Block, program: Sequence[Operator]) -> None:
        self.block, self.builder = block, GraphBuilder()
        self.values: dict[str, Tensor] = {}
        self._revisited = {op.attrs.get(FORWARD_OP) for op in program}
        self._records: dict[int, _Record] = {}

    def read(self, name: str) -> Tensor:
        if name not in self.values:
            variable = self.block.var(name)
            if not variable.persistable:
                raise InputError(f"variable {name!r} has no value: no op writes it first, so put it in the feed")
            if -1 in variable._shape:
                raise InputError(f"the persistable variable {name!r} is read, so it needs a shape with no -1")
            trainable = isinstance(variable, Parameter) and variable.trainable and variable.dtype.kind == "f"
            self.values[name] = self.builder.parameter(name, variable._symbolic_type, trainable)
        return self.values[name]

    def run(self, op: Operator) -> None:
        record = self._gradient(op) if FORWARD_OP in op.attrs else self._forward(op)
        if op.serial in self._revisited:
            self._records[op.serial] = record
        written = zip(op.output_arg_names, record.outputs, strict=True)
        self.values.update({name: tensor for name, tensor in written if tensor is not None})

    def _operand(self, op: Operator, name: str) -> Tensor:
        """A value of its own for each operand, so that each gets its own gradient."""
        tensor = self.read(name)
        return apply(Reshape(tensor.shape), tensor) if op.serial in self._revisited else tensor

    def _forward(self, op: Operator) -> _Record:
        inputs = [self._operand(op, name) for name in op.input_arg_names]
        first = len(self.builder.nodes)
        name = next(iter(op.output_arg_names), op.type)
        hints = frozenset([RECOMPUTE] if op.attrs.get(RECOMPUTED) else [])
        with self.builder.named(DEFAULT_TARGET_SCOPE + name if op.role == "backward" else name, hints):
            outputs = applied(op, inputs)
        return _Record([*inputs], [*outputs], self.builder.nodes[first:])

    def _record(self, op: Operator) -> _Record:
        if op.attrs[FORWARD_OP] not in self._records:
            raise InputError(f"{op.type} goes back to an op that has been taken out of the program")
        return self._records[op.attrs[FORWARD_OP]]

    def _gradient(self, op: Operator) -> _Record:
        forward = self._record(op)
        grads = [None if name == EMPTY else self._operand(op, name) for name in op.inputs["Out@GRAD"]]
        first = len(self.builder.nodes)
        seeds = [
            (y, grad) for y, grad in zip(forward.outputs, grads, strict=True) if y is not None and grad is not None
        ]

        pairs = [*zip(forward.inputs, op.output_arg_names, strict=True)]
        wanted = [(x, name) for x, name in pairs if x is not None and name != EMPTY]
        # One at a time, so that each has its variable's name. The rewrites merge shared work, but not shared loops.
        is_staged = any(node.primitive.ends_stage for node in forward.nodes)
        results: dict[str, Tensor] = {}
        for group in [wanted] if is_staged and wanted else [[each] for each in wanted]:
            with self.builder.named(DEFAULT_TARGET_SCOPE + group[0][1]):
                for (x, name), grad in zip(
                    group, pulled_back(forward.nodes, seeds, [x for x, _ in group]), strict=True
                ):
                    results[name] = ops.zeros_like(x) if grad is None else grad
        outputs = [results.get(name) for _, name in pairs]
        return _Record(forward.inputs + grads, outputs, forward.nodes + self.builder.nodes[first:])

    def finish(self, fetches: Iterable[str]) -> Traced:
        builder = self.builder
        outputs = {name: self.read(name) for name in fetches}
        stored = [name for name in self.values if self.block.var(name).persistable and name not in builder.parameters]
        outputs |= {name: self.values[name] for name in stored}
        for name, parameter in builder.parameters.items():
            new, old = self.values[name], parameter.value.type
            if new.dtype != old.dtype or not same_shape(new.shape, old.shape):
                raise InputError(f"the persistable variable {name!r} is {old}, and cannot become {new.type}")
            builder.updates[name] = ops.reshape(_as_read(new), old.shape)
        state = {name: each.value.type for name, each in builder.parameters.items()}
        return Traced(builder.finish(outputs), state, stored)


def _as_read(tensor: Tensor) -> Tensor:
    """Sees through `_operand`, so that a weight which an op merely passes on is not an update."""
    while (
        (node := tensor.value.node) and node.primitive == Reshape(tensor.shape) and node.inputs[0].type == tensor.type
    ):
        tensor = Tensor(node.inputs[0])
    return tensor

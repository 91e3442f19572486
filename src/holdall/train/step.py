"""One training step as a graph: the model, the loss, the gradients and the update of every weight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, NoReturn

from holdall import ops
from holdall.api.model import Model, bound_graph
from holdall.autodiff import gradients
from holdall.base.errors import InputError
from holdall.ir.encodings import BFLOAT16
from holdall.ir.graph import Graph
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Shape, product, symbol
from holdall.ir.types import FLOAT32, FLOAT64, INT64, ValueType, show_shape
from holdall.ir.weights import HeldWeight, Weight, ZeroWeight
from holdall.ops.builder import GraphBuilder
from holdall.ops.faults import GRADIENT_NORM, OPERANDS
from holdall.ops.normalization import require_finite
from holdall.ops.tensor import Tensor, as_tensor
from holdall.optim import Optimizer
from holdall.optim.base import Coefficients
from holdall.rewrite.bits import taking_bits
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.passes import optimized
from holdall.runtime.feeds import Shapes
from holdall.train.losses import LossFunction
from holdall.train.operands import first_operands
from holdall.train.rounding import Rounding

LOSS = "loss"
RATE = "optimizer/lr"
STEP_COUNT = "optimizer/step"
SHARE = "optimizer/share"  # Weighs a replica's loss, so that the mean over replicas is that over all their labels.


class Target(NamedTuple):
    """An array that the loss takes from a batch, beside the model's inputs."""

    declared: ValueType
    assumed: Shape

    @classmethod
    def expecting(cls, name: str, expected: ValueType) -> Target:
        """A target of any size, since the shape that the loss expects need not be one that an input can declare."""
        sizes = tuple(symbol(f"{name}_{axis}") for axis in range(expected.rank))
        return cls(ValueType(expected.dtype, sizes), expected.shape)

    def bound(self, shape: Shape) -> Target:
        return Target(ValueType(self.declared.dtype, shape), shape)


class TrainingStep(NamedTuple):
    """The graph of one step, with the weights that it trains."""

    graph: Graph
    trained: list[str]
    state: dict[str, Weight]  # The first values of the parameters that the model does not have.
    encodings: dict[str, str]  # Of the weights whose bits the graph takes.


class _Batch(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(f"the loss reads {name!r}, but the batch has only {', '.join(map(repr, self))}")


def forward(
    builder: GraphBuilder, model: Graph, targets: Mapping[str, Target], loss_function: LossFunction
) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor], Tensor]:
    """Adds a model and its loss to the active builder. Returns the outputs, the batch and the loss."""
    outputs = builder.include(model)
    batch = _Batch({name: Tensor(value) for name, value in builder.inputs.items()})
    batch.update({name: _input(builder, name, each) for name, each in targets.items()})
    return outputs, batch, _one_float(as_tensor(loss_function(outputs, batch)))


def graph_for(
    model: Model, targets: Mapping[str, Target], build: Callable[[Graph, Mapping[str, Target]], Graph], shapes: Shapes
) -> Graph:
    """The graph that `build` makes of the model, for shapes that break the assumptions of the usual one."""
    bound = bound_graph(model, {name: shapes[name] for name in model.inputs})
    return build(bound, {name: target.bound(shapes[name]) for name, target in targets.items()})


def training_step(
    model: Graph,
    targets: Mapping[str, Target],
    loss_function: LossFunction,
    optimizer: Optimizer,
    rewriter: RewriterConfig | None = None,
    clip_norm: float | None = None,
    is_replica: bool = False,
    rounding_seed: int | None = None,
) -> TrainingStep:
    """Builds a step. With a `rounding_seed`, it takes and updates its trained float32 weights as bfloat16 bits."""
    builder, operands = GraphBuilder(), first_operands(model)
    watched = {f"{OPERANDS}/{index}": value for index, value in enumerate(operands)}

    def loss_of(outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> Tensor:
        return loss_function({name: outputs[name] for name in model.outputs}, batch)

    with builder.active():
        # Fused first, so that the backward pass is that of attention and whole activations, and keeps less.
        fused = optimized(replace(model, outputs={**model.outputs, **watched}), rewriter, memory=False)
        outputs, _, loss = forward(builder, fused, targets, loss_of)
        if is_replica:
            loss = loss * builder.input(SHARE, ValueType(FLOAT64, ())).astype(loss.dtype)
        checks = {LOSS: require_finite(loss)}
        weights = {name: Tensor(builder.parameters[name].value) for name, p in model.parameters.items() if p.trainable}
        grads = dict(zip(weights, gradients(builder, loss, list(weights.values())), strict=True))
        reached = {name: grad for name, grad in grads.items() if grad is not None}
        if not reached:
            raise InputError(f"there is nothing to train: none of {len(weights)} trainable weights affects the loss")
        if used := [outputs[name] for name, value in watched.items() if reached.keys() & operands[value]]:
            with ops.name_scope(OPERANDS):  # Times 0, a finite number is 0 and any other is NaN.
                sums = [ops.sum(each * 0).astype(FLOAT64) for each in used]
                checks[OPERANDS] = require_finite(functools.reduce(ops.add, sums))
        with ops.name_scope("optimizer"):
            clipped = reached if clip_norm is None else _clipped(reached, clip_norm)
            _add_updates(builder, optimizer, clipped, rounding_seed)
    narrow = {name: BFLOAT16 for name in reached if rounding_seed is not None and weights[name].dtype == FLOAT32}
    graph = taking_bits(builder.finish(checks), narrow)
    state: dict[str, Weight] = {name: HeldWeight(array.copy()) for name, array in builder.initial_weights.items()}
    for name, parameter in graph.parameters.items():
        if name not in model.parameters:
            state.setdefault(name, ZeroWeight(parameter.value.type))
    return TrainingStep(graph, list(reached), state, narrow)


def _input(builder: GraphBuilder, name: str, target: Target) -> Tensor:
    given = builder.input(name, target.declared)
    same_shape(given.shape, target.assumed)  # Sizes that break this assumption get a graph of their own.
    return ops.reshape(given, target.assumed)


def _one_float(loss: Tensor) -> Tensor:
    if loss.dtype.kind != "f" or product(loss.shape) != 1:
        raise InputError(f"a loss is one float, but got {loss.dtype}{show_shape(loss.shape)}; take its mean")
    return ops.reshape(loss, ())


def _clipped(grads: Mapping[str, Tensor], most: float) -> dict[str, Tensor]:
    """The gradients, scaled down as by PyTorch's `clip_grad_norm_`."""
    squares = [ops.sum(ops.square(grad)).astype(FLOAT64) for grad in grads.values()]
    with ops.name_scope(GRADIENT_NORM):
        norm = require_finite(ops.sqrt(functools.reduce(ops.add, squares)))
    factor = Coefficients(factor=ops.minimum(most / (norm + 1e-6), 1))
    return {name: grad * factor.get("factor", grad.dtype) for name, grad in grads.items()}


def _add_updates(
    builder: GraphBuilder, optimizer: Optimizer, grads: Mapping[str, Tensor], rounding_seed: int | None
) -> None:
    count = builder.updates[STEP_COUNT] = builder.parameter(STEP_COUNT, ValueType(INT64, ()), False) + 1
    coefficients = optimizer._coefficients(count, builder.input(RATE, ValueType(FLOAT64, ())))
    rounding = None if rounding_seed is None else Rounding(rounding_seed, count, grads)
    for name, grad in grads.items():
        weight = Tensor(builder.parameters[name].value)
        slot_types = {f"optimizer/{slot}/{name}": each for slot, each in optimizer._slot_types(weight.type).items()}
        slots = [builder.parameter(slot, each, False) for slot, each in slot_types.items()]
        new, new_slots = optimizer._updated(weight, grad, slots, coefficients)
        builder.updates[name] = rounding.bits(name, new) if rounding and new.dtype == FLOAT32 else new
        builder.updates.update(zip(slot_types, new_slots, strict=True))

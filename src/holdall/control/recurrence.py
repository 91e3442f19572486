"""All the steps of an LSTM or GRU as one primitive, so that one small graph serves sequences of any length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from holdall import ops
from holdall.autodiff import pulled_back
from holdall.base.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, same_shape
from holdall.ir.sizes import must_equal, product, typical
from holdall.ir.types import FLOAT32, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import grads_or_zeros
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.products import Matmul
from holdall.ops.substitution import replayed
from holdall.ops.tensor import Tensor

# From a step and its hidden state's gradient: the gradients of the input's and the state's shares of its gates, and
# what reaches the hidden state before it without passing a gate.
StepBack: TypeAlias = Callable[[int, Tensor], tuple[Tensor, Tensor, Tensor | float]]

GATES = {"lstm": 4, "gru": 3}
MAX_UNROLLED_STEPS = 4096  # Each is some twenty nodes of a graph.


@dataclass(frozen=True)
class Recur(Primitive):
    """Runs an LSTM or a GRU over a whole sequence.

    It takes the input's share of the gates [steps, batch, gates * units], the state's weight [gates * units, units] and
    bias, and the first states. It gives the hidden state after each step, room for the kernel, and an LSTM's last
    memory. Gates are in ONNX's order. A GRU's reset gate applies after the weight.
    """

    cell: Literal["lstm", "gru"]

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(all(x.dtype == FLOAT32 for x in inputs), "needs float32", inputs)
        fits = self.cell in GATES and len(inputs) == GATES[self.cell] + 1 and [x.rank for x in inputs[:2]] == [3, 2]
        self.require(fits, f"needs the inputs of {self.cell!r}", inputs)
        (steps, batch, _), units = inputs[0].shape, inputs[1].shape[1]
        gates = GATES[self.cell] * units
        shapes = [(steps, batch, gates), (gates, units), (gates,), (batch, units), (batch, units)]
        self.require(all(map(same_shape, (x.shape for x in inputs), shapes)), "the sizes must agree", inputs)
        return [ValueType(FLOAT32, (steps, batch, units)), ValueType(FLOAT32, (batch, gates)), *inputs[4:]]

    def gradient(self, back: Backward) -> Gradients:
        projected, weight, bias, hidden, *memory = back.inputs
        grads, _, *to_memory = grads_or_zeros(back)
        before = ops.concatenate([hidden[None], back.outputs[0]])[: projected.shape[0]]
        operands = weight, projected, ops.linear(before, weight, bias), grads, *(memory or [before]), *to_memory
        to_projected, to_hidden, third, _ = apply_all(RecurGrad(self.cell), *operands)
        to_carried = to_projected if memory else third
        return back.each(
            lambda: to_projected,
            lambda: apply(Matmul(0, 1, 2), ops.moveaxis(to_carried, -1, 0), before),
            lambda: ops.sum(to_carried, (0, 1)),
            lambda: to_hidden,
            lambda: third,
        )

    def accepts(self, index: int, layout: Layout) -> bool:
        return index > 0 or layout.strides[-1] == 1

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        projected, weight, bias, *states = inputs
        operands = [projected, weight.transpose((1, 0)), bias.broadcast_to(outputs[1].shape), *states]
        axes = [*map(_by_example, (*operands, *outputs))]
        axes[1] = [WHOLE, WHOLE]
        return KernelCall("recur", operands, outputs, (), axes, flops=2 * product(projected.shape) * weight.shape[1])


@dataclass(frozen=True)
class RecurGrad(Primitive):
    """The backward pass of `Recur`, as one kernel.

    It takes the state's weight, the input's and the state's shares of the gates, the hidden states' gradient, and then
    an LSTM's first memory and the gradient of its last, or a GRU's hidden state before each step. It gives the
    gradients of the input's share, of the first hidden state, and of an LSTM's first memory or a GRU's other share; and
    room for the kernel.
    """

    cell: Literal["lstm", "gru"]

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        gates, hiddens = inputs[1], inputs[3]
        state = hiddens._replace(shape=hiddens.shape[1:])
        return [gates, state, state, hiddens] if self.cell == "lstm" else [gates, state, gates, state]

    def unrolled(self, weight: Tensor, *inputs: Tensor) -> list[Tensor]:
        """The kernel's results in plain ops, step by step, so a graph that has them serves one length."""
        steps = typical(inputs[0].shape[0])
        if not must_equal(inputs[0].shape[0], steps) or not 0 < steps <= MAX_UNROLLED_STEPS:
            raise InputError(
                f"to save or differentiate a recurrent gradient takes 1 to {MAX_UNROLLED_STEPS} steps, not {steps}"
            )
        projected, carried, grads, state, *to_memory = (
            x.reshape(steps, *x.shape[1:]) if x.ndim == 3 else x for x in inputs
        )
        step_back = (
            _lstm_back(projected + carried, state, to_memory) if to_memory else _gru_back(projected, carried, state)
        )
        to_hidden, shares = ops.zeros_like(grads[0]), []
        for step in reversed(range(steps)):
            to_projected, to_carried, direct = step_back(step, grads[step] + to_hidden)
            to_hidden = to_carried @ weight + direct
            shares.append((to_projected, to_carried))
        to_projected, to_carried = (
            ops.stack(each[::-1]).reshape(inputs[0].shape) for each in zip(*shares, strict=True)
        )
        room = ops.zeros_like(inputs[2] if to_memory else to_hidden)
        return [to_projected, to_hidden, *(to_memory or [to_carried]), room]

    def gradient(self, back: Backward) -> Gradients:
        """Differentiates the unrolled steps."""
        operands, builder = [*back.inputs, *grads_or_zeros(back)], GraphBuilder()
        with builder.active():
            traced = [builder.input(f"in{index}", x.type) for index, x in enumerate(operands)]
            sources, grads = traced[: len(back.inputs)], traced[len(back.inputs) :]
            seeds = [*zip(self.unrolled(*sources), grads, strict=True)]
            parts = zip(sources, pulled_back([*builder.nodes], seeds, sources), strict=True)
            results = {x.value.name: ops.zeros_like(x) if part is None else part for x, part in parts}
        return [*replayed(builder.finish(results), operands, {}).values()]

    def accepts(self, index: int, layout: Layout) -> bool:
        return index == 0 or layout.strides[-1] == 1

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        axes = [[WHOLE, WHOLE], *map(_by_example, (*inputs[1:], *outputs))]
        return KernelCall(self.name, inputs, outputs, (), axes, flops=2 * product(inputs[1].shape) * inputs[0].shape[1])


def _by_example(operand: Layout) -> Labels:
    return [WHOLE, "batch", WHOLE][-operand.rank :]


def _lstm_back(gates: Tensor, first: Tensor, to_memory: list[Tensor]) -> StepBack:
    """An LSTM's backward step. `to_memory` holds the memory's gradient, which each call takes one step back."""
    *opened, candidate = ops.split(gates, 4, -1)
    (enter, leave, forget), candidate = map(ops.sigmoid, opened), ops.tanh(candidate)
    memories = [first]
    for kept, added in zip(forget, enter * candidate, strict=True):
        memories.append(kept * memories[-1] + added)
    shown = ops.tanh(ops.stack(memories[1:]))
    through = leave * (1 - shown * shown)
    slopes = [
        candidate * enter * (1 - enter),
        shown * leave * (1 - leave),
        ops.stack(memories[:-1]) * forget * (1 - forget),
        enter * (1 - candidate * candidate),
    ]
    joined = ops.concatenate(slopes, -1)

    def step_back(step: int, grad: Tensor) -> tuple[Tensor, Tensor, float]:
        total = to_memory[0] + grad * through[step]
        to_memory[0] = total * forget[step]
        to_gates = ops.concatenate([total, grad, total, total], -1) * joined[step]
        return to_gates, to_gates, -0.0

    return step_back


def _gru_back(projected: Tensor, carried: Tensor, before: Tensor) -> StepBack:
    from_input, from_state = ops.split(projected, 3, -1), ops.split(carried, 3, -1)
    update, reset = (ops.sigmoid(from_input[gate] + from_state[gate]) for gate in (0, 1))
    candidate = ops.tanh(from_input[2] + reset * from_state[2])
    through = (1 - update) * (1 - candidate * candidate)
    shared = [(before - candidate) * update * (1 - update), through * from_state[2] * reset * (1 - reset)]
    to_projected, to_carried = (ops.concatenate([*shared, last], -1) for last in (through, through * reset))

    def step_back(step: int, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        thrice = ops.concatenate([grad] * 3, -1)
        return thrice * to_projected[step], thrice * to_carried[step], grad * update[step]

    return step_back

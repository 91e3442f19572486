"""LSTM and GRU, unrolled. A sequence of symbolic length is imported again for each length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from holdall import ops
from holdall.formats.onnx.operators.table import numbers, operator, require
from holdall.ops.tensor import Tensor

# From a step's projected input, the recurrent weight and bias, and the states: the new states, the output first.
Cell: TypeAlias = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], list[Tensor]]

_MAX_STEPS = 4096  # Each step is some twenty nodes of the graph.
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _unrolled(
    cell: Cell,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    batch_first: int,
) -> list[Tensor]:
    def time_first(each: Tensor) -> Tensor:
        return ops.swapaxes(each, 0, 1) if batch_first else each

    x, (inward, recurrent, bias) = time_first(x), weights
    (steps,), zeros = numbers(x.shape[:1]), ops.zeros((x.shape[1], recurrent.shape[2]), x.dtype)
    require(0 < steps <= _MAX_STEPS, f"a recurrent layer of no steps, or of more than {_MAX_STEPS}")
    bias = ops.zeros((inward.shape[0], 2 * inward.shape[1]), x.dtype) if bias is None else bias
    outputs, finals = [], []
    for side, backward in enumerate(_BACKWARD[direction]):
        input_bias, state_bias = ops.split(bias[side], 2)
        projected, weight = ops.split(ops.linear(x, inward[side], input_bias), steps), recurrent[side]
        states, ys = [zeros if each is None else time_first(each)[side] for each in initial], {}
        for step in range(steps)[:: -1 if backward else 1]:
            new = cell(ops.squeeze(projected[step], 0), weight, state_bias, states)
            ys[step] = new[0]
            if lengths is not None:
                live = lengths[:, None] > step
                ys[step], new = ops.where(live, new[0], 0), list(map(ops.where, [live] * len(new), new, states))
            states = new
        outputs.append(ops.stack([ys[step] for step in range(steps)]))
        finals.append(states)
    y = ops.stack(outputs, 1)
    return [
        ops.moveaxis(y, 2, 0) if batch_first else y,
        *(time_first(ops.stack(each)) for each in zip(*finals, strict=True)),
    ]


@operator("LSTM")
def lstm(
    x: Tensor,
    inward: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    require(peepholes is None and not input_forget, "LSTM with peepholes or input_forget")

    def cell(projected: Tensor, weight: Tensor, bias: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        enter, leave, forget, candidate = ops.split(projected + ops.linear(states[0], weight, bias), 4, -1)
        memory = ops.sigmoid(forget) * states[1] + ops.sigmoid(enter) * ops.tanh(candidate)
        return [ops.sigmoid(leave) * ops.tanh(memory), memory]

    return _unrolled(cell, x, (inward, recurrent, bias), lengths, [hidden, memory], direction, layout)


@operator("GRU")
def gru(
    x: Tensor,
    inward: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def cell(projected: Tensor, weight: Tensor, bias: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (state,), start = states, 2 * weight.shape[1]
        gates = ops.sigmoid(projected[:, :start] + ops.linear(state, weight[:start], bias[:start]))
        update, reset = ops.split(gates, 2, -1)
        carried = ops.linear(state if linear_before_reset else reset * state, weight[start:], bias[start:])
        candidate = ops.tanh(projected[:, start:] + (reset * carried if linear_before_reset else carried))
        return [(1 - update) * candidate + update * state]

    return _unrolled(cell, x, (inward, recurrent, bias), lengths, [hidden], direction, layout)

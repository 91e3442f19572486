"""LSTM, GRU and RNN. The usual kinds are one primitive, and the rest are unrolled, and so imported for each length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.recurrence import MAX_UNROLLED_STEPS, Recur
from holdall.formats.onnx.operators import arithmetic
from holdall.formats.onnx.operators.indexing import reverse_sequence
from holdall.formats.onnx.operators.repeats import iterations, stacked
from holdall.formats.onnx.operators.table import Floats, Texts, numbers, operator, require, require_among
from holdall.ir.sizes import must_equal
from holdall.ir.types import FLOAT32
from holdall.ops.functional import softplus
from holdall.ops.indexing import take_points
from holdall.ops.interpreter import apply_all
from holdall.ops.tensor import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_SATURATED = 1e4  # Its sigmoid is 1, and that of its negative is 0.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {  # With the default alpha and beta.
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (softplus, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * ops.tanh(x * beta), (1.0, 1.0)),
    "leakyrelu": (arithmetic.leaky_relu, (0.01,)),
    "thresholdedrelu": (arithmetic.thresholded_relu, (1.0,)),
    "hardsigmoid": (arithmetic.hard_sigmoid, (0.2, 0.5)),
    "elu": (arithmetic.elu, (1.0,)),
}


class _Direction(NamedTuple):
    """One direction of a layer, with its steps in the order in which they are taken."""

    number: int
    projected: Tensor  # The input's share of the gates, [steps, batch, gates].
    weight: Tensor
    bias: Tensor
    states: list[Tensor]
    live: Tensor | None  # [steps, batch, 1]: false beyond the end of a sequence.


# From a direction: the hidden state after each step, and the last value of each other state.
Walk: TypeAlias = Callable[[_Direction], list[Tensor]]


def _activations(names: Texts, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Yields the named activations, each of which takes the next alpha and beta if it needs them."""
    spare = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        require_among(name.lower(), _ACTIVATIONS, "a recurrent layer with activation")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = {key: next(spare[key], default) for key, default in zip(spare, defaults, strict=False)}
        yield functools.partial(function, **settings)


def _is_usual(x: Tensor, activations: Texts, usual: Texts, clip: float | None) -> bool:
    names = tuple(name.lower() for name in activations)
    return x.dtype == FLOAT32 and clip is None and names in ((), usual, usual * 2)


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else ops.clip(x, -clip, clip)


def _unrolled(cell: Callable[[Tensor, Sequence[Tensor]], list[Tensor]], side: _Direction) -> list[Tensor]:
    (steps,), states, hiddens = numbers(side.projected.shape[:1]), side.states, []
    require(0 < steps <= MAX_UNROLLED_STEPS, f"such a recurrent layer of no steps, or of over {MAX_UNROLLED_STEPS}")
    for step, projected in iterations([*enumerate(ops.split(side.projected, steps))]):
        new = cell(ops.squeeze(projected, 0), states)
        states = new if side.live is None else list(map(functools.partial(ops.where, side.live[step]), new, states))
        hiddens.append(states[0])
    return [stacked(hiddens), *states[1:]]


def _in_one_call(recur: Recur, side: _Direction) -> list[Tensor]:
    projected = side.projected
    if side.live is not None and recur.cell == "lstm":  # Beyond its end a sequence keeps its memory as it is.
        closed = ops.stack([ops.full(side.weight.shape[1], gate) for gate in (-_SATURATED, 0.0, _SATURATED, 0.0)])
        projected = ops.where(side.live, projected, ops.reshape(closed, -1))
    hiddens, _, *memory = apply_all(recur, projected, side.weight, side.bias, *side.states)
    return [hiddens, *memory]


def _layer(
    walk: Walk,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    hidden_size: int,
    batch_first: int,
) -> list[Tensor]:
    def time_first(each: Tensor) -> Tensor:
        return ops.swapaxes(each, 0, 1) if batch_first else each

    def backwards(steps: Tensor) -> Tensor:
        return steps[::-1] if lengths is None else reverse_sequence(steps, lengths)

    require_among(direction, _BACKWARD, "a recurrent layer with direction")
    x, (inward, recurrent, bias) = time_first(x), weights
    if not must_equal(recurrent.shape[2], hidden_size or recurrent.shape[2]):
        raise InputError(f"a hidden_size of {hidden_size} does not fit a weight of {recurrent.type}")
    zeros = ops.zeros((x.shape[1], recurrent.shape[2]), x.dtype)
    bias = ops.zeros((inward.shape[0], 2 * inward.shape[1]), x.dtype) if bias is None else bias
    live = None if lengths is None else (ops.arange(x.shape[0])[:, None] < lengths)[..., None]
    outputs, finals = [], []
    for index, backward in enumerate(_BACKWARD[direction]):
        input_bias, state_bias = ops.split(bias[index], 2)
        projected = ops.linear(backwards(x) if backward else x, inward[index], input_bias)
        states = [zeros if each is None else time_first(each)[index] for each in initial]
        hiddens, *others = walk(_Direction(index, projected, recurrent[index], state_bias, states, live))
        if live is None or lengths is None:
            last = hiddens[-1]
        else:
            last = ops.where(live[0], take_points(hiddens, [lengths - 1, ops.arange(x.shape[1])]), states[0])
            hiddens = ops.where(live, hiddens, 0)
        outputs.append(backwards(hiddens) if backward else hiddens)
        finals.append([last, *others])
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
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    usual = ("sigmoid", "tanh", "tanh")
    functions = list(_activations(activations or usual * 2, activation_alpha, activation_beta))

    def walk(side: _Direction) -> list[Tensor]:
        if _is_usual(x, activations, usual, clip) and peepholes is None and not input_forget:
            return _in_one_call(Recur("lstm"), side)
        f, g, h = functions[3 * side.number :][:3]

        def gate(total: Tensor, index: int, seen: Tensor) -> Tensor:
            peeped = total if peepholes is None else total + peepholes[side.number].reshape(3, -1)[index] * seen
            return f(_clipped(peeped, clip))

        def cell(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            enter, leave, forget, candidate = ops.split(
                projected + ops.linear(states[0], side.weight, side.bias), 4, -1
            )
            enter = gate(enter, 0, states[1])
            forget = 1 - enter if input_forget else gate(forget, 2, states[1])
            kept = forget * states[1] + enter * g(_clipped(candidate, clip))
            return [gate(leave, 1, kept) * h(kept), kept]

        return _unrolled(cell, side)

    return _layer(walk, x, (inward, recurrent, bias), lengths, [hidden, memory], direction, hidden_size, layout)


@operator("GRU")
def gru(
    x: Tensor,
    inward: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    usual = ("sigmoid", "tanh")
    functions = list(_activations(activations or usual * 2, activation_alpha, activation_beta))

    def walk(side: _Direction) -> list[Tensor]:
        if _is_usual(x, activations, usual, clip) and linear_before_reset:
            return _in_one_call(Recur("gru"), side)
        (f, g), start = functions[2 * side.number :][:2], 2 * side.weight.shape[1]

        def cell(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            (state,) = states
            gates = projected[:, :start] + ops.linear(state, side.weight[:start], side.bias[:start])
            update, reset = ops.split(f(_clipped(gates, clip)), 2, -1)
            carried = ops.linear(
                state if linear_before_reset else reset * state, side.weight[start:], side.bias[start:]
            )
            candidate = g(_clipped(projected[:, start:] + (reset * carried if linear_before_reset else carried), clip))
            return [(1 - update) * candidate + update * state]

        return _unrolled(cell, side)

    return _layer(walk, x, (inward, recurrent, bias), lengths, [hidden], direction, hidden_size, layout)


@operator("RNN")
def rnn(
    x: Tensor,
    inward: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = ("tanh", "tanh"),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    functions = list(_activations(activations, activation_alpha, activation_beta))

    def walk(side: _Direction) -> list[Tensor]:
        def cell(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            return [functions[side.number](_clipped(projected + ops.linear(states[0], side.weight, side.bias), clip))]

        return _unrolled(cell, side)

    return _layer(walk, x, (inward, recurrent, bias), lengths, [hidden], direction, hidden_size, layout)

"""What each of Fluid's op types means, in Holdall's ops.

A rule takes the op's input slots, in lower case, and its attributes. It returns the slot `Out`, or all its slots.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.fluid import sequence_rules, sub_blocks
from holdall.fluid.operator import Operator
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Shape, product
from holdall.ir.types import INT64, Array, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import literal
from holdall.ops.functional import IGNORED_LABEL, checked_probability, key_of_seed, keyed_uniform
from holdall.ops.interpreter import apply
from holdall.ops.normalization import batch_normalized, class_losses, label_statistics
from holdall.ops.pointwise import DIVIDE
from holdall.ops.products import Matmul
from holdall.ops.slicing import split_sizes
from holdall.ops.tensor import Tensor, as_shape, checked_axis, checked_dtype, promoted
from holdall.ops.views import transposed
from holdall.ops.windows import Pair, Pool, Window, convolve, pair
from holdall.optim import SGD, Adam, Optimizer
from holdall.optim.base import Coefficients

Slots = dict[str, Tensor]
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_TAKING_LISTS = ("sum", "concat")
_LARGEST_LOG = 1e20  # What Paddle's cross-entropy puts in the place of an infinite logarithm.


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types or [rule.__name__.lstrip("_")], rule))
        return rule

    return register


def applied(op: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The op's outputs from its inputs, both in the order of their names."""
    if op.type in sub_blocks.OWNERS:
        return sub_blocks.controlled(op, inputs, applied)
    if op.type not in RULES:
        raise InputError(f"the op type {op.type!r} is not supported; there are {', '.join(sorted(RULES))}")
    rule, remaining = RULES[op.type], iter(inputs)
    tensors = {slot.lower(): [next(remaining) for _ in names] for slot, names in op.inputs.items() if names}
    signature = _signature(rule)
    given: dict[str, Any] = {name: value for name, value in op.attrs.items() if name in signature.parameters}
    given |= {slot: each if op.type in _TAKING_LISTS else each[0] for slot, each in tensors.items()}
    try:
        results = rule(**signature.bind(**given).arguments)
        slots = results if isinstance(results, dict) else {"Out": results}
        made = {slot: each if isinstance(each, list) else [each] for slot, each in slots.items()}
        if any(len(made.get(slot, ())) != len(names) for slot, names in op.outputs.items()):
            raise InputError(f"its outputs are { {slot: len(each) for slot, each in made.items()} }")
    except (InputError, TypeError) as error:
        reads = ", ".join(f"{name!r} {x.type}" for name, x in zip(op.input_arg_names, inputs, strict=True))
        raise InputError(f"{op.type} of {reads or 'nothing'}: {error}") from None
    return [tensor for slot in op.outputs for tensor in made[slot]]


_signature = functools.cache(inspect.signature)


def inferred(op: Operator, types: Mapping[str, ValueType]) -> dict[str, ValueType]:
    """The types of the op's outputs, by name."""
    with GraphBuilder().active() as builder:
        outputs = applied(op, [builder.input(name, types[name]) for name in op.input_arg_names])
    return {name: tensor.type for name, tensor in zip(op.output_arg_names, outputs, strict=True)}


def _lined_up(function: Callable[[Tensor, Tensor], Tensor]) -> Rule:
    def rule(x: Tensor, y: Tensor, axis: int = -1) -> Tensor:
        if axis == -1:
            return function(x, y)
        shape = list(y.shape)
        while shape and shape[-1] == 1:
            shape.pop()
        if not 0 <= axis <= x.ndim - len(shape):
            raise InputError(f"y does not fit into x from axis {axis} on")
        return function(x, ops.reshape(y, shape + [1] * (x.ndim - axis - len(shape))))

    return rule


def _unary(function: Callable[[Tensor], Tensor]) -> Rule:
    return lambda x: function(x)


def _reducing(function: Callable[..., Tensor]) -> Rule:
    def rule(x: Tensor, dim: Sequence[int] | None = None, keep_dim: bool = False, reduce_all: bool = False) -> Tensor:
        result = function(x, None if reduce_all else dim, keep_dim)
        return ops.reshape(result, result.shape or 1)  # Fluid has no tensor without axes.

    return rule


UNARY = ("abs", "relu", "tanh", "sigmoid", "square", "sqrt", "exp", "log", "sign", "gelu")
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "elementwise_add": ops.add,
    "elementwise_sub": ops.subtract,
    "elementwise_mul": ops.multiply,
    "elementwise_div": DIVIDE,
    "elementwise_pow": ops.power,
    "elementwise_max": ops.maximum,
    "elementwise_min": ops.minimum,
    "less_than": ops.less,
    "less_equal": ops.less_equal,
    "equal": ops.equal,
    "not_equal": ops.not_equal,
    "logical_and": ops.logical_and,
    "logical_or": ops.logical_or,
}
RULES |= {name: _unary(getattr(ops, name)) for name in UNARY}
RULES |= {name: _lined_up(function) for name, function in _BINARY.items()}
RULES |= {f"reduce_{name}": _reducing(getattr(ops, name)) for name in ("sum", "mean", "max", "min")}
RULES |= {
    "mean": _reducing(ops.mean),
    "assign": lambda x: x,
    "logical_not": lambda x: ops.logical_not(x),
    "increment": lambda x, step=1.0: x + (step if x.dtype.kind == "f" else int(step)),
    "sum": lambda x: ops.add_n(x),
    "cast": lambda x, out_dtype: x.astype(out_dtype),
    "clip": lambda x, min, max: ops.clip(x, min, max),
    "leaky_relu": lambda x, alpha=0.02: ops.leaky_relu(x, alpha),
    "softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "concat": lambda x, axis=0: ops.concatenate(x, axis),
    "transpose2": lambda x, axis: ops.transpose(x, axis),
    "fill_any_like": lambda x, value=0.0: ops.full(x.shape, value, x.dtype),
    "fill_constant": lambda shape, value=0.0, dtype="float32": ops.full(shape, value, dtype),
    "sequence_conv": sequence_rules.sequence_conv,
    "sequence_pool": sequence_rules.sequence_pool,
}


@_rule()
def _assign_value(values: Array) -> Tensor:
    return literal(np.array(values, checked_dtype(values.dtype), ndmin=1))


@_rule()
def _scale(x: Tensor, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Tensor:
    if x.dtype.kind != "f" and float(scale).is_integer() and float(bias).is_integer():
        scale, bias = int(scale), int(bias)
    result = x * scale if not bias else x * scale + bias if bias_after_scale else (x + bias) * scale
    return result.astype(x.dtype)


@_rule()
def _reshape2(x: Tensor, shape: Sequence[int]) -> Tensor:
    if 0 in shape[x.ndim :]:
        raise InputError(f"a 0 in {list(shape)} copies a size that the input does not have")
    return ops.reshape(x, [size or x.shape[axis] for axis, size in enumerate(shape)])


@_rule()
def _split(x: Tensor, axis: int = 0, num: int = 0, sections: Sequence[int] = ()) -> list[Tensor]:
    rest = x.shape[checked_axis(axis, x.ndim)] - sum(sections) - 1
    return split_sizes(x, [rest if n == -1 else n for n in sections], axis) if sections else ops.split(x, num, axis)


@_rule()
def _mul(x: Tensor, y: Tensor, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    if not (0 < x_num_col_dims <= x.ndim and 0 < y_num_col_dims <= y.ndim):
        raise InputError(f"they cannot be flattened after {x_num_col_dims} and {y_num_col_dims} axes")
    left = ops.reshape(x, (*x.shape[:x_num_col_dims], product(x.shape[x_num_col_dims:])))
    right = ops.reshape(y, (product(y.shape[:y_num_col_dims]), *y.shape[y_num_col_dims:]))
    return apply(Matmul(0, x_num_col_dims, 1), *promoted(left, right))


@_rule()
def _matmul(x: Tensor, y: Tensor, transpose_X: bool = False, transpose_Y: bool = False, alpha: float = 1.0) -> Tensor:
    a, b = x[None] if x.ndim == 1 and transpose_X else x, y[:, None] if y.ndim == 1 and transpose_Y else y
    result = (transposed(a) if transpose_X else a) @ (transposed(b) if transpose_Y else b)
    return ops.reshape(result * alpha, result.shape or 1)


@_rule()
def _cos_sim(x: Tensor, y: Tensor) -> Tensor:
    if x.ndim < 2 or not same_shape(x.shape[1:], y.shape[1:]):
        raise InputError("they must be batches of rows of one shape")
    x, y = (ops.reshape(each, (each.shape[0], product(each.shape[1:]))) for each in (x, y))
    xy, xx, yy = (ops.sum(each, 1, keepdims=True) for each in (x * y, x * x, y * y))
    return xy / (ops.sqrt(xx) * ops.sqrt(yy))


def _without_last_one(ids: Tensor, rank: int | None = None) -> Tensor:
    """Fluid gives ids and labels a last axis of size 1."""
    if ids.dtype.kind not in "iu":
        raise InputError("ids and labels must be integers")
    return ids if ids.ndim == rank else ops.squeeze(ids, -1)


@_rule()
def _lookup_table(w: Tensor, ids: Tensor, padding_idx: int = -1) -> Tensor:
    return _looked_up(w, _without_last_one(ids), padding_idx)


@_rule()
def _lookup_table_v2(w: Tensor, ids: Tensor, padding_idx: int = -1) -> Tensor:
    return _looked_up(w, _without_last_one(ids, ids.ndim), padding_idx)


def _looked_up(w: Tensor, ids: Tensor, padding_idx: int) -> Tensor:
    ids = ids.astype(INT64)
    # A negative id must not count from the end, so it is moved out of range.
    rows = ops.embedding(ops.where(ids < 0, ids - w.shape[0], ids), w)
    return rows if padding_idx < 0 else ops.where(ops.equal(ids, padding_idx)[..., None], 0, rows)


def _window(image: Tensor, kernel: Shape, strides: Pair, paddings: Pair | str, dilations: Pair = 1) -> Window:
    if image.ndim != 4:
        raise InputError("an image is [batch, channels, height, width]")
    if isinstance(paddings, str) and paddings.upper() not in ("SAME", "VALID"):
        raise InputError(f"padding is a number, a list, 'SAME' or 'VALID', not {paddings!r}")
    pads = (0, 0) if isinstance(paddings, str) else as_shape(paddings)
    before, after = (
        (pads[::2], pads[1::2]) if len(pads) == 4 else (pads * 2, pads * 2) if len(pads) == 1 else (pads, pads)
    )
    window = Window(pair(strides), pair(dilations), before, after)
    return window.padded_to_same(image.shape[2:], kernel) if str(paddings).upper() == "SAME" else window


@_rule("conv2d", "depthwise_conv2d")
def _conv2d(
    input: Tensor, filter: Tensor, strides: Pair = 1, paddings: Pair | str = 0, dilations: Pair = 1, groups: int = 1
) -> Slots:
    window = _window(input, filter.shape[2:], strides, paddings, dilations)
    return {"Output": convolve(input, filter, None, window, groups)}


@_rule()
def _pool2d(
    x: Tensor,
    pooling_type: str,
    ksize: Pair,
    strides: Pair = 1,
    paddings: Pair | str = 0,
    global_pooling: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> Tensor:
    if pooling_type not in ("max", "avg"):
        raise InputError(f"pool_type is 'max' or 'avg', not {pooling_type!r}")
    whole = x.shape[2:]
    if global_pooling and (pooling_type == "avg" or not all(isinstance(size, int) for size in whole)):
        return (ops.mean if pooling_type == "avg" else ops.max)(x, (2, 3), keepdims=True)
    kernel = pair(whole if global_pooling else ksize)  # type: ignore[arg-type]
    window = _window(x, kernel, strides, 0 if global_pooling else paddings)
    window = window.rounded_up(whole, kernel) if ceil_mode else window
    pool = Pool("max" if pooling_type == "max" else "sum", kernel, window)
    if pooling_type == "max":
        return apply(pool, x)
    return apply(pool, x) / (apply(pool, ops.ones((1, 1, *whole), x.dtype)) if exclusive else product(kernel))


@_rule()
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_test: bool = False,
    use_global_stats: bool = False,
    data_layout: str = "NCHW",
) -> Slots:
    frozen = is_test or use_global_stats
    axis = 1 if data_layout == "NCHW" else -1
    y, *found = batch_normalized(x, axis, (mean, variance) if frozen else None, scale, bias, epsilon)
    moved = [
        old if frozen else old * momentum + ops.stop_gradient(new) * (1 - momentum)
        for old, new in zip((mean, variance), found, strict=True)
    ]
    return {"Y": y, "MeanOut": moved[0], "VarianceOut": moved[1], "SavedMean": found[0], "SavedVariance": found[1]}


@_rule()
def _dropout(
    x: Tensor,
    step: Tensor,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
) -> Slots:
    if dropout_implementation not in ("downgrade_in_infer", "upscale_in_train"):
        raise InputError(f"there is 'downgrade_in_infer' and 'upscale_in_train', but no {dropout_implementation!r}")
    share, upscales = 1 - checked_probability(dropout_prob), dropout_implementation == "upscale_in_train"
    if is_test:
        return {"Out": x if upscales else x * share, "StepOut": step}
    kept = keyed_uniform(x.shape, ops.reshape(step, ()) + key_of_seed(seed)) >= dropout_prob
    return {"Out": ops.where(kept, x * (1 / share) if upscales and share else x, 0), "StepOut": step + 1}


def _capped_log(x: Tensor) -> Tensor:
    """The logarithm, but finite at 0, where it has no gradient. Paddle's is infinite there, and spoils the weights."""
    is_zero = ops.equal(x, 0)
    return ops.where(is_zero, -_LARGEST_LOG, ops.log(ops.where(is_zero, 1, x)))


@_rule()
def _cross_entropy(x: Tensor, label: Tensor, soft_label: bool = False, ignore_index: int = IGNORED_LABEL) -> Slots:
    if soft_label:
        return {"Y": -ops.sum(label * _capped_log(ops.where(ops.equal(label, 0), 1, x)), -1, keepdims=True)}
    label = _without_last_one(label, x.ndim - 1)
    chance = label_statistics(x, label, ignore_index)[2]
    return {"Y": 0 - _capped_log(ops.where(ops.equal(label, ignore_index), 1, chance))[..., None]}


@_rule()
def _softmax_with_cross_entropy(
    logits: Tensor, label: Tensor, soft_label: bool = False, ignore_index: int = IGNORED_LABEL, axis: int = -1
) -> Slots:
    if soft_label:
        loss = -ops.sum(label * ops.log_softmax(logits, axis), axis, keepdims=True)
    else:
        classes = _without_last_one(
            ops.moveaxis(label, axis, -1) if label.ndim == logits.ndim else label, logits.ndim - 1
        )
        loss = ops.expand_dims(class_losses(ops.moveaxis(logits, axis, -1), classes, ignore_index), axis)
    return {"Loss": loss, "Softmax": ops.softmax(logits, axis)}


@_rule()
def _accuracy(x: Tensor, label: Tensor, k: int = 1) -> Slots:
    """The share of rows whose label is among the top `k`. Of equal scores, the lower class comes first."""
    label = _without_last_one(label, x.ndim - 1)
    own = label_statistics(x, label, IGNORED_LABEL)[2][..., None]
    behind = (x < own) | (ops.equal(x, own) & (ops.arange(x.shape[-1]) >= label[..., None]))
    hits = (ops.sum(~behind, -1) < k) & (label >= 0)
    return {"Accuracy": ops.reshape(ops.mean(hits), 1)}


def _stepped(
    optimizer: Optimizer, param: Tensor, grad: Tensor, slots: Slots, **coefficients: Tensor
) -> dict[str, Tensor]:
    new_param, new_slots = optimizer._updated(param, grad, list(slots.values()), Coefficients(**coefficients))
    return {"ParamOut": new_param, **slots, **dict(zip(slots, new_slots, strict=False))}


@_rule()
def _sgd(param: Tensor, grad: Tensor, learningrate: Tensor) -> Slots:
    return _stepped(SGD(), param, grad, {}, lr=learningrate)


@_rule()
def _momentum(
    param: Tensor, grad: Tensor, learningrate: Tensor, velocity: Tensor, mu: float, use_nesterov: bool = False
) -> Slots:
    optimizer = SGD(momentum=mu, nesterov=use_nesterov and mu > 0)
    return _stepped(optimizer, param, grad, {"VelocityOut": velocity}, lr=learningrate)


@_rule()
def _adam(
    param: Tensor,
    grad: Tensor,
    learningrate: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    beta1pow: Tensor,
    beta2pow: Tensor,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Slots:
    """Both corrections go into the step size, so epsilon meets the uncorrected second moment."""
    step_size = learningrate * ops.sqrt(1 - beta2pow) / (1 - beta1pow)
    optimizer, moments = Adam(betas=(beta1, beta2), eps=epsilon), {"Moment1Out": moment1, "Moment2Out": moment2}
    moved = _stepped(optimizer, param, grad, moments, step_size=step_size, correction=ops.ones((), param.dtype))
    return moved | {"Beta1PowOut": beta1pow * beta1, "Beta2PowOut": beta2pow * beta2}


@_rule()
def _adagrad(param: Tensor, grad: Tensor, learningrate: Tensor, moment: Tensor, epsilon: float = 1e-6) -> Slots:
    moment = moment + grad * grad
    step = grad * learningrate.astype(param.dtype) / (ops.sqrt(moment) + epsilon)
    return {"ParamOut": param - step, "MomentOut": moment}


@_rule()
def _rmsprop(
    param: Tensor,
    grad: Tensor,
    learningrate: Tensor,
    moment: Tensor,
    meansquare: Tensor,
    meangrad: Tensor,
    decay: float = 0.95,
    epsilon: float = 1e-6,
    momentum: float = 0.0,
    centered: bool = False,
) -> Slots:
    meansquare = meansquare * decay + grad * grad * (1 - decay)
    meangrad = meangrad * decay + grad * (1 - decay) if centered else meangrad
    spread = ops.sqrt((meansquare - meangrad * meangrad if centered else meansquare) + epsilon)
    moment = moment * momentum + grad * learningrate.astype(param.dtype) / spread
    return {"ParamOut": param - moment, "MomentOut": moment, "MeanSquareOut": meansquare, "MeanGradOut": meangrad}

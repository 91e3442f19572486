"""Attention and norms are found in each spelling, and left alone where the fused form would differ."""

import numpy as np
import pytest
from rewrite_harness import assert_close_with_gradients, kernel_names, random_feed, traced, value_type

import holdall as ha
from holdall import ops
from holdall.rewrite.passes import optimized

LOWEST = float(np.finfo("float32").min)


def transposed(k):
    return ha.swapaxes(k, -1, -2)


def guarded(weights):
    return ha.where(ha.isnan(weights), 0, weights)


def merged(x):
    return x.reshape(-1, *x.shape[2:])


def grouped(x):
    return ha.broadcast_to(x[:, :1, None], (2, 1, 3, *x.shape[2:])).reshape(x.shape)


ATTENTIONS = {
    "plain": lambda q, k, v, bias, keep: ha.softmax(q @ transposed(k)) @ v,
    "scaled factors": lambda q, k, v, bias, keep: ha.softmax((q * 0.7) @ (0.7 * transposed(k)) + bias) @ v,
    "two masks": lambda q, k, v, bias, keep: ha.softmax(bias + q @ transposed(k) / 2 + ha.where(keep, 0, -9.0)) @ v,
    "guarded": lambda q, k, v, bias, keep: guarded(ha.softmax(q @ transposed(k) + ha.where(keep, 0, LOWEST))) @ v,
    "filled": lambda q, k, v, bias, keep: ha.softmax(ha.where(keep, q @ transposed(k) * 0.5, LOWEST)) @ v,
    "masked fill": lambda q, k, v, bias, keep: ha.softmax(ha.where(~keep, -1e9, q @ transposed(k) * 30)) @ v,
    "grouped": lambda q, k, v, bias, keep: ha.softmax(q @ transposed(grouped(k))) @ grouped(v),
    "merged heads": lambda q, k, v, bias, keep: (
        ha.softmax(merged((merged(q) @ transposed(merged(k))).reshape(2, 3, 5, 7) + bias)) @ merged(v)
    ),
}


def attention_graph(function):
    keep = value_type((2, 1, 5, 7), "bool")
    graph = traced(function, q=(2, 3, 5, 4), k=(2, 3, 7, 4), v=(2, 3, 7, 6), bias=(3, 5, 7), keep=keep)
    feed = random_feed(graph)
    feed["keep"][..., 0] = True
    feed["keep"][0, 0, 1] = False
    return graph, feed


@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_attention_is_found(spelling):
    graph, feed = attention_graph(ATTENTIONS[spelling])
    names = kernel_names(optimized(graph))
    assert "attention" in names
    assert not {"softmax", "matmul"} & set(names)
    assert_close_with_gradients(graph, optimized(graph), feed)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("bias", [(2, 6, 1, 7), (1, 7)])
def test_one_position_attends_to_shared_heads_without_a_copy_of_them(bias, interleaved):
    def repeated(x):
        copies = ha.broadcast_to(x[:, :, None], (2, 2, 3, *x.shape[2:]))
        return (ha.swapaxes(copies, 1, 2) if interleaved else copies).reshape(2, 6, *x.shape[2:])

    def attention(q, k, v, bias):
        return ha.softmax(q @ transposed(repeated(k)) + bias) @ repeated(v)

    graph = traced(attention, q=(2, 6, 1, 4), k=(2, 2, 7, 4), v=(2, 2, 7, 5), bias=bias)
    [fused] = [node for node in optimized(graph).nodes if node.op == "attention"]
    assert fused.inputs[1].type.shape[1] == (6 if interleaved else 2)
    assert_close_with_gradients(graph, optimized(graph))


def returns_weights(q, k, v, bias, keep):
    weights = ha.softmax(q @ transposed(k))
    return [weights @ v, weights]


@pytest.mark.parametrize(
    "function",
    [
        returns_weights,
        lambda q, k, v, bias, keep: ha.softmax(ha.where(keep, q @ transposed(k), -1)) @ v,
        lambda q, k, v, bias, keep: ha.softmax(ha.where(keep, q @ transposed(k), LOWEST) + bias) @ v,
        lambda q, k, v, bias, keep: ha.softmax(q @ transposed(k), 2) @ v,
    ],
)
def test_lookalikes_of_attention_stay(function):
    graph, feed = attention_graph(function)
    assert "attention" not in kernel_names(optimized(graph))
    assert_close_with_gradients(graph, optimized(graph), feed)


def mean(x, axis=-1):
    return ha.mean(x, axis, keepdims=True)


def layer_norm(x, axis):
    return (x - mean(x, axis)) / ha.sqrt(mean((x - mean(x, axis)) ** 2, axis) + 1e-5)


@pytest.mark.parametrize(
    ("function", "centered"),
    [
        (lambda x: layer_norm(x, -1), [True]),
        (lambda x: layer_norm(x, 1), [True]),
        (lambda x: layer_norm(x, (1, 2)), [True]),
        (lambda x: layer_norm(x.reshape(6, 7), -1), [True]),
        (lambda x: x * (1 / ha.sqrt(mean(x * x) + 1e-6)), [False]),
        (lambda x: (0.1 + mean(x * x)) ** -0.5 * x, [False]),
        (lambda x: (x - mean(x)) / ha.sqrt(mean(x * x) + 1e-5), []),
        (lambda x: x / ha.sqrt(ha.sum(x * x, -1, keepdims=True) / 6 + 1e-5), []),
    ],
)
def test_norms_are_found_and_lookalikes_stay(function, centered):
    graph = traced(function, x=(2, 3, 7))
    result = optimized(graph)
    assert [node.primitive.centered for node in result.nodes if node.op == "normalize"] == centered
    assert not centered or kernel_names(result) == ["normalize"]
    assert_close_with_gradients(graph, result)


def test_repeated_indices_are_checked_once():
    def gathered(x, keep):
        return ops.take_along_axis(x, ha.broadcast_to(-keep.astype("int64"), (6, 5, 7)), 2)

    graph = traced(gathered, x=(6, 5, 3), keep=value_type((5, 7), "bool"))
    whole = [node for node in optimized(graph).nodes if node.op == "take" and node.outputs[0].type.shape == (6, 5, 7)]
    assert [node.outputs[0].type.dtype.kind for node in whole] == ["f"]
    assert_close_with_gradients(graph, optimized(graph))

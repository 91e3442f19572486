"""Random graphs keep their bits, their gradients and their names."""

import numpy as np
import pytest
from rewrite_harness import (
    assert_close_with_gradients,
    assert_same_bits,
    differentiated,
    kernel_names,
    kernels,
    traced,
    value_type,
)

import holdall as ha
from holdall.ops.builder import GraphBuilder
from holdall.rewrite.pipeline import optimized

SHAPE = (2, 3, 4)


def random_graph(seed):
    rng = np.random.default_rng(seed)

    def function(x, y, w, b, column):
        def merged(a):
            return ha.reshape(a, (6, 4))

        steps = [
            lambda a, c: a + c,
            lambda a, c: a - c * 0.5,
            lambda a, c: a * ha.tanh(c),
            lambda a, c: ha.where(a > c + 0.01, a, 0.25),
            lambda a, c: ha.relu(a),
            lambda a, c: ha.gelu(a) * 1,
            lambda a, c: a + b,
            lambda a, c: a * ha.sigmoid(column),
            lambda a, c: a @ w,
            lambda a, c: a @ w.T + c,
            lambda a, c: ha.relu(a @ w + b + c),
            lambda a, c: (merged(a) @ w + b).reshape(SHAPE),
            lambda a, c: ha.softmax(merged(a) + merged(c)).reshape(SHAPE),
            lambda a, c: ha.concatenate(ha.split(merged(a), 2, 1)[::-1], 1).reshape(SHAPE),
            lambda a, c: (merged(a) - ha.mean(merged(c), 1, keepdims=True)).reshape(SHAPE),
            lambda a, c: (w @ merged(a).T).T.reshape(SHAPE),
            lambda a, c: ha.transpose(ha.transpose(a, (1, 2, 0)) * 2, (2, 0, 1)),
            lambda a, c: ha.sin(ha.broadcast_to(column, SHAPE)) + ha.ones(SHAPE) * 3,
            lambda a, c: ha.layer_norm(a + y, 4, b, b),
            lambda a, c: (a > 0.1).astype("float32") + ha.stop_gradient(c),
        ]
        values = [x, y]
        for _ in range(rng.integers(3, 25)):
            a, c = (values[-1 - min(int(rng.exponential(2)), len(values) - 1)] for _ in range(2))
            values.append(steps[rng.integers(len(steps))](a, c))
        return [values[-1], values[rng.integers(len(values))]]

    return traced(function, x=SHAPE, y=SHAPE, w=(4, 4), b=(4,), column=(3, 1))


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_bits_and_gradients(seed):
    graph = random_graph(seed)
    once = optimized(graph)
    assert_same_bits(graph, once)
    assert_same_bits(graph, optimized(once))
    assert len(kernels(optimized(once))) <= len(kernels(once)) <= len(kernels(graph))
    assert_close_with_gradients(graph, once)
    for training in map(differentiated, (graph, once)):
        assert_same_bits(training, optimized(training))


def test_idle_parameters_and_updates_keep_their_names():
    builder = GraphBuilder()
    with builder.active():
        x = builder.input("x", value_type((3,)))
        unread, same = (builder.parameter(name, x.type, True) for name in ("unread", "same"))
        builder.updates["same"] = same * 1
        graph = builder.finish({"y": ha.where(True, x, unread), "twin": x * 1})
    result = optimized(graph)
    assert (list(result.parameters), list(result.updates)) == (["unread", "same"], ["same"])
    assert_same_bits(graph, result)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x * 1 / 1 - 0.0 + -0.0, []),
        (lambda x: x + 0.0, ["add"]),
        (lambda x: 1 / x, ["divide"]),
        (lambda x: x.T.T.reshape(6).reshape(2, 3), []),
        (lambda x: x * ha.sqrt(ha.full((1, 1), 4.0) / 4), []),
        (lambda x: ha.softmax(x) - ha.softmax(x), ["softmax", "subtract"]),
    ],
)
def test_identities_and_constants_vanish_only_where_the_bits_stay(function, left):
    graph = traced(function, x=(2, 3))
    assert kernel_names(optimized(graph)) == left
    assert_same_bits(graph, optimized(graph), {"x": np.float32([[0.0, -0.0, 1], [np.inf, -2, np.nan]])})


def test_a_product_between_merging_reshapes_keeps_batch_and_sequence_apart():
    def block(x, w, b):
        hidden = ha.gelu(x.reshape(-1, 8) @ w + b)
        return (hidden @ w + b).reshape(x.shape) + x

    graph = optimized(traced(block, x=("batch", "sequence", 8), w=(8, 8), b=(8,)))
    assert [(node.primitive.rows, len(node.inputs)) for node in graph.nodes if node.op == "matmul"] == [(2, 3), (2, 4)]
    assert "reshape" not in [node.op for node in graph.nodes]
    assert not graph.assumptions

"""Only the rows that are read are computed, and they keep their bits."""

import numpy as np
import pytest
from rewrite_harness import assert_close_with_gradients, assert_same_bits, traced

import holdall as ha
from holdall.rewrite.passes import optimized

LENGTH, WIDTH = 70, 132


def layer(x, w, mask):
    query, key, value = (ha.swapaxes((x @ (w * n)).reshape(2, -1, 4, 33), 1, 2) for n in (0.1, 0.2, 0.3))
    attended = ha.scaled_dot_product_attention(query, key, value, ha.where(mask > -1, mask, -np.inf))
    x = ha.layer_norm(x + ha.swapaxes(attended, 1, 2).reshape(x.shape) @ w, WIDTH, w[0])
    return ha.softmax(ha.gelu(x @ w + w[1]) * 0.1)


def product_rows(graph):
    return [node.outputs[0].type.shape[1] for node in graph.nodes if node.op == "matmul"]


def graph_of(read):
    return traced(lambda **inputs: read(layer(**inputs)), x=(2, LENGTH, WIDTH), w=(WIDTH,) * 2, mask=(LENGTH,) * 2)


@pytest.mark.parametrize(("key", "rows"), [(0, 1), (-1, 1), (slice(3, 60, 3), 19), (slice(50, 30, -1), 20)])
def test_a_slice_moves_up_to_the_queries(key, rows):
    graph = graph_of(lambda y: y[:, key])
    narrowed = optimized(graph)
    assert sorted(product_rows(narrowed)) == [rows] * 3 + [LENGTH] * 2
    assert_same_bits(graph, narrowed)
    assert_close_with_gradients(graph, narrowed)


@pytest.mark.parametrize(
    "read", [lambda y: [y[:, 0], y], lambda y: y[:, 0] + y[:, 1], lambda y: y[:, 1:], lambda y: y[..., 0]]
)
def test_rows_that_anything_reads_stay(read):
    graph = graph_of(read)
    assert product_rows(optimized(graph)) == [LENGTH] * 5
    assert_same_bits(graph, optimized(graph))


def test_the_last_of_any_number_of_rows():
    w = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    run = ha.compile(ha.capture(lambda x: ha.tanh(x @ w)[:, -1], ha.TensorType("float32", (2, "length", 8))))
    for length in (1, 2, 90):
        x = np.random.default_rng(length).standard_normal((2, length, 8), np.float32)
        np.testing.assert_allclose(*run({"x": x}).values(), np.tanh(x[:, -1] @ w), atol=1e-5)
        assert run.plan({"x": x.shape}).flops < 2 * (2 * 2 * 8 * 8)

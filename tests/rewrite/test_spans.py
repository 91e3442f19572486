"""A mask becomes spans where that is provably the same, in each spelling, and stays a mask elsewhere."""

import numpy as np
import pytest
import torch
from onnx_harness import assert_agrees, floats
from rewrite_harness import (
    assert_close_with_gradients,
    assert_same_bits,
    differentiated,
    kernels,
    random_feed,
    traced,
    value_type,
)

import holdall as ha
from holdall.ops.attention import attend_positions
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.rotary import rotated
from holdall.rewrite.passes import optimized

LOWEST = float(np.finfo("float32").min)
QUERIES, KEYS = 9, 13


def hiding(visible, fill=-np.inf):
    return ha.where(visible, ha.full((), 0.0), fill)


def filled_again(at, key, real):
    """Padding is filled in where the causal mask hides nothing, as Transformers 4 does."""
    causal = ha.full((QUERIES, KEYS + 1), LOWEST) * (ha.arange(KEYS + 1) > at).astype("float32")
    causal = ha.broadcast_to(causal, (2, 1, *causal.shape))[..., :KEYS]
    return ha.where(ha.equal(causal + real.astype("float32"), 0), LOWEST, causal)


# Each takes the queries' positions as a column, the keys' as a row, and which keys are real. Then comes the width.
BANDS = {
    "causal": (lambda at, key, real: hiding(key <= at), None),
    "strict": (lambda at, key, real: hiding(at - key > 4, LOWEST), None),
    "negated": (lambda at, key, real: ha.where(key > at, -np.inf, ha.full((), 0.0)), None),
    "looking ahead": (lambda at, key, real: hiding(key >= at), None),
    "window": (lambda at, key, real: hiding((key <= at) & (key > at - 3) & real), 3),
    "two sides": (lambda at, key, real: hiding(~((key + 2 < at) | (key - at >= 2))), 4),
    "finite with padding": (lambda at, key, real: hiding((key <= at) & real, LOWEST), None),
    "added padding": (lambda at, key, real: hiding(key <= at) + hiding(real, LOWEST), None),
    "filled again": (filled_again, None),
    "transposed": (lambda at, key, real: hiding(key[:, None] <= at.T).T, None),
    "sliced table": (lambda at, key, real: hiding(ha.arange(20) <= ha.arange(20)[:, None])[4:13, 1:14], None),
    "bias by key": (lambda at, key, real: ha.where(key <= at, ha.sin(key * 1.0), -np.inf), None),
}
OTHERS = {
    "too weak": lambda at, key, real: hiding(key <= at, -9.0),
    "two bands": lambda at, key, real: hiding((key < at - 2) | (key >= at)),
    "two fills": lambda at, key, real: hiding(key <= at, LOWEST) + hiding(real, LOWEST),
    "prefix": lambda at, key, real: hiding((key <= at) | (key < 7)),
    "or padding": lambda at, key, real: hiding((key <= at) | real),
    "steeper": lambda at, key, real: hiding(key <= at + at - 4),
    "reversed": lambda at, key, real: hiding(key[::-1] <= at),
    "unknown sum": lambda at, key, real: hiding(key <= at, LOWEST) + ha.sin(key * 1.0),
}


def masked_graph(mask, built_in):
    def attention(q, k, v, real):
        bias = mask(ha.arange(KEYS - QUERIES, KEYS)[:, None], ha.arange(KEYS), real)
        if built_in:
            return ha.scaled_dot_product_attention(q, k, v, bias)
        weights = ha.softmax(q @ ha.swapaxes(k, 2, 3) + bias)
        return weights @ v

    shapes = {"q": (2, 3, QUERIES, 4), "k": (2, 3, KEYS, 4), "v": (2, 3, KEYS, 5)}
    graph = traced(attention, **shapes, real=value_type((2, 1, 1, KEYS), "bool"))
    feed = random_feed(graph)
    feed["real"][0, ..., :7] = False  # The first queries then see nothing.
    return graph, feed


def attention_of(graph):
    [attention] = [node.primitive for node in graph.nodes if node.op == "attention"]
    return attention


@pytest.mark.parametrize("built_in", [False, True])
@pytest.mark.parametrize("name", BANDS)
def test_a_band_becomes_spans(name, built_in):
    mask, width = BANDS[name]
    graph, feed = masked_graph(mask, built_in or name == "window")
    after = optimized(graph)
    assert attention_of(after).spans.width == width
    assert not [node for node in kernels(after) if node.outputs[0].type.shape[-2:] == (QUERIES, KEYS)]
    assert_close_with_gradients(graph, after, feed)


@pytest.mark.parametrize("name", OTHERS)
def test_other_masks_stay(name):
    graph, feed = masked_graph(OTHERS[name], built_in=True)
    assert attention_of(optimized(graph)).spans is None
    assert_close_with_gradients(graph, optimized(graph), feed)


class CausalWithPast(torch.nn.Module):
    def forward(self, q, k, real):
        at = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
        visible = (torch.arange(k.shape[2]) <= at) & real[:, None, None]
        return torch.nn.functional.scaled_dot_product_attention(q, k, k * 2, visible)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_causal_mask_takes_no_memory_of_length_squared(tmp_path):
    def feed(queries, keys):
        return {"q": floats(2, 2, queries, 4), "k": floats(2, 2, keys, 4), "real": floats(2, keys) < 1}

    axes = {"q": {2: "queries"}, "k": {2: "keys"}, "real": {1: "keys"}}
    example, path = tuple(map(torch.from_numpy, feed(5, 9).values())), tmp_path / "model.onnx"
    torch.onnx.export(CausalWithPast(), example, path, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    model = ha.load(path)
    for sizes in [(7, 7), (1, 300), (40, 290)]:
        assert_agrees(model, path, feed(*sizes))
    shapes = {name: array.shape for name, array in feed(8192, 8192).items()}
    assert ha.compile(model, threads=1).plan(shapes).peak_bytes < 8192**2 // 16


def spelt_out_dropout(q, k, v):
    return ha.dropout(ha.softmax(q @ ha.swapaxes(k, 2, 3)), 0.3) @ v


def built_in_dropout(q, k, v):
    return attend_positions(q, k, v, scale=1, causal=False, dropout=0.3)


@pytest.mark.parametrize("function", [spelt_out_dropout, built_in_dropout])
def test_dropout_inside_the_kernels_draws_what_plain_dropout_does(function):
    shapes = {"q": (2, 3, 5, 4), "k": (2, 3, 300, 4), "v": (2, 3, 300, 5)}
    plain, fused = traced(spelt_out_dropout, **shapes), optimized(traced(function, **shapes))
    assert attention_of(fused).dropout == pytest.approx(0.3)
    assert RANDOM_KEY.name in fused.updates
    assert_close_with_gradients(plain, fused)
    assert_close_with_gradients(differentiated(plain), differentiated(fused))


def test_a_trained_bias_has_a_gradient_only_inside_the_band():
    def attention(q, k, bias):
        mask = ha.where(ha.arange(KEYS) < ha.arange(QUERIES)[:, None], bias, LOWEST)
        return ha.softmax(q @ ha.swapaxes(k, 2, 3) + mask) @ k

    graph = traced(attention, q=(2, 3, QUERIES, 4), k=(2, 3, KEYS, 4), bias=(3, 1, KEYS))
    assert attention_of(optimized(graph)).spans
    assert_close_with_gradients(graph, optimized(graph))
    assert_close_with_gradients(differentiated(graph), differentiated(optimized(graph)))


def test_the_last_position_alone_is_rotated_and_attends():
    def last(q, k, cos, sin):
        return attend_positions(rotated(q, cos, sin, 4), k, k, scale=1, causal=True, window=5, dropout=0.2)[:, :, -1:]

    graph = traced(last, q=(2, 4, KEYS, 4), k=(2, 2, KEYS, 4), cos=(1, KEYS, 2), sin=(1, KEYS, 2))
    assert {node.outputs[0].type.shape[2] for node in optimized(graph).nodes if node.op in ("rotate", "attention")} == {
        1
    }
    assert_same_bits(graph, optimized(graph))

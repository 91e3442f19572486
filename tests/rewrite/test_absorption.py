"""A few queries attend without keys and values, and results and gradients stay what they were."""

import numpy as np
import pytest
from rewrite_harness import assert_close_with_gradients, differentiated, evaluate, kernel_names, random_feed, traced

import holdall as ha
from holdall.ops.attention import Attention, Limits, attend, attend_positions
from holdall.rewrite import RewriterConfig
from holdall.rewrite.absorption import absorb_projections

BATCH, LENGTH, WIDTH, HEADS, FEATURES = 3, 37, 20, 2, 24


def by_heads(x):
    return ha.swapaxes(x.reshape(*x.shape[:2], HEADS, -1), 1, 2)


def attention_graph(queries=1, bias=(HEADS * FEATURES,), masked=True, zero_empty_rows=True, also=lambda key: []):
    def attended(query, x, y, key_weight, value_weight, key_bias, value_bias, mask):
        key, value = x @ key_weight, y @ value_weight.T
        if bias:
            key, value = key + key_bias, value_bias + value
        primitive = Attention(0.05, zero_empty_rows)
        return [
            attend(primitive, query, by_heads(key), by_heads(value), Limits(mask=mask if masked else None)),
            *also(key),
        ]

    return traced(
        attended,
        query=(BATCH, HEADS, queries, FEATURES),
        x=(BATCH, LENGTH, WIDTH),
        y=(BATCH, LENGTH, WIDTH + 1),
        key_weight=(WIDTH, HEADS * FEATURES),
        value_weight=(HEADS * FEATURES, WIDTH + 1),
        key_bias=bias or (),
        value_bias=bias or (),
        mask=(BATCH, 1, queries, LENGTH),
    )


@pytest.mark.parametrize("case", [{}, {"queries": 3}, {"bias": None}, {"masked": False}, {"zero_empty_rows": False}])
def test_no_key_or_value_is_made(case):
    graph = attention_graph(**case)
    absorbed = absorb_projections(graph)
    assert "attention" not in kernel_names(absorbed)
    assert (BATCH, LENGTH, HEADS * FEATURES) not in [node.outputs[0].type.shape for node in absorbed.nodes]
    assert_close_with_gradients(graph, absorbed)


def test_a_query_that_sees_nothing_gives_zeros_and_passes_no_gradient():
    graph = attention_graph()
    feed, absorbed = random_feed(graph), absorb_projections(graph)
    feed["mask"][0], feed["mask"][1, ..., 5:] = -np.inf, -np.inf
    result = evaluate(absorbed, feed)["y0"]
    assert not result[0].any()
    np.testing.assert_allclose(result, evaluate(graph, feed)["y0"], atol=1e-4)
    _, *grads = evaluate(differentiated(absorbed), feed).values()
    assert all(np.isfinite(each).all() for each in grads)


@pytest.mark.parametrize(
    "case", [{"queries": 4}, {"queries": 0}, {"bias": (LENGTH, HEADS * FEATURES)}, {"also": lambda key: [key]}]
)
def test_many_queries_another_kind_of_bias_or_another_reader_keep_the_attention(case):
    graph = attention_graph(**case)
    assert absorb_projections(graph) is graph


def test_a_classifier_trains_as_it_does_with_keys_and_keeps_its_bits_under_a_budget():
    rng = np.random.default_rng(0)
    query, key, value, head = (ha.nn.Linear(HEADS * FEATURES, n) for n in [HEADS * FEATURES] * 3 + [2])

    def classify(x):
        attended = ha.scaled_dot_product_attention(*(by_heads(each(x)) for each in (query, key, value)))
        return head(ha.swapaxes(attended, 1, 2).reshape(x.shape)[:, 0])

    model = ha.capture(classify, ha.TensorType("float32", ("batch", "length", HEADS * FEATURES)))
    batch = {"x": rng.standard_normal((8, 300, HEADS * FEATURES), np.float32), "labels": rng.integers(2, size=8)}

    def losses(**options):
        trainer = ha.Trainer(model, "cross_entropy", optimizer=ha.optim.SGD(lr=0.5), **options)
        return "attention" in kernel_names(trainer.graph), [float(trainer.step(batch)) for _ in range(3)]

    (attends, free), (kept, plain) = losses(), losses(rewriter=RewriterConfig(disable_model_pruning=True))
    assert (attends, kept) == (False, True)
    np.testing.assert_allclose(free, plain, rtol=1e-5)
    assert losses(budget="min", threads=3)[1] == free


def test_spans_and_dropout_are_kept():
    def attended(query, x, weight, other):
        key, value = by_heads(x @ weight), by_heads(x @ other)
        return attend_positions(query, key, value, scale=0.05, causal=True, window=LENGTH // 2, dropout=0.4)

    weights = dict.fromkeys(("weight", "other"), (WIDTH, HEADS * FEATURES))
    graph = traced(attended, query=(BATCH, HEADS, 2, FEATURES), x=(BATCH, LENGTH, WIDTH), **weights)
    assert "attention" not in kernel_names(absorb_projections(graph))
    assert_close_with_gradients(graph, absorb_projections(graph))

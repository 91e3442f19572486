"""What is joined into one kernel call, and what must stay apart."""

import functools

import numpy as np
import pytest
from rewrite_harness import (
    assert_close_with_gradients,
    assert_same_bits,
    differentiated,
    kernel_names,
    kernels,
    random_feed,
    traced,
    value_type,
)

import holdall as ha
from holdall import _native
from holdall.autodiff import gradients
from holdall.ops.builder import GraphBuilder
from holdall.ops.pointwise import Mapped
from holdall.rewrite.fusion import unfused
from holdall.rewrite.passes import optimized


def test_bias_residual_and_relu_join_a_convolution():
    graph = traced(lambda x, w, b: ha.relu(ha.conv2d(x, w, b, padding=1) + x), x=(2, 3, 5, 5), w=(3, 3, 3, 3), b=(3,))
    assert kernel_names(optimized(graph)) == ["conv"]
    assert_same_bits(graph, optimized(graph))
    assert_close_with_gradients(graph, optimized(graph))


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x, w: [y := x @ w, y + x], ["matmul", "add"]),
        (lambda x, w: ha.relu(x @ w) + x, ["matmul", "add"]),
        (lambda x, w: x @ w + x + x + x, ["matmul", "add"]),
        (lambda x, w: x[0] @ w + x, ["matmul", "add"]),
        (lambda x, w: x @ w + x[0], ["matmul", "add"]),
        (lambda x, w: x @ w + ha.softmax(x), ["matmul", "softmax", "add"]),
        (lambda x, w: x @ w + x @ w.T, ["matmul", "matmul"]),
    ],
)
def test_an_epilogue_takes_only_what_costs_nothing(function, left):
    graph = traced(function, x=(2, 3, 4), w=(4, 4))
    assert kernel_names(optimized(graph)) == left
    assert_same_bits(graph, optimized(graph))


@pytest.mark.parametrize(("rows", "rank"), [(1, 8), (50, 8), (250, 256), (7, 257)])
def test_a_product_of_low_rank_is_added_in_place(isa, rows, rank):
    shapes = {"narrow": (rows, rank), "up": (rank, 4133), "x": (rows, 300), "w": (300, 4133)}
    feed = {name: np.random.default_rng(0).standard_normal(shape, "f4") for name, shape in shapes.items()}
    model = ha.capture(lambda narrow, up, x, w: {"y": ha.sum(narrow @ up + x @ w, 0)}, *feed.values())
    fused, plain = (ha.compile(model, optimize=each, threads=2) for each in (True, False))
    assert fused(feed)["y"].tobytes() == plain(feed)["y"].tobytes()
    terms = {each.offset for each in fused.plan(shapes).buffers if each.size == 4 * rows * 4133}
    assert rows == 1 or len(terms) == (1 if rank <= _native.SUM_BLOCK else 2)


def test_two_chains_each_make_a_value_from_what_they_read_anyway():
    graph = differentiated(traced(lambda gate, up, w: (ha.silu(gate) * up) @ w, gate=(3, 4), up=(3, 4), w=(4, 4)))
    assert not [node for node in kernels(optimized(graph)) if node.primitive.name == "sigmoid"]
    assert_same_bits(graph, optimized(graph))


def test_a_small_operand_is_computed_at_its_own_size():
    graph = optimized(traced(lambda x, b: x * ha.exp(ha.broadcast_to(b, x.shape) + 1) + 2, x=(5, 4), b=(4,)))
    assert [node.outputs[0].type.shape for node in kernels(graph)] == [(4,), (5, 4)]


def test_a_reader_between_two_members_makes_no_cycle():
    graph = traced(lambda x: (y := ha.exp(x)) * ha.softmax(y), x=(5, 4))
    assert kernel_names(optimized(graph)) == ["exp", "softmax", "multiply"]


@pytest.mark.parametrize("count", [15, 16, 70])
def test_long_and_wide_chains_are_cut_at_the_kernel_limits(count):
    def chain(**inputs):
        return functools.reduce(lambda total, each: total * (each[0] / 64) + each[1], enumerate(inputs.values()), 1)

    graph = traced(chain, **{f"x{index}": (3,) for index in range(count)})
    for node in kernels(optimized(optimized(graph))):
        assert len(node.inputs) + len(node.outputs) <= _native.MAX_MAP_OPERANDS
        assert node.primitive.program(len(node.inputs), [node.outputs[0].type.dtype])[0] <= _native.MAX_MAP_INSTRUCTIONS
    assert_same_bits(graph, optimized(graph))


def test_a_running_total_is_not_put_off_past_products():
    graph = optimized(traced(lambda x, w: sum(ha.softmax(x @ (w * n)) for n in range(2, 6)), x=(3, 4), w=(4, 4)))
    assert max(len(node.inputs) for node in graph.nodes) == 2


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_keeps_only_its_input_for_the_backward_pass(form):
    graph = optimized(traced(lambda x, w: ha.gelu(x @ w, form) @ w, x=(5, 4), w=(4, 4)))
    forward, backward = (
        node for node in optimized(differentiated(graph)).nodes if {"erf", "tanh"} & set(node.op.split("+"))
    )
    assert (len(forward.inputs), len(forward.outputs)) == (1, 1)
    assert (len(backward.inputs), len(backward.outputs)) == (2, 1)
    assert forward.inputs[0] in backward.inputs


def training_step(optimizer):
    """A tied embedding, a linear layer and cross-entropy, with every weight updated."""
    builder = GraphBuilder()
    with builder.active():
        ids = builder.input("ids", value_type((2, 3), "int64"))
        shapes = {"table": (11, 4), "w": (4, 4), "b": (4,)}
        weights = {name: builder.parameter(name, value_type(shape), True) for name, shape in shapes.items()}
        hidden = ha.linear(ha.embedding(ids, weights["table"]), weights["w"], weights["b"])
        loss = ha.cross_entropy(ha.linear(hidden, weights["table"]), ids)
        builder.updates["step"] = builder.parameter("step", value_type((), "int64"), False) + 1
        coefficients = optimizer._coefficients(builder.updates["step"], builder.input("lr", value_type((), "float64")))
        for (name, weight), grad in zip(weights.items(), gradients(builder, loss, [*weights.values()]), strict=True):
            names = [f"{name}/{slot}" for slot in optimizer._slots]
            slots = [builder.parameter(slot, weight.type, False) for slot in names]
            builder.updates[name], slots = optimizer._updated(weight, grad, slots, coefficients)
            builder.updates.update(zip(names, slots, strict=True))
    return optimized(builder.finish({"loss": loss}))


@pytest.mark.parametrize("optimizer", [ha.optim.SGD(momentum=0.9, weight_decay=0.1), ha.optim.AdamW(amsgrad=True)])
def test_each_weight_is_updated_by_one_call_on_a_gradient_in_its_own_layout(optimizer):
    graph = training_step(optimizer)
    for name, maker in [("table", "scatter_add"), ("w", "matmul"), ("b", "reshape")]:
        node = graph.updates[name].node
        assert set(node.outputs) == {value for key, value in graph.updates.items() if key.split("/")[0] == name}
        assert [x.node.op for x in node.inputs if x.node and x.type.rank] == [maker]
    [scatter] = [node for node in graph.nodes if node.op == "scatter_add"]
    assert scatter.inputs[0].node.op == "matmul"


def test_the_cross_entropy_gradient_is_one_pass_over_the_logits():
    nodes = kernels(training_step(ha.optim.SGD()))
    assert sum(isinstance(node.primitive, Mapped) and node.outputs[0].type.shape == (2, 3, 11) for node in nodes) == 1


def test_rows_scattered_in_place_give_the_same_gradient():
    ids = value_type((2, 3), "int64")
    graph = differentiated(traced(lambda table, ids: ha.embedding(ids, table) @ table.T, table=(5, 4), ids=ids))
    assert_close_with_gradients(graph, optimized(graph))


def test_a_gate_joins_the_product_that_it_gates():
    graph = optimized(traced(lambda x, w: ha.silu(x @ w) * (x @ w.T), x=(3, 4), w=(4, 4)))
    assert kernel_names(graph) == ["matmul", "matmul", "sigmoid+multiply"]


@pytest.mark.parametrize(("taps", "groups", "biased"), [(1, 1, True), (3, 1, False), (3, 56, True), (5, 56, False)])
@pytest.mark.parametrize(("bounds", "left"), [((0, 6), 1), ((-0.0, 6), 2), ((1, 6), 2), ((0, None), 2)])
def test_a_convolution_takes_over_a_clip_from_zero(taps, groups, biased, bounds, left):
    def function(x, w, b):
        return ha.clip(ha.conv2d(x, w, b if biased else None, padding=taps // 2, groups=groups), *bounds)

    graph = traced(function, x=(2, 56, 5, 13), w=(56, 56 // groups, taps, taps), b=(56,))
    feed = {name: x.round() for name, x in random_feed(graph).items()}  # So that many results lie on a bound.
    fused = optimized(graph)
    assert len(kernels(fused)) == left
    assert_same_bits(graph, fused, feed)
    assert_same_bits(graph, unfused(fused), feed)
    assert_close_with_gradients(graph, fused, feed)

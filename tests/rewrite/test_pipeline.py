"""Random graphs keep their bits, their gradients and their names."""

import cProfile
import pstats
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from rewrite_harness import (
    TOGGLES,
    assert_close_with_gradients,
    assert_same_bits,
    differentiated,
    kernel_names,
    kernels,
    only,
    traced,
    value_type,
)

import holdall as ha
from holdall.ops.builder import GraphBuilder
from holdall.rewrite import RewriterConfig, optimize_graph
from holdall.rewrite.config import PASS_NAMES
from holdall.rewrite.passes import optimized, passes_of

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
            lambda a, c: ha.add_n([a, ha.softmax(c), a @ w]),
            lambda a, c: a + ha.sum(ha.constant(np.arange(8, dtype="f").reshape(4, 2)).T * 0.1, 0),
        ]
        values = [x, y]
        for _ in range(rng.integers(3, 25)):
            a, c = (values[-1 - min(int(rng.exponential(2)), len(values) - 1)] for _ in range(2))
            values.append(steps[rng.integers(len(steps))](a, c))
        return [values[-1], values[rng.integers(len(values))]]

    return traced(function, x=SHAPE, y=SHAPE, w=(4, 4), b=(4,), column=(3, 1))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_their_bits_and_gradients(seed):
    graph = random_graph(seed)
    once = optimized(graph)
    assert_same_bits(graph, once)
    assert_same_bits(graph, optimized(once))
    assert len(kernels(optimized(once))) <= len(kernels(once)) <= len(kernels(graph))
    assert_close_with_gradients(graph, once)
    for training in map(differentiated, (graph, once)):
        assert_same_bits(training, optimized(training))


@pytest.mark.parametrize("axes", [None, 0, 1, 3, (0, 1), (2, 3), (0, 2, 3), (1, 2, 3)])
def test_a_sum_keeps_its_bits_when_a_pass_changes_the_layout_of_its_terms(axes):
    def sums(x, row):
        turned = [ha.transpose(x, order) for order in [(3, 2, 1, 0), (0, 3, 1, 2), (1, 0, 2, 3)]]
        terms = [each.reshape(-1).reshape(each.shape) for each in turned]
        terms += [turned[0] * ha.ones(turned[0].shape), ha.tanh(ha.broadcast_to(row, x.shape))]
        return [ha.sum(each, axes) for each in terms]

    graph = traced(sums, x=(9, 20, 17, 35), row=(20, 1, 1))
    assert_same_bits(graph, optimized(graph))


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


@pytest.mark.parametrize("seed", range(12))
def test_each_pass_alone_and_passes_in_any_order_keep_the_bits(seed):
    graph, rng = differentiated(random_graph(100 + seed)), np.random.default_rng(seed)
    configs = [only(disable_model_pruning=False), *(only(**{name: RewriterConfig.ON}) for name in TOGGLES)]
    configs.append(only(memory_optimization=RewriterConfig.HEURISTICS))
    configs.append(RewriterConfig(optimizers=rng.choice(PASS_NAMES, 9).tolist(), meta_optimizer_iterations=seed % 3))
    for config in configs:
        result = optimize_graph(config, graph)
        assert_same_bits(graph, result)
        assert len({node.name for node in result.nodes}) == len(result.nodes)
        assert str(result) == str(optimize_graph(config, graph))
    assert_close_with_gradients(graph, optimize_graph(RewriterConfig(arithmetic_optimization="AGGRESSIVE"), graph))


def test_with_everything_off_the_graph_comes_back_node_for_node():
    graph = differentiated(random_graph(3))
    graph = replace(graph, outputs={"y0": graph.outputs["y0"]})
    result = optimize_graph(only(), graph)
    assert result is not graph
    assert str(result) == str(graph)


def ops_of(graph):
    return [node.op for node in graph.nodes if node.op != "scalar"]


@ha.custom_gradient
def unchanged(x):
    return x, lambda grad: grad


@pytest.mark.parametrize(
    ("field", "function", "left"),
    [
        ("layout_optimizer", lambda x: ha.exp(x.T.T.reshape(6).reshape(2, 3)), ["exp"]),
        ("constant_folding", lambda x: x + ha.exp(ha.constant([[1.0], [2], [3]]).T * 2), ["constant", "add"]),
        ("arithmetic_optimization", lambda x: ha.exp(x) * 1 + ha.exp(x), ["exp", "add"]),
        ("dependency_optimization", lambda x: ha.exp(ha.split(unchanged(x), 1)[0]), ["exp"]),
        ("remapping", lambda x: ha.exp(x) + 1, ["exp+add"]),
    ],
)
def test_each_toggle_does_its_own_work_and_no_other_does(field, function, left):
    graph = traced(function, x=(2, 3))
    assert ops_of(optimize_graph(only(**{field: RewriterConfig.ON}), graph)) == left
    others = optimize_graph(RewriterConfig(**{"remapping": RewriterConfig.OFF, field: RewriterConfig.OFF}), graph)
    assert len(ops_of(others)) > len(left)


def test_pruning_drops_dead_nodes_and_stops_that_stop_nothing():
    graph = traced(lambda x: [ha.stop_gradient(x) * ha.stop_gradient(x > 0), ha.exp(x)], x=(3,))
    graph = replace(graph, outputs={"y0": graph.outputs["y0"]})
    assert ops_of(optimize_graph(only(disable_model_pruning=False), graph)).count("stop_gradient") == 1
    assert "exp" not in ops_of(optimize_graph(RewriterConfig(), graph))
    kept = optimize_graph(RewriterConfig(disable_model_pruning=True), graph)
    assert "exp" in ops_of(kept)
    assert list(kept.outputs) == ["y0"]


def test_aggressive_arithmetic_takes_identities_of_real_numbers():
    graph = traced(lambda x, y: ha.log(ha.exp(x + 0.0)) * 3 / 4 + (y - y) + y * 0, x=(5,), y=(5,))
    result = optimize_graph(RewriterConfig(arithmetic_optimization="AGGRESSIVE", remapping="OFF"), graph)
    assert ops_of(result) == ["multiply"]
    assert_close_with_gradients(graph, result)


def test_a_list_runs_just_its_passes_and_a_second_iteration_finds_more():
    graph = traced(lambda x: x * (ha.ones(()) * 3 - 2), x=(3,))
    config = only(optimizers=["arithmetic", "constfold"])
    assert ops_of(optimize_graph(config, graph)) == []
    config.meta_optimizer_iterations = RewriterConfig.ONE
    assert ops_of(optimize_graph(config, graph)) == ["multiply"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"constant_foldng": 2}, "no field 'constant_foldng'"),
        ({"optimizers": ["constfold", "fast"]}, "no optimizer 'fast'"),
        ({"optimizers": "constfold"}, "a list of names"),
        ({"remapping": False}, "RewriterConfig.DEFAULT, ON, OFF"),
        ({"remapping": RewriterConfig.MANUAL}, "remapping is one of"),
        ({"memory_optimization": 7}, "memory_optimization is one of"),
        ({"memory_optimizer_target_node_name_scope": 3}, "is a str"),
        ({"memory_optimizer_target_node_name_prefix": "a/"}, "no field .* memory_optimizer_target_node_name_scope"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(ha.InputError, match=message):
        ha.function(abs, rewriter=RewriterConfig(**fields))


def test_a_configuration_is_checked_and_copied_when_it_is_used():
    model, config = ha.capture(lambda x: ha.exp(x) + 1, np.ones(3, "f")), only()
    run = ha.compile(model, rewriter=config)
    config.optimizers.append("fast")
    assert (ops_of(run.graph), ops_of(ha.compile(model).graph)) == (["exp", "add"], ["exp+add"])
    for arguments in ((config, model.graph), (only(), model), (model.graph, only())):
        with pytest.raises(ha.InputError):
            optimize_graph(*arguments)


def test_names_stay_and_the_text_shows_settings_and_hints():
    def function(x, w):
        with ha.name_scope("block"), ha.swap():
            y = (x.reshape(6, 4) @ w).reshape(2, 3, 4)
        return ha.sum(y @ w, 1, keepdims=True)

    assert str(optimized(traced(function, x=SHAPE, w=(4, 4)), only(layout_optimizer="ON"))).splitlines()[2:] == [
        "block/matmul: float32[2,3,4] = matmul(relu=False, batch=0, rows=2, terms=1) x w @swap",
        "matmul: float32[2,3,4] = matmul(relu=False, batch=0, rows=2, terms=1) block/matmul w",
        "sum: float32[2,1,4] = sum(axes=[1]) matmul",
        "output y0 = sum",
    ]


def test_onnx_names_are_kept_and_so_are_hints_when_a_model_is_called_in_a_capture(tmp_path):
    def value(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (3, 3))

    nodes = [
        helper.make_node("Gemm", ["x", "x", "x"], ["h"], name="dense", transB=1, alpha=2.0),
        helper.make_node("Softmax", ["h"], ["y"], name="dense_1", axis=0),
    ]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [value("x")], [value("y")])), tmp_path / "m.onnx")
    model = ha.load(tmp_path / "m.onnx")
    for graph in (model.graph, ha.compile(model).graph):
        assert [node.name for node in graph.nodes if "/" not in node.name] == ["dense", "dense_1"]
    hinted = ha.capture(ha.swap()(lambda x: model(x)), np.ones((3, 3), "f"))
    outer = ha.capture(ha.name_scope("outer")(lambda x: hinted(x)), np.ones((3, 3), "f"))
    assert [(node.name, node.hints) for node in outer.graph.nodes] == [
        (f"outer/{node.name}", {"swap"}) for node in model.graph.nodes
    ]


def test_the_work_for_each_node_does_not_grow_with_the_graph():
    def calls_for_each_node(layers):
        def function(x, w):
            for layer in range(layers):
                x = ha.sigmoid(ha.add_n([x, x * x, w]))
                x = x @ w if layer > layers // 2 else x
            return x

        graph, profile = differentiated(traced(function, x=(20, 20), w=(20, 20))), cProfile.Profile()
        profile.runcall(optimize_graph, RewriterConfig(memory_optimization=RewriterConfig.HEURISTICS), graph)
        return pstats.Stats(profile).total_calls / len(graph.nodes)

    assert calls_for_each_node(60) < 1.1 * calls_for_each_node(10)


def test_a_long_chain_needs_no_deep_stack():
    def function(x):
        for _ in range(sys.getrecursionlimit()):
            x = x + x
        with ha.name_scope("gradients"):
            return ha.softmax(x)

    result = optimize_graph(RewriterConfig(memory_optimization=RewriterConfig.HEURISTICS), traced(function, x=(3,)))
    assert sum(node.name.startswith("Recomputed/") for node in result.nodes) == sys.getrecursionlimit()


def test_a_list_of_all_optimizers_reaches_the_passes_that_the_toggles_do():
    toggled, listed = (
        {name for stage in passes_of(RewriterConfig(optimizers=names), memory=True) for name in stage}
        for names in ((), PASS_NAMES)
    )
    assert listed == toggled

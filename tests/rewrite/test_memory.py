"""The memory pass: which nodes it adds, that no bit moves, and that the peak falls."""

from contextlib import nullcontext

import numpy as np
import pytest
from random_programs import random_program
from rewrite_harness import differentiated, only, random_feed, traced

import holdall as ha
from holdall.rewrite import RewriterConfig, optimize_graph
from holdall.rewrite.config import MemOptType
from holdall.runtime import Options, Session

CHEAP = RewriterConfig.RECOMPUTATION_HEURISTICS


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def copies(graph):
    return [node.name for node in graph.nodes if "Recomputed/" in node.name]


def conv_layers(count, hinted=False):
    weight = ha.Variable(normal(5, 5, 5, 5) * 0.05, name="filter")

    def network(x):
        for layer in range(count):
            with ha.name_scope(f"layer_{layer}"):
                x = ha.conv2d(x, weight, padding=2)
                with ha.recompute() if hinted else nullcontext():
                    x = ha.relu(x * 2 + 5 if hinted else x * 2)
        return x

    return network, weight


def conv_step(count, scope="", hinted=False):
    (network, weight), optimizer = conv_layers(count, hinted), ha.optim.Adam(0.001)

    def step(x):
        with ha.GradientTape() as tape:
            loss = ha.mean(network(x))
        with ha.name_scope(scope):
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        return loss

    return ha.capture(step, ha.TensorType("float32", ("batch", 5, 12, 12))).graph


@pytest.mark.parametrize("others", [only, RewriterConfig])
@pytest.mark.parametrize(
    ("scope", "target", "count"),
    [
        ("", "", 20),
        ("optimizer", "gradients/", 20),
        ("foo/bar", "r/gradients/", 0),
        ("foo/bar", "bar/gradients/", 20),
        ("optimizer", "optimizer/gradients/", 20),
    ],
)
def test_cheap_inputs_of_targets_are_recomputed(others, scope, target, count):
    graph = conv_step(10, scope)
    config = others(memory_optimization=CHEAP, memory_optimizer_target_node_name_scope=target)
    result = optimize_graph(config, graph)
    assert (len(copies(graph)), len(copies(result))) == (0, count)
    assert others is not only or len(result.nodes) == len(graph.nodes) + count


@pytest.mark.parametrize("others", [only, RewriterConfig])
def test_hinted_nodes_are_recomputed_even_from_a_fused_graph_and_survive_all_passes(others):
    expected = [f"Recomputed/layer_{layer}/{op}" for layer in (2, 1, 0) for op in ("multiply", "add", "relu")]
    config, graph = others(memory_optimization=RewriterConfig.MANUAL), conv_step(3, hinted=True)
    network = conv_layers(3, hinted=True)[0]
    trainer = ha.Trainer(ha.capture(network, normal(1, 5, 2, 2)), "mse", rewriter=config)
    results = [optimize_graph(config, each) for each in (graph, optimize_graph(RewriterConfig(), graph))]
    for result in (*results, trainer.graph):
        assert copies(result) == expected
        assert copies(optimize_graph(RewriterConfig(memory_optimization=RewriterConfig.MANUAL), result)) == expected
    assert copies(optimize_graph(RewriterConfig(optimizers=["memory"]), graph)) == expected


def test_the_plan_holds_copies_back_until_the_backward_pass_needs_them():
    model = ha.capture(conv_layers(3, hinted=True)[0], normal(2, 5, 12, 12))
    trainer = ha.Trainer(model, "mse", rewriter=RewriterConfig(memory_optimization=RewriterConfig.MANUAL))
    plan = trainer.plan({"x": (2, 5, 12, 12), "labels": (2, 5, 12, 12)})
    ends = {buffer.name: buffer.upper for buffer in plan.buffers}
    assert ends["layer_0/conv"] > ends["layer_1/conv"] > ends["layer_2/conv"]
    assert plan.recomputed_flops > 0


def block_step(hint):
    """A step whose backward pass needs three large values of each block, unless it recomputes or swaps them."""
    weights = [ha.Variable(normal(32, 32, seed=seed) * 0.2) for seed in range(8)]

    def step(x):
        with ha.GradientTape() as tape:
            for weight in weights:
                x = x @ weight
                with hint():
                    x = ha.sigmoid(ha.sigmoid(ha.relu(x)) * 4 - 2)
            loss = ha.mean(x)
        return tape.gradient(loss, weights)

    return step


@pytest.mark.parametrize(
    ("level", "recomputes", "accumulates", "swaps"),
    [
        ("NO_MEM_OPT", "", False, ""),
        ("DEFAULT_MEM_OPT", "", True, "hinted"),
        ("MANUAL", "hinted", False, "hinted"),
        ("RECOMPUTATION_HEURISTICS", "hinted plain", False, ""),
        ("SWAPPING_HEURISTICS", "", False, "hinted plain"),
        ("SCHEDULING_HEURISTICS", "", True, ""),
        ("HEURISTICS", "hinted plain", True, "hinted plain"),
    ],
)
def test_what_each_level_turns_on(level, recomputes, accumulates, swaps):
    def text(function):
        return str(optimize_graph(only(memory_optimization=level), ha.capture(function, normal(64, 32)).graph))

    plain = text(block_step(nullcontext))
    assert ("Recomputed/" in text(block_step(ha.recompute))) == ("hinted" in recomputes)
    assert ("Recomputed/" in plain) == ("plain" in recomputes)
    assert ("= add_n x" not in text(lambda x: ha.add_n([x, x, x]))) == accumulates
    assert ("= swap_in" in text(block_step(ha.swap))) == ("hinted" in swaps)
    assert ("= swap_in" in plain) == ("plain" in swaps)


def wide_sum(x):
    return ha.add_n([ha.softmax(x * scale) for scale in range(1, 20)])


@pytest.mark.parametrize("others", [only, RewriterConfig])
@pytest.mark.parametrize(
    ("level", "function"),
    [
        ("MANUAL", block_step(ha.recompute)),
        ("MANUAL", block_step(ha.swap)),
        ("RECOMPUTATION_HEURISTICS", block_step(nullcontext)),
        ("SWAPPING_HEURISTICS", block_step(nullcontext)),
        ("SCHEDULING_HEURISTICS", wide_sum),
    ],
)
def test_the_peak_falls_and_the_bits_stay(others, level, function, spill_dir):
    x = normal(2048, 32)
    before, after = (
        ha.function(function, rewriter=others(memory_optimization=each), spill_dir=spill_dir, threads=1)
        for each in ("NO_MEM_OPT", level)
    )
    np.testing.assert_array_equal(after(x), before(x))
    assert after.plan(x).peak_bytes < 0.7 * before.plan(x).peak_bytes
    stored = [node.outputs[0].type.nbytes for node in after.graph.nodes if node.op == "swap_out"]
    assert after.plan(x).written_bytes == after.plan(x).read_bytes == sum(stored)


def test_a_swap_uses_the_spill_file_at_any_size_unless_that_is_forbidden(spill_dir, tmp_path):
    def function(x):
        with ha.swap():
            doubled = x * 2
        return ha.softmax(x + doubled) + doubled[:, ::-1]

    model = ha.capture(function, ha.TensorType("float32", ("rows", 4)))
    graph = optimize_graph(only(memory_optimization=RewriterConfig.MANUAL), model.graph)
    assert [node.name for node in graph.nodes if node.op.startswith("swap")] == [
        "swap_out_multiply",
        "swap_in_multiply",
    ]
    runs = [ha.compile(each, spill_dir=spill_dir, threads=1) for each in (model, model.with_graph(graph))]
    for name in ("swapped.onnx", "swapped.hold"):
        model.with_graph(graph).save(tmp_path / name)
    idle = [ha.compile(model, spill=False), ha.compile(model, optimize=False)]
    idle += [ha.compile(ha.load(path)) for path in tmp_path.glob("swapped.*")]
    for x in (normal(3, 4), normal(5000, 4)):
        for run in runs + idle:
            np.testing.assert_array_equal(run({"x": x})["output"], function(ha.constant(x)))
            assert run.plan({"x": x.shape}).written_bytes == (x.nbytes if run in runs else 0)


class Noisy(ha.nn.Module):
    def __init__(self):
        self.filters = [ha.Variable(normal(4, 4, 3, 3, seed=seed) * 0.2) for seed in range(3)]
        self.norms = [ha.nn.BatchNorm2d(4) for _ in self.filters]

    def forward(self, x):
        for weight, norm, hint in zip(self.filters, self.norms, (ha.recompute, ha.swap, nullcontext), strict=True):
            with hint():
                x = x + ha.conv2d(ha.dropout(ha.relu(norm(x)), 0.3), weight, padding=1)
        return ha.mean(x, (2, 3))


@pytest.mark.parametrize("others", [only, RewriterConfig])
def test_two_steps_with_dropout_and_batch_statistics_keep_their_bits(others, spill_dir):
    batch = {"x": normal(6, 4, 12, 12), "labels": np.arange(6) % 4}
    model = ha.capture(Noisy().forward, batch["x"])

    def trained(level):
        config = others(memory_optimization=level)
        trainer = ha.Trainer(model, optimizer=ha.optim.Adam(0.01), rewriter=config, spill_dir=spill_dir, threads=1)
        losses = [trainer.step(batch) for _ in range(2)]
        return losses, {name: array.tobytes() for name, array in trainer.model.weights.items()}

    expected = trained(RewriterConfig.NO_MEM_OPT)
    for level in MemOptType:
        assert trained(level) == expected


def test_a_recomputed_dropout_repeats_its_mask_and_the_next_step_draws_another():
    def step(x):
        with ha.GradientTape() as tape:
            tape.watch(x)
            y = ha.recompute_grad(ha.dropout)(x)
        return y, tape.gradient(y, x)

    run = ha.function(step, rewriter=RewriterConfig(memory_optimization=RewriterConfig.MANUAL))
    first, second = run(np.ones(1000, "f")), run(np.ones(1000, "f"))
    assert "Recomputed/uniform" in copies(run.graph)
    np.testing.assert_array_equal(*first)
    np.testing.assert_array_equal(*second)
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize("seed", range(4, 9))
def test_random_networks_with_random_hints_keep_their_bits_at_any_level_and_budget(seed, tmp_path, spill_dir):
    program, rng = random_program(seed, tmp_path), np.random.default_rng(seed)
    expected = program.bits(program.session(optimize=False))
    for node in program.graph.nodes:
        node.hints = frozenset(hint for hint, share in (("recompute", 0.5), ("swap", 0.1)) if rng.random() < share)
    config = RewriterConfig(memory_optimization=int(rng.integers(2, 6)), remapping=int(rng.integers(3)))
    if config.remapping == RewriterConfig.OFF:  # Then `compile` fuses what has been recomputed and swapped.
        program, config = program._replace(graph=optimize_graph(config, program.graph)), None
    free = program.session(rewriter=config, spill_dir=spill_dir, threads=1)
    assert program.bits(free) == expected
    least = (
        program.session(rewriter=config, budget="min", spill_dir=spill_dir, threads=1).plan(program.shapes).peak_bytes
    )
    budget = (least + free.plan(program.shapes).peak_bytes) // 2
    assert program.bits(program.session(rewriter=config, budget=budget, spill_dir=spill_dir, threads=1)) == expected


@pytest.mark.parametrize("seed", range(25))
def test_sums_keep_their_bits_whatever_layouts_meet_in_what_is_fused_or_recomputed(seed, spill_dir):
    rng, shape = np.random.default_rng(seed), (3, 6, 6, 6)

    def function(x, kernel, w):
        steps = [
            lambda a, c: a * ha.sigmoid(c),
            lambda a, c: ha.relu(c + ha.conv2d(a, kernel * 0.1, padding=1)),
            lambda a, c: c + a @ w,
            lambda a, c: ha.transpose(a, (0, *rng.permutation([1, 2, 3]).tolist())),
            lambda a, c: a - ha.mean(c, (0, 2, 3), keepdims=True),
            lambda a, c: ha.add_n([a, c[:, ::-1], x]),
        ]
        values = [x]
        for _ in range(8):
            values.append(steps[rng.integers(len(steps))](values[-1], values[rng.integers(len(values))]))
        return [ha.sum(values[-1]), values[rng.integers(len(values))]]

    graph = differentiated(traced(function, x=shape, kernel=(6, 6, 3, 3), w=(6, 6)))

    def bits(config):
        session = Session(graph, {}, Options(threads=1, spill_dir=spill_dir, rewriter=config))
        return [array.tobytes() for array in session.run(random_feed(graph)).values()]

    assert bits(only()) == bits(None) == bits(RewriterConfig(memory_optimization=RewriterConfig.HEURISTICS))

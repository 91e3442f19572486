"""ONNX graphs whose course or sizes depend on data, against ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_harness import assert_close, build, floats, loaded, run, run_peer, trainable

import holdall as ha
from holdall import lite, ort


def ints(*entries):
    return np.array(entries, np.int64)


def number(value, dtype=np.int64):
    return np.array(value, dtype)


def feeds(**choices):
    return [dict(zip(choices, row, strict=True)) for row in zip(*choices.values(), strict=True)]


X = floats(4, 6)
MASKED = """(float[n,m] x) => (int64[2,k] at, float[k] kept, float[] rows) {
    zero = Constant<value_float=0.5>()  mask = Greater(x, zero)  at = NonZero(mask)
    points = Transpose(at)  found = GatherND(x, points)  kept = Exp(found)
    axis = Constant<value_ints=[1]>()  best = ReduceMax<keepdims=0>(x, axis)  good = Greater(best, zero)
    rows = Compress<axis=0>(x, good) }"""
BRANCHES = """(float[n,6] x, bool c) => (float[] y) {
    y = If(c) <then_branch = a () => (float[] t) { t = MatMul(x, w) },
               else_branch = b () => (float[] e) { e = Concat<axis=0>(x, x) }> }"""
RANKS = """(float[n,6] x, bool c) => (float[] y) {
    z = If(c) <then_branch = a () => (float[] t) { s = Constant<value_ints=[2,2,6]>()  t = Reshape(x, s) },
               else_branch = b () => (float[] e) { e = Neg(x) }>
    y = MatMul(z, w) }"""
GROWING = """(float[n,6] x, int64 limit) => (float[] all, float[] sums) {
    all, sums = Loop(limit, , x) <body = b (int64 i, bool go, float[] rows) => (bool more, float[] next, float[6] sum) {
        axis = Constant<value_ints=[0]>()  last = ReduceSum(rows, axis)  new = MatMul(last, w)  row = Tanh(new)
        next = Concat<axis=0>(rows, row)  sum = Squeeze(row, axis)
        count = Size(next)  most = Constant<value_int=50>()  more = Less(count, most) }> }"""
WINDOWS = """(float[n,6] x, int64 limit) => (float[] total) {
    start = ConstantOfShape(six)
    total = Loop(limit, , start) <body = b (int64 i, bool go, float[] sum) => (bool more, float[] next) {
        more = Identity(go)  one = Constant<value_ints=[1]>()  from = Reshape(i, one)  to = Add(from, one)
        row = Slice(x, from, to)  zero = Constant<value_float=0.0>()  up = Greater(row, zero)  at = NonZero(up)
        count = Size(at)  weight = Cast<to=1>(count)  part = Mul(row, weight)  next = Add(sum, part) }> }"""
LISTS = """(float[n,6] x, int64[n] counts) => (float[] y) {
    rows = SplitToSequence(x)  none = SequenceEmpty()  turns = SequenceLength(rows)
    all = Loop(turns, , none) <body = b (int64 i, bool go, seq(float[]) done) => (bool more, seq(float[]) next) {
        more = Identity(go)  row = SequenceAt(rows, i)  times = Gather(counts, i)  one = Constant<value_ints=[1]>()
        first = Reshape(times, one)  shape = Concat<axis=0>(first, one)  copies = Tile(row, shape)
        next = SequenceInsert(done, copies) }>
    y = ConcatFromSequence<axis=0>(all) }"""
SCANNED = """(float[n,6] x) => (float[6] last, float[6,n] all) {
    start = ConstantOfShape(six)
    last, all = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (float[6] state, float[6] row) => (float[6] next, float[6] seen) {
            mixed = MatMul(state, w)  sum = Add(mixed, row)  next = Tanh(sum)  seen = Neg(next) }> }"""
SPOKEN = """(float[n] lengths) => (float[] y) {
    total = ReduceSum<keepdims=0>(lengths)  zero = Constant<value_float=0.0>()  one = Constant<value_float=1.0>()
    frames = Range(zero, total, one)  ends = CumSum(lengths, along)  column = Unsqueeze(ends, final)
    inside = Less(frames, column)  y = Cast<to=1>(inside) }"""
BOXES = """(float[b,n,4] boxes, float[b,c,n] scores, int64[1] most) => (int64[k,3] y) {
    overlap = Constant<value_floats=[0.2]>()  least = Constant<value_floats=[0.1]>()
    y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
UNIQUE = """(int64[n] x) => (int64[] y, int64[] first, int64[] back, int64[] counts) {
    y, first, back, counts = Unique<sorted=0>(x) }"""
CONTAINERS = """(float[n,6] x, int64 at) => (float[] y, bool has) {
    two = Constant<value_int=2>()  thirds = SplitToSequence<axis=1>(x, two)  fewer = SequenceErase(thirds, at)
    maybe = Optional(fewer)  has = OptionalHasElement(maybe)  parts = OptionalGetElement(maybe)
    raised = SequenceMap(parts) <body = b (float[] part) => (float[] up) { up = Exp(part) }>
    y = ConcatFromSequence<axis=0, new_axis=1>(raised) }"""


def one_node(node, **types):
    inputs = ", ".join(f"{kind} {name}" for name, kind in types.items())
    return f"(float[n,6] x, {inputs}) => (float[] y) {{ z = {node}  y = Relu(z) }}"


CASES = {
    "masked": (MASKED, feeds(x=[X, floats(3, 2), X * 0, X * 0 + 1, floats(0, 2)])),
    "branches": (BRANCHES, feeds(x=[X, X, floats(1, 6)], c=[number(flag, bool) for flag in (1, 0, 1)])),
    "ranks": (RANKS, feeds(x=[X, X, floats(3, 6)], c=[number(flag, bool) for flag in (1, 0, 0)])),
    "growing": (GROWING, feeds(x=[X, X, floats(1, 6), X], limit=[*map(number, (2, 100, 3, 0))])),
    "windows": (WINDOWS, feeds(x=[X, floats(9, 6)], limit=[number(3), number(9)])),
    "lists": (LISTS, feeds(x=[X, floats(2, 6)], counts=[ints(1, 0, 3, 2), ints(2, 2)])),
    "scanned": (SCANNED, feeds(x=[X, floats(1, 6), floats(30, 6)])),
    "spoken": (SPOKEN, feeds(lengths=[np.array(each, "f4") for each in ([2, 1, 3], [0.5], [0, 0])])),
    "boxes": (
        BOXES,
        feeds(
            boxes=[floats(2, 30, 4)] * 3,
            scores=[floats(2, 3, 30)] * 2 + [floats(2, 1, 30) - 9],
            most=[*map(ints, (99, 2, 5))],
        ),
    ),
    "reshape": (
        one_node("Reshape(x, s)", s="int64[2]"),
        feeds(x=[X] * 4, s=[ints(3, 8), ints(-1, 2), ints(0, 6), ints(2, 12)]),
    ),
    "expand": (
        one_node("Expand(x, s)", s="int64[3]"),
        feeds(x=[X] * 3, s=[ints(2, 4, 6), ints(3, 1, 1), ints(0, 1, 6)]),
    ),
    "pad": (
        one_node("Pad(x, p)", p="int64[4]"),
        feeds(x=[X] * 3, p=[ints(1, 0, 2, 3), ints(-1, 2, 0, -3), ints(0, 0, 0, 0)]),
    ),
    "tile": (one_node("Tile(x, r)", r="int64[2]"), feeds(x=[X] * 2, r=[ints(2, 1), ints(1, 3)])),
    "filled": (one_node("ConstantOfShape(s)", s="int64[2]"), feeds(x=[X] * 2, s=[ints(2, 1), ints(0, 3)])),
    "axes": (one_node("ReduceSum(x, a)", a="int64[1]"), feeds(x=[X] * 3, a=[ints(0), ints(-1), ints(0)])),
    "scales": (
        one_node("Resize(x, , s)", s="float[2]"),
        feeds(x=[X] * 2, s=[np.array([1, k], "f4") for k in (2, 0.5)]),
    ),
    "containers": (CONTAINERS, feeds(x=[X, X[:1]], at=[number(0), number(-1)])),
    "unique": (UNIQUE, feeds(x=[ints(3, 1, 3, 2, 1, 3), ints(5), ints(2, 2)])),
    "slice": (
        one_node("Slice(x, a, b, final, s)", a="int64[1]", b="int64[1]", s="int64[1]"),
        feeds(
            x=[X] * 4,
            a=[*map(ints, (1, -2, 9, 4))],
            b=[*map(ints, (2**63 - 1, -(2**63), 2, 1))],
            s=[*map(ints, (2, -1, -2, 1))],
        ),
    ),
}


def built(name):
    return build(CASES[name][0], w=floats(6, 6), six=ints(6), along=number(0), final=ints(-1))


@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_onnx_runtime_at_every_budget(name, tmp_path):
    model = loaded(tmp_path, built(name))
    fastest, smallest = (ha.compile(model, budget=budget, threads=1) for budget in (None, "min"))
    for feed in CASES[name][1]:
        outputs = fastest(feed)
        assert_close(outputs, run_peer(tmp_path / "model.onnx", feed))
        assert_close(smallest(feed), outputs, tolerance=0)
        assert_close({key: tensor.numpy() for key, tensor in model(feed).items()}, outputs)


@pytest.mark.parametrize("name", ["masked", "branches", "growing", "scanned", "spoken", "boxes"])
def test_new_numbers_need_no_new_import(name, tmp_path, monkeypatch):
    model = loaded(tmp_path, built(name))
    monkeypatch.delattr("holdall.formats.onnx.importer.Importer._run_graph")
    for feed in CASES[name][1][:3]:
        run(model, feed)


@pytest.mark.parametrize("name", ["masked", "branches", "growing", "scanned", "spoken", "boxes", "unique"])
def test_stages_survive_both_formats(name, tmp_path):
    model = loaded(tmp_path, built(name))
    model.save(tmp_path / "model.hold")
    held = ha.load(tmp_path / "model.hold")
    held.save(tmp_path / "again.onnx")
    for feed in CASES[name][1][:4]:
        expected = run(model, feed)
        assert_close(run(held, feed), expected, tolerance=0)
        assert_close(run_peer(tmp_path / "again.onnx", feed), expected)


def test_a_file_of_vocabulary_2_is_still_read():
    """It counts the halvings that bring x below 1, and gives the positions of the entries that then pass a half."""
    model = ha.load(Path(__file__).parents[1] / "version-2-stages.hold")
    for x, turns, positions in ([[8, 1, 12], 4, [2]], [[0.75, 0.6], 0, [0, 1]], [[-4], 0, [0]]):
        outputs = run(model, {"x": np.array(x, "f4")})
        assert (outputs["turns"], outputs["at"].tolist()) == (turns, [positions])


def test_a_model_that_is_built_as_it_runs_has_no_hold_file(tmp_path):
    with pytest.raises(ha.InputError, match=r"built anew.*\.onnx"):
        loaded(tmp_path, built("axes")).save(tmp_path / "model.hold")


def test_the_serving_doors_take_shapes_from_the_run(tmp_path):
    network = lite.Network()
    network.load_model(loaded(tmp_path, built("masked")))
    session = ort.InferenceSession(tmp_path / "model.onnx")
    for feed in CASES["masked"][1][:4]:
        expected = run_peer(tmp_path / "model.onnx", feed)
        network.get_input_tensor(0).set_data_by_copy(feed["x"])
        network.forward()
        network.wait()
        assert_close({name: network.get_output_tensor(i).to_numpy() for i, name in enumerate(expected)}, expected)
        assert_close(dict(zip(expected, session.run(None, feed), strict=True)), expected)


def test_the_command_line_holds_the_process_to_its_budget(tmp_path):
    onnx.save(built("tile"), tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", x=X, r=ints(4000, 200))

    def figures(command, budget):
        arguments = [command, tmp_path / "model.onnx", "--input", tmp_path / "feed.npz", "--budget", budget, "--json"]
        done = subprocess.run([sys.executable, "-m", "holdall", *map(str, arguments)], capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout), done.stderr

    status, planned, note = figures("plan", "min")
    assert status == 0 and "stages" in note
    status, refused, _ = figures("run", planned["process_bytes"] + (8 << 20))
    assert status == 3
    status, ran, _ = figures("run", refused["minimum_bytes"])
    assert status == 0
    assert 76_800_000 <= ran["peak_bytes"] < ran["measured_process_bytes"] <= refused["minimum_bytes"]


def test_an_empty_cache_costs_one_import_for_all_lengths(tmp_path, monkeypatch):
    text = "(float[p,6] past, float[n,6] x) => (float[] y) { y = Concat<axis=0>(past, x) }"
    compiled = ha.compile(loaded(tmp_path, build(text)))
    compiled({"past": X[:0], "x": X})
    monkeypatch.delattr("holdall.formats.onnx.importer.Importer._run_graph")
    np.testing.assert_array_equal(compiled({"past": X[:0], "x": X[:3]})["y"], X[:3])


def test_scan_of_opset_8_has_a_batch_axis(tmp_path):
    text = """(float[2,3] first, float[2,4,3] x) => (float[2,3] last, float[2,4,3] all) {
        last, all = Scan(, first, x) <num_scan_inputs=1, directions=[1],
            body = b (float[3] sum, float[3] row) => (float[3] next, float[3] seen) {
                next = Add(sum, row)  seen = Neg(next) }> }"""
    feed = {"first": floats(2, 3), "x": floats(2, 4, 3)}
    assert_close(run(loaded(tmp_path, build(text, opset=8)), feed), run_peer(tmp_path / "model.onnx", feed))


def test_a_negative_real_bin_has_the_phase_pi_as_exporters_spell_it(tmp_path):
    text = """(float[1,20,1] x) => (bool[] above) {
        hop = Constant<value_int=5>()  width = Constant<value_int=20>()  bins = STFT(x, hop, , width)
        one = Constant<value_int=1>()  imaginary = Gather<axis=3>(bins, one)
        zero = Constant<value_float=0.0>()  above = Greater(imaginary, zero) }"""
    model = loaded(tmp_path, build(text))
    assert [run(model, {"x": abs(floats(1, 20, 1)) * sign})["above"][0, 0, 0] for sign in (-1, 1)] == [True, False]


def test_nesting_has_a_limit(tmp_path):
    def nested(depth):
        graph = "y0 = Neg(x)"
        for level in range(1, depth + 1):
            branches = f"then_branch = a () => (float[] y{level - 1}) {{ {graph} }}"
            graph = f"y{level} = If(c) <{branches}, else_branch = b () => (float[] e{level}) {{ e{level} = Abs(x) }}>"
        return build(f"(float[n,6] x, bool c) => (float[] y) {{ {graph}  y = Identity(y{depth}) }}")

    np.testing.assert_array_equal(run(loaded(tmp_path, nested(24)), {"x": X, "c": number(1, bool)})["y"], -X)
    with pytest.raises(ha.ModelError, match="30"):
        loaded(tmp_path, nested(31))


def test_what_only_the_data_rules_out_is_an_input_error(tmp_path):
    compiled = ha.compile(loaded(tmp_path, built("reshape")))
    with pytest.raises(ha.InputError, match=r"Reshape.*\[5,5\]"):
        compiled({"x": X, "s": ints(5, 5)})
    assert compiled({"x": X, "s": ints(24, 1)})["y"].shape == (24, 1)


def test_a_size_from_data_is_held_to_the_budget(tmp_path):
    model, feed = loaded(tmp_path, built("tile")), {"x": X, "r": ints(1000, 100)}
    with pytest.raises(ha.BudgetError) as refusal:
        ha.compile(model, budget="1MiB")(feed)
    assert 9_600_000 <= refusal.value.minimum_bytes < 20_000_000
    assert ha.compile(model, budget=refusal.value.minimum_bytes)(feed)["y"].shape == (4000, 600)


def test_weights_inside_branches_stay_on_disk_and_train(tmp_path):
    proto = build(BRANCHES.replace("[n,6]", "[n,40]").replace("Concat<axis=0>(x, x)", "MatMul(x, w)"))
    for seed, attribute in enumerate(proto.graph.node[0].attribute):
        attribute.g.initializer.append(onnx.numpy_helper.from_array(floats(40, 40, seed=seed), "w"))
    model, feed = loaded(tmp_path, proto), {"x": floats(3, 40), "c": number(1, bool)}
    assert len(trainable(model)) == 2
    assert ha.compile(model, budget="min").plan({"x": (3, 40), "c": ()}).read_bytes
    trainer = ha.Trainer(model, "mse", ha.optim.SGD(0.1))
    losses = [trainer.step({**feed, "labels": floats(3, 40, seed=2)}) for _ in range(2)]
    assert losses[1] < losses[0]
    assert sum(np.array_equal(model.weights[key], weight) for key, weight in trainer.model.weights.items()) == 1
    trainer.model.save(tmp_path / "tuned.onnx")
    assert_close(run(trainer.model, feed), run_peer(tmp_path / "tuned.onnx", feed))


def test_a_half_precision_weight_is_not_carried_decoded_into_nested_graphs(tmp_path):
    text = """(float16[1,512] x, bool c, int64 turns) => (float16[] y) {
        y = Loop(turns, , x) <body = b (int64 i, bool go, float16[1,512] v) => (bool more, float16[1,512] next) {
            more = Identity(go)
            next = If(c) <then_branch = t () => (float16[1,512] p) { p = MatMul(v, w) },
                          else_branch = e () => (float16[1,512] q) { q = Neg(v) }> }> }"""
    w, x = (floats(512, 512) / 23).astype("f2"), floats(1, 512).astype("f2")
    compiled = ha.compile(loaded(tmp_path, build(text, w=w)), budget=w.nbytes * 3 // 2)
    y = compiled({"x": x, "c": number(1, bool), "turns": number(2)})["y"]
    np.testing.assert_allclose(y, x.astype("f4") @ w.astype("f4") @ w.astype("f4"), atol=1e-2)


def test_gradient_of_a_scan_is_that_of_its_turns(tmp_path):
    model = loaded(tmp_path, built("scanned"))

    def gradient(x):
        with ha.GradientTape() as tape:
            tape.watch(x)
            outputs = model(x)
            total = ha.sum(outputs["last"]) + ha.sum(outputs["all"] * X.T)
        return tape.gradient(total, x)

    np.testing.assert_allclose(ha.function(gradient)(X), gradient(ha.constant(X)), rtol=1e-4, atol=1e-6)


def test_an_unsupported_operator_in_a_branch_is_refused_at_load(tmp_path):
    with pytest.raises(ha.ModelError, match="StringNormalizer"):
        loaded(tmp_path, build(BRANCHES.replace("MatMul(x, w)", "StringNormalizer(x)")))

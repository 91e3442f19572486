"""Weights that a .hold file stores in panels: the same numbers and bits, read in place."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import small_models as small
from hold_harness import assert_same_bits, put_together, reloaded, taken_apart
from onnx_harness import assert_agrees, build, floats, loaded, run
from safetensors import safe_open

import holdall as ha
from holdall.ir.weights import CHUNK_BYTES

WITH_PANELS = Path(__file__).with_name("version-1-panels.hold")  # Of `two_layers`, 5 to 32 to 16 wide.
NARROW, WIDE = 304, 1104


def two_layers(inputs=NARROW, hidden=WIDE, outputs=NARROW):
    text = f"""(float[n,{inputs}] x) => (float[n,{outputs}] y) {{
        z = MatMul(x, up)  h = Tanh(z)  y = Gemm<transB=1>(h, down, bias) }}"""
    return build(text, **small.random_weights(up=(inputs, hidden), down=(outputs, hidden), bias=(outputs,)))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One model, from ONNX and from .hold."""
    folder = tmp_path_factory.mktemp("panels")
    model = loaded(folder, two_layers())
    return model, reloaded(model, folder)


def layouts(folder):
    named = taken_apart(folder / "model.hold")[0]["__metadata__"]["holdall.layouts"]
    return {name: layout for name, layout in named.items() if layout != "plain"}


def as_the_manual_says(path):
    with safe_open(path, "np") as file:
        for name, layout in json.loads(file.metadata()["holdall.layouts"]).items():
            if layout != "plain":
                matrix = np.concatenate(file.get_tensor(name), axis=1)
                yield name, {"panels16": matrix, "transposed_panels16": matrix.T}[layout]


def test_the_layouts_are_as_documented(tmp_path, pair):
    pair[0].save(tmp_path / "model.hold")
    assert layouts(tmp_path) == {"up": "panels16", "down": "transposed_panels16"}
    assert_same_bits(dict(as_the_manual_says(tmp_path / "model.hold")), {x: pair[0].weights[x] for x in ("up", "down")})


def test_a_released_file_with_panels_still_runs():
    model, x = ha.load(WITH_PANELS), floats(3, 5)
    weights = dict(as_the_manual_says(WITH_PANELS))
    expected = np.tanh(x @ weights["up"]) @ weights["down"].T + model.weights["bias"]
    np.testing.assert_allclose(run(model, {"x": x})["y"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["up", "down"])
def test_any_stretch_is_read_in_plain_order(pair, name):
    expected, weight = pair[0].weights[name].tobytes(), pair[1].store[name]
    assert pair[1].weights[name].tobytes() == b"".join(map(bytes, weight.chunks())) == expected
    for start, end in [
        (0, 0),
        (5, 6),
        *np.sort(np.random.default_rng(0).integers(len(expected), size=(20, 2))).tolist(),
    ]:
        weight.read_into(target := np.empty(end - start, np.uint8), start)
        assert target.tobytes() == expected[start:end]


def test_it_converts_to_every_format_and_runs_eagerly(tmp_path, pair):
    feed = {"x": floats(3, NARROW)}
    assert_same_bits(reloaded(pair[1], tmp_path).weights, pair[0].weights)
    pair[1].save(tmp_path / "again.onnx")
    assert_agrees(pair[0], tmp_path / "again.onnx", feed)
    assert pair[1](feed)["y"].numpy().tobytes() == pair[0](feed)["y"].numpy().tobytes()


def test_writing_and_reading_take_about_a_chunk(tmp_path):
    model = reloaded(loaded(tmp_path, two_layers(1024, 2048, 1024)), tmp_path)
    tracemalloc.start()
    try:
        model.save(tmp_path / "again.hold")
        assert tracemalloc.get_traced_memory()[1] < 3 * CHUNK_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [0, 1, 9, 150])
def test_every_budget_has_the_bits_of_onnx_and_takes_no_more(pair, rows):
    feed, shapes = {"x": floats(rows, NARROW)}, {"x": (rows, NARROW)}
    expected = run(pair[0], feed)
    for threads in 1, 3:
        theirs, free = (ha.compile(model, threads=threads).plan(shapes) for model in pair)
        assert free.shared_bytes == free.weight_bytes == theirs.weight_bytes
        assert free.arena_bytes <= theirs.arena_bytes
        theirs, least = (ha.compile(x, threads=threads, budget="min").plan(shapes).peak_bytes for x in pair)
        assert least <= theirs
        for budget in None, *np.linspace(least, free.peak_bytes, 6, dtype=int).tolist():
            assert_same_bits(ha.compile(pair[1], threads=threads, budget=budget)(feed), expected)


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("part", [{}, {"lora": 2}, {"freeze": "down"}, {"freeze": "up"}], ids=str)
def test_training_has_the_bits_of_onnx_and_copies_no_frozen_weight(tmp_path, pair, part, budget):
    batch = {"x": floats(40, NARROW), "labels": np.arange(40)}
    trainers = [ha.Trainer(model, budget=budget, threads=2, seed=0, **part) for model in pair]
    theirs, ours = (each.plan({name: x.shape for name, x in batch.items()}) for each in trainers)
    assert ours.peak_bytes <= theirs.peak_bytes
    expected, actual = ([each.step(batch), each.step(batch), each.evaluate(batch)] for each in trainers)
    assert actual == expected
    assert_same_bits(reloaded(trainers[1].model, tmp_path).weights, trainers[0].model.weights)


@pytest.mark.parametrize("sizes", [(1030, 16, 16), (16, 1040, 16), (528, 32, 528), (1, 16384, 32)], ids=str)
def test_no_budget_cuts_inside_a_panel(tmp_path, sizes):
    model = loaded(tmp_path, two_layers(*sizes))
    again, batch = reloaded(model, tmp_path), {"x": floats(1, sizes[0]), "labels": np.array([3])}
    assert layouts(tmp_path)
    assert_same_bits(ha.compile(again, budget="min")({"x": batch["x"]}), run(model, {"x": batch["x"]}))
    theirs, ours = ha.Trainer(model, lora=1, seed=0), ha.Trainer(again, lora=1, seed=0, budget="min")
    assert [ours.step(batch), ours.step(batch)] == [theirs.step(batch), theirs.step(batch)]


@pytest.mark.parametrize("budget", [None, "min"])
def test_another_graph_may_read_them_in_any_way(pair, budget):
    weights = small.variables(pair[0].weights)

    def other(x):
        up, down = weights["up"], weights["down"]
        products = [x @ down, x @ up @ up.T, x @ up[:, 16:48], x[:, :9] @ up[:9], up.T @ x.T, up.T @ down]
        return [*products, up, down.T, up * down, down[np.array([3, 200])], up.reshape(WIDE, NARROW).sum(0)]

    graph, feed = ha.capture(other, ha.TensorType("f4", ("n", NARROW))).graph, {"x": floats(20, NARROW)}
    theirs, ours = (ha.compile(model.with_graph(graph), budget=budget)(feed) for model in pair)
    assert_same_bits(ours, theirs)


def test_only_what_products_alone_read_is_stored_in_panels(tmp_path):
    shapes = {"ragged": (128, 136), "small": (128, 16), "long": (1, 16400)}
    square = dict.fromkeys(["twice", "tied", "both", "left", "updated", "given"], (128, 128))
    w = small.variables(small.random_weights(**shapes, **square))
    double = ha.Variable(np.ones((128, 128)), name="double")

    def model(x):
        products = [x @ w[name] for name in ("ragged", "small", *square) if name != "left"]
        w["updated"].assign(ha.zeros((128, 128)))
        others = [x.astype("f8") @ double, x[:, :1] @ w["long"], w["tied"][0], x @ w["both"].T, w["left"] @ x.T]
        return [*products, *others, -x @ w["twice"], w["given"]]

    ha.capture(model, floats(2, 128)).save(tmp_path / "model.hold")
    assert layouts(tmp_path) == {"twice": "panels16"}


def test_branches_and_loops_read_panels(tmp_path):
    text = """(float[n,128] x, bool flag, int64 turns) => (float[n,128] y) {
        first = If(flag) <then_branch = yes () => (float[n,128] a) { a = MatMul(x, inner) },
                          else_branch = no () => (float[n,128] b) { b = Neg(x) }>
        y = Loop(turns, "", first) <body = body (int64 i, bool go, float[] old) => (bool on, float[] new) {
            on = Identity(go)  new = Gemm<transB=1>(old, turning) }> }"""
    model = loaded(tmp_path, build(text, **small.random_weights(inner=(128, 128), turning=(128, 128))))
    again = reloaded(model, tmp_path)
    assert layouts(tmp_path) == {"inner": "panels16", "turning": "transposed_panels16"}
    feed = {"x": floats(3, 128), "flag": np.array(True), "turns": np.array(2)}
    for budget in None, "min":
        assert_same_bits(ha.compile(again, budget=budget)(feed), run(model, feed))


@pytest.mark.parametrize(
    ("name", "layout", "entry"),
    [
        ("bias", "panels16", {}),
        ("up", "panels16", {"shape": [2, 16, 5]}),
        ("up", "panels16", {"shape": [5, 32]}),
        ("up", "panels16", {"shape": [1, 10, 16]}),
        ("up", "panels16", {"dtype": "I32"}),
        ("up", "panels16", {"shape": [0, 5, 16], "data_offsets": [0, 0]}),
        ("up", "transposed_panels16", {"shape": [2, 0, 16], "data_offsets": [0, 0]}),
        ("up", "transposed_panels16", {}),
        ("up", "plain", {}),
        ("up", ["panels16"], {}),
    ],
)
def test_a_layout_that_does_not_fit_its_tensor_is_refused(tmp_path, name, layout, entry):
    header, data = taken_apart(WITH_PANELS)
    header["__metadata__"]["holdall.layouts"][name] = layout
    header[name].update(entry)
    with pytest.raises(ha.ModelError, match=r"is damaged|in the layout"):
        ha.load(put_together(tmp_path / "model.hold", header, data))


def test_a_file_that_is_cut_short_while_open_is_an_error(tmp_path):
    model = reloaded(loaded(tmp_path, two_layers()), tmp_path)
    (tmp_path / "model.hold").write_bytes(b"")
    with pytest.raises(ha.ModelError, match="cut short"):
        model.weights["up"]

"""The .hold format: what survives it, who else can read it, and what damage does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import small_models as small
from captured_cases import FUNCTIONS, TRANSFORMS, captured
from hold_harness import assert_same_bits, put_together, reloaded, taken_apart
from onnx_harness import assert_agrees, assert_close, build, floats, loaded, refused, run, trainable
from safetensors import safe_open
from safetensors.numpy import save_file

import holdall as ha
from holdall.formats.hold.vocabulary import BUILDERS
from holdall.ops.attention import attend_positions
from holdall.ops.rotary import rotated

FIRST_VERSION = Path(__file__).with_name("version-1.hold")
THIRD_VERSION = Path(__file__).with_name("version-3-attention.hold")  # Of `third_version_source`.
SECOND_VERSION = Path(__file__).with_name("version-2.hold")  # Of `second_version_source`.


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_keeps_its_bits_and_its_symbolic_shapes(tmp_path, name):
    model, shapes = captured(name, lambda graph: graph)
    again = reloaded(model, tmp_path)
    assert (again.inputs, again.outputs, trainable(again)) == (model.inputs, model.outputs, trainable(model))
    ours, theirs = ha.compile(again, threads=1), ha.compile(model, threads=1)
    for shape in shapes:
        assert_same_bits(ours({"x": floats(*shape)}), theirs({"x": floats(*shape)}))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fused_and_private_nodes_are_spelt_out(tmp_path, name):
    model, shapes = captured(name, TRANSFORMS[-1])
    feed = {"x": floats(*shapes[0])}
    assert_close(run(reloaded(model, tmp_path), feed), run(model, feed), 1e-4)
    nodes = taken_apart(tmp_path / "model.hold")[0]["__metadata__"]["holdall.graph"]["nodes"]
    assert not [node["op"] for node in nodes if "+" in node["op"] or node["op"].endswith("_grad")]


def test_the_manual_lists_the_vocabulary():
    manual = (Path(__file__).parents[2] / "docs" / "hold-format.md").read_text()
    assert not [name for name in BUILDERS if f"`{name}`" not in manual]


def test_ties_flags_and_metadata_survive_and_the_model_trains(tmp_path):
    table = floats(70, 40)
    text = "(int64[n] ids) => (float[n,70] y) { e = Gather(table, ids) z = MatMul(e, head) y = Mul(z, half) }"
    proto = build(text, table=table, head=table.T.copy(), half=np.float32(0.5))
    proto.metadata_props.add(key="classes", value='["é", "<b>"]')
    model = loaded(tmp_path, proto)
    again = reloaded(model, tmp_path)
    assert (list(again.weights), trainable(again), again.metadata) == (["table"], {"table"}, model.metadata)

    batch = {"ids": np.arange(6), "labels": np.arange(6)[::-1]}
    trainers = [ha.Trainer(each, loss="cross_entropy", optimizer=ha.optim.SGD(lr=0.1)) for each in (model, again)]
    expected, actual = ([trainer.step(batch) for _ in range(3)] for trainer in trainers)
    assert actual == expected
    trainers[1].model.save(tmp_path / "tuned.onnx")
    assert_agrees(trainers[0].model, tmp_path / "tuned.onnx", {"ids": np.arange(9)})
    assert ha.load(tmp_path / "tuned.onnx").metadata == model.metadata


def test_updates_and_awkward_weights_survive(tmp_path):
    total = ha.Variable([0.0, -0.0], name="__metadata__", trainable=False)
    others = [ha.Variable(np.ones(3, "i1"), name="x"), ha.Variable(np.ones(0, "f8"), name="none")]

    def count(x):
        total.assign_add(x)
        return {"x": total * np.inf, "rest": ha.concatenate(others), "flag": ha.full(2, True)}

    model = ha.capture(count, floats(2))
    ours, theirs = ha.compile(reloaded(model, tmp_path)), ha.compile(model)
    for step in ([1, 2], [-3, -2]):
        assert_same_bits(ours({"x": np.float32(step)}), theirs({"x": np.float32(step)}))


def test_sizes_that_the_graph_was_not_built_for(tmp_path):
    again = reloaded(ha.capture(lambda x: x[:, :5] * 2, ha.TensorType("f4", ("b", "n"))), tmp_path)
    assert run(again, {"x": floats(0, 7)})["output"].shape == (0, 5)
    with pytest.raises(ha.InputError, match="n >= 5"):
        run(again, {"x": floats(2, 3)})


def test_it_is_a_safetensors_file_with_its_data_on_a_page(tmp_path):
    model = small.language_model()
    model.save(tmp_path / "model.hold")
    with safe_open(tmp_path / "model.hold", "np") as file:
        assert file.metadata()["holdall.format"] == "1"
        assert json.loads(file.metadata()["holdall.layouts"]) == dict.fromkeys(model.weights, "plain")
        assert_same_bits({name: file.get_tensor(name) for name in model.weights}, model.weights)
    assert (8 + int.from_bytes((tmp_path / "model.hold").read_bytes()[:8], "little")) % 4096 == 0


def test_a_file_of_the_first_version_still_runs_and_needs_no_protobuf():
    script = (
        "import sys, holdall as ha; model = ha.load(sys.argv[1]);"
        "print(ha.compile(model)({'input_ids': [[3, 1, 4], [1, 5, 9]]})['logits'].tolist());"
        "assert not [name for name in sys.modules if name.split('.')[0] in ('onnx', 'google')]"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script, FIRST_VERSION], env=environment)
    with safe_open(FIRST_VERSION, "np") as file:
        weights = {name: file.get_tensor(name) for name in ("table", "w", "b")}
    expected = small.language_logits(np, weights, np.array([[3, 1, 4], [1, 5, 9]]))
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-6)


def second_version_source():
    text = """(float[t,2,3] x, int64 turns)
        => (float[t,1,2,1] doubled, float[t,2,2] best, int64[t,2,2] places, int32[t,2,3] bits, int64[3,n] found) {
        hiddens, last, memory = LSTM<hidden_size=1>(x, w4, r4)
        states = GRU<hidden_size=1, linear_before_reset=1>(x, w3, r3)
        joined = Sum(hiddens, memory, states)  angles = Atan(joined)
        marked = ScatterND<reduction="max">(angles, row, update)
        doubled = Loop(turns, "", marked) <body = body (int64 i, bool go, float[] a) => (bool on, float[] b) {
            on = Identity(go)  b = Add(a, a) }>
        best, places = TopK(x, two)
        whole = BitCast<to=6>(x)  bits = BitwiseAnd(whole, seven)
        positive = Relu(x)  found = NonZero(positive) }"""
    weights = {f"{name}{gates}": floats(1, gates, size) for name, size in (("w", 3), ("r", 1)) for gates in (3, 4)}
    return build(text, 26, row=[[0]], update=floats(1, 1, 2, 1), two=[2], seven=np.int32(7), **weights)


def test_a_file_of_vocabulary_2_still_runs(tmp_path):
    onnx.save(second_version_source(), tmp_path / "source.onnx")
    assert_agrees(ha.load(SECOND_VERSION), tmp_path / "source.onnx", {"x": floats(5, 2, 3), "turns": np.array(3)})


def third_version_source():
    def attention(q, k, cos, sin, real):
        turned = rotated(q, cos, sin, 4), rotated(k, cos, sin, 4, interleaved=True)
        limits = {"scale": 0.5, "causal": True, "window": 3, "real_keys": real}
        return {
            "y": attend_positions(*turned, k, **limits),
            "dropped": attend_positions(*turned, k, **limits, dropout=0.5),
        }

    shapes = (2, 4, "n", 6), (2, 2, "n", 6), (1, "n", 2), (1, "n", 2)
    return ha.capture(attention, *(ha.TensorType("f4", shape) for shape in shapes), ha.TensorType("bool", (2, "n")))


def test_a_file_of_vocabulary_3_still_attends_and_rotates(tmp_path):
    source, feed = third_version_source(), {"q": floats(2, 4, 7, 6), "k": floats(2, 2, 7, 6), "real": floats(2, 7) < 1}
    feed |= {"cos": np.cos(floats(1, 7, 2)), "sin": np.sin(floats(1, 7, 2))}
    source.save(tmp_path / "source.onnx")
    y, dropped = onnxruntime.InferenceSession(tmp_path / "source.onnx").run(["y", "dropped"], feed)
    results = run(ha.load(THIRD_VERSION), feed)
    np.testing.assert_allclose(results["y"], y, atol=1e-5)
    for each in (results["dropped"], dropped):  # The first query sees one key, which is dropped or doubled.
        ratios = each[:, :, 0, 0][feed["real"][:, 0]] / y[:, :, 0, 0][feed["real"][:, 0]]
        assert set(ratios.round(3).flat) <= {0, 2}


def test_a_file_states_the_oldest_vocabulary_that_will_do(tmp_path):
    for model, version in (ha.capture(ha.relu, floats(2)), 1), (loaded(tmp_path, second_version_source()), 2):
        model.save(tmp_path / "model.hold")
        assert taken_apart(tmp_path / "model.hold")[0]["__metadata__"]["holdall.graph"]["vocabulary"] == version


def test_its_own_file_is_never_replaced(tmp_path):
    again = reloaded(ha.capture(ha.relu, floats(2)), tmp_path)
    with pytest.raises(ha.InputError, match="loaded from"):
        again.save(tmp_path / "model.hold")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda notes: notes.update({"holdall.format": 3}), "format 3.*upgrade"),
        (lambda notes: notes["holdall.graph"].update(vocabulary=9), "vocabulary 9.*upgrade"),
        (lambda notes: notes["holdall.layouts"].update(w="packed"), "'w' in the layout 'packed'"),
        (lambda notes: notes["holdall.graph"]["nodes"][0].update(op="fused"), "fused: there is no such operator"),
        (lambda notes: notes["holdall.graph"]["nodes"][0].update(extra=1), "no attribute 'extra'"),
    ],
)
def test_what_is_unknown_is_refused_by_name(tmp_path, edit, message):
    header, data = taken_apart(FIRST_VERSION)
    edit(header["__metadata__"])
    with pytest.raises(ha.ModelError, match=message):
        ha.load(put_together(tmp_path / "model.hold", header, data))


def test_weights_alone_are_no_model(tmp_path):
    save_file({"w": floats(2)}, tmp_path / "model.safetensors")
    with pytest.raises(ha.ModelError, match="no graph"):
        ha.load(tmp_path / "model.safetensors")


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    whole, path = FIRST_VERSION.read_bytes(), tmp_path / "bad.hold"
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        refused(path, "cut short|empty")


def test_a_constant_is_held_once_however_many_nodes_name_it(tmp_path):
    first, second = np.arange(5000, dtype="f4"), -np.arange(5000, dtype="f4")
    model = ha.capture(lambda x: x * first + second, first)
    model.save(tmp_path / "model.hold")
    header, data = taken_apart(tmp_path / "model.hold")
    one, other = (node for node in header["__metadata__"]["holdall.graph"]["nodes"] if node["op"] == "constant")
    other["tensor"] = one["tensor"]
    nodes = ha.load(put_together(tmp_path / "shared.hold", header, data)).graph.nodes
    assert np.shares_memory(*(node.primitive.array for node in nodes if node.op == "constant"))

"""An initializer that is also an input is that input's default."""

import numpy as np
import onnxruntime
import pytest
from onnx_harness import assert_close, build, floats, loaded, run_peer, trainable

import holdall as ha
from holdall import ort
from holdall.cli import main

TEXT = """(float[n,40] x, float[40,40] w, float[40] ones, int64[2] shape) => (float[?,?] y) {
    p = MatMul(x, w)  q = Mul(p, ones)  r = Add(q, ones)  y = Reshape(r, shape) }"""
STORED = {"w": floats(40, 40), "ones": np.ones(40, "f4"), "shape": np.int64([-1, 20])}
OTHERS = {"w": floats(40, 40, seed=1), "ones": floats(40), "shape": np.int64([8, -1])}
X = {"x": floats(3, 40)}


@pytest.fixture
def model(tmp_path):
    return loaded(tmp_path, build(TEXT, **STORED))


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_feed_overrides_it_for_one_call(model, tmp_path, budget):
    compiled = ha.compile(model, budget=budget)
    for names in ([], ["w"], [], ["ones"], ["shape"], [*OTHERS], []):
        feed = X | {name: OTHERS[name] for name in names}
        expected = run_peer(tmp_path / "model.onnx", feed)
        assert_close(compiled(feed), expected)
        assert_close({"y": model(feed)["y"].numpy()}, expected)
    assert list(model.inputs) == ["x"]
    assert "w" in trainable(model)


def test_it_is_fed_through_the_session_of_onnx_runtime(model, tmp_path):
    ours, theirs = (engine.InferenceSession(str(tmp_path / "model.onnx")) for engine in (ort, onnxruntime))
    listed, expected = ([(x.name, x.type, x.shape) for x in y.get_overridable_initializers()] for y in (ours, theirs))
    assert sorted(listed) == sorted(expected)
    assert [each.name for each in ours.get_inputs()] == ["x"]
    np.testing.assert_allclose(ours.run(None, X | OTHERS)[0], theirs.run(None, X | OTHERS)[0], atol=1e-4)


def test_it_is_fed_from_a_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feed = X | {"w": OTHERS["w"]}
    np.savez("feed.npz", **feed)
    assert main(["run", "model.onnx", "--input", "feed.npz", "--output", "y.npy"]) == 0
    assert_close({"y": np.load("y.npy")}, run_peer("model.onnx", feed))


def test_a_wrong_feed_is_refused_and_the_next_call_works(model):
    compiled = ha.compile(model)
    before = compiled(X)
    with pytest.raises(ha.InputError, match=r"'w' must have the shape \[40,40\]"):
        compiled(X | {"w": floats(4, 4)})
    assert_close(compiled(X), before, 0)


def test_one_of_two_equal_matrices_can_be_fed_alone(tmp_path):
    text = "(int64[n] i, float[7,4] table) => (float[n,7] y) { e = Gather(table, i)  y = MatMul(e, head) }"
    model = loaded(tmp_path, build(text, table=floats(7, 4), head=floats(7, 4).T))
    feed = {"i": np.array([3, 0]), "table": floats(7, 4, seed=1)}
    assert_close(ha.compile(model)(feed), run_peer(tmp_path / "model.onnx", feed))

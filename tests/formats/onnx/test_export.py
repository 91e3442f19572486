"""Captured graphs, their fused forms and their gradients, as ONNX Runtime runs them and as we load them again."""

import numpy as np
import onnx
import pytest
from captured_cases import FUNCTIONS, TRANSFORMS, captured
from onnx_harness import assert_agrees, assert_close, floats, run, run_peer, trainable

import holdall as ha


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_primitive_has_a_form_in_onnx(tmp_path, name, transform):
    (model, shapes), path = captured(name, transform), tmp_path / "model.onnx"
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    again = ha.load(path)
    assert (again.inputs, again.outputs, trainable(again)) == (model.inputs, model.outputs, trainable(model))
    for shape in shapes:
        feed = {"x": floats(*shape)}
        assert_agrees(model, path, feed, 1e-4)
        assert_close(run(again, feed), run(model, feed), 1e-4)


def test_variables_come_back_as_they_were(tmp_path):
    variables = [
        ha.Variable(2.0, name="gain"),
        ha.Variable(np.zeros(4, "f4"), name="shared"),
        ha.Variable(floats(4), name="frozen", trainable=False),
        ha.Variable([1, 2, 3, 4], name="output"),
    ]
    model = ha.capture(lambda x: {"x": x, "y": ha.add_n([x * each + each for each in variables])}, floats(4))
    model.save(tmp_path / "model.onnx")
    again = ha.load(tmp_path / "model.onnx")
    assert (list(again.weights), trainable(again)) == (list(model.weights), {"gain", "shared"})
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(4)})


def test_dropout_still_drops(tmp_path):
    ha.capture(lambda x: ha.dropout(x, 0.25), floats(4000)).save(tmp_path / "model.onnx")
    feed = {"x": np.ones(4000, "f4")}
    for outputs in (run_peer(tmp_path / "model.onnx", feed), run(ha.load(tmp_path / "model.onnx"), feed)):
        assert 0.2 < np.mean(outputs["output"] == 0) < 0.3


def test_assignments_are_refused(tmp_path):
    total = ha.Variable(0.0, name="total")
    with pytest.raises(ha.InputError, match="assigns 'total'"):
        ha.capture(lambda x: total.assign_add(x), 1.0).save(tmp_path / "model.onnx")

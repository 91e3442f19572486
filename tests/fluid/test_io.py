import os

import numpy as np
import pytest
from fluid_harness import bits, start, value
from onnx_harness import assert_agrees, floats

import holdall as ha
import holdall.fluid as fluid
from holdall.cli import main
from holdall.fluid import layers as L

FEED = {"x": floats(6, 3)}


@pytest.fixture
def trained():
    """An executor that has taken a step, a prediction and its loss."""
    attr = fluid.ParamAttr("../w", learning_rate=0.5, regularizer=fluid.regularizer.L2Decay(0.1))
    y = L.fc(L.dropout(L.batch_norm(L.fc(L.data("x", [3]), 4, param_attr=attr)), 0.5), 2)
    loss = L.mean(L.square(y))
    fluid.optimizer.Adam(0.1).minimize(loss)
    exe = start()
    exe.run(feed=FEED)
    return exe, y, loss


@pytest.mark.parametrize("filename", [None, "all"])
def test_training_resumes_from_the_persistables(tmp_path, trained, filename):
    exe, _, loss = trained
    fluid.io.save_persistables(exe, tmp_path / "saved", filename=filename)
    expected = [exe.run(None, FEED, loss)[0] for _ in range(3)]
    with fluid.scope_guard(fluid.Scope()):
        fluid.io.load_persistables(exe, tmp_path / "saved", filename=filename)
        assert bits(exe.run(None, FEED, loss)[0] for _ in range(3)) == bits(expected)
    assert os.listdir(tmp_path) == ["saved"]


def test_a_load_that_fails_changes_nothing(tmp_path, trained):
    exe, program = trained[0], fluid.default_main_program()
    fluid.io.save_params(exe, tmp_path)
    assert len(os.listdir(tmp_path)) == len(program.all_parameters()) == 8
    saved = value("fc_0.b_0")
    start()
    with pytest.raises(ha.InputError, match=r"dropout_0\.tmp_0@STEP"):
        fluid.io.load_persistables(exe, tmp_path)
    with pytest.raises(ha.InputError, match=r"float32\[4\].*fc_0.b_0: float32\[5\]"):
        fluid.io.load_vars(exe, tmp_path, vars=[fluid.Program().global_block().create_var("fc_0.b_0", shape=[5])])
    assert not value("batch_norm_0.w_1").any()
    fluid.io.load_vars(exe, tmp_path, predicate=lambda variable: variable.name == "fc_0.b_0")
    assert bits([value("fc_0.b_0")]) == bits([saved])


def test_an_inference_model_opens_in_fluid_in_holdall_and_on_the_command_line(tmp_path, trained):
    (exe, y, _), folder, original = trained, tmp_path / "model", fluid.default_main_program()
    text, expected = str(original), exe.run(original.clone(for_test=True), FEED, y)
    assert fluid.io.save_inference_model(folder, ["x"], [y], exe) == [y.name]
    assert str(original) == text

    with fluid.scope_guard(fluid.Scope()):
        program, feeds, fetches = fluid.io.load_inference_model(folder, exe)
        assert (feeds, bits(exe.run(program, FEED, fetches))) == (["x"], bits(expected))
        for old, new in zip(original.all_parameters(), program.all_parameters(), strict=True):
            assert new.to_string(True, with_details=True) == old.to_string(True, with_details=True)
        fluid.io.save_inference_model(folder, feeds, fetches, exe, program)

    model = ha.load(folder)
    assert model.inputs["x"].shape == ("batch", 3)
    np.savez(tmp_path / "feed.npz", **FEED)
    assert main(["run", str(folder), "--input", str(tmp_path / "feed.npz"), "--output", str(tmp_path / "y.npy")]) == 0
    assert bits([np.load(tmp_path / "y.npy")]) == bits(expected)
    model.save(tmp_path / "model.onnx")
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(1, 3)})


def test_a_loaded_model_can_be_cut_anywhere_and_tuned_under_fresh_names(tmp_path, trained):
    exe, y, _ = trained
    fluid.io.save_inference_model(tmp_path, "fc_0.tmp_1", y, exe, model_filename="head")
    startup, feed = fluid.Program(), {"fc_0.tmp_1": floats(5, 4)}
    with fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
        program, _, [y] = fluid.io.load_inference_model(tmp_path, exe, "head")
        with fluid.program_guard(program, startup):
            loss = L.mean(L.square(L.fc(L.fc(y, 3), 1)))
            fluid.optimizer.SGD(0.02).minimize(loss)
        exe.run(startup)
        first, second = (exe.run(program, feed, loss)[0] for _ in range(2))
    assert second < first


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path, trained):
    exe, y, _ = trained
    with pytest.raises(ValueError, match="'x'"):
        fluid.io.save_inference_model(tmp_path / "model", [], [y], exe)
    with pytest.raises(ValueError, match="no folder"):
        fluid.io.load_inference_model(tmp_path / "model", exe)
    with fluid.scope_guard(fluid.Scope()), pytest.raises(ValueError, match="w' is not initialized"):
        fluid.io.save_params(exe, tmp_path / "model")
    assert not os.listdir(tmp_path)

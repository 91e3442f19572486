import numpy as np
import pytest
from onnx_harness import floats, run, trainable

import holdall as ha


def test_capture_names_inputs_outputs_and_weights():
    w, steps = ha.Variable(floats(3, 2), name="w"), ha.Variable(0, name="steps")

    def forward(x, *extras, gain=2):
        steps.assign_add(1)
        return {"y": x @ w * gain + extras[0] + extras[1]}

    model = ha.capture(forward, ha.TensorType("float32", ("batch", 3)), ha.constant([1.0, 2.0]), 0.5)
    assert {name: str(each) for name, each in {**model.inputs, **model.outputs}.items()} == {
        "x": "float32[batch,3]",
        "extras_0": "float32[2]",
        "extras_1": "float32[]",
        "y": "float32[batch,2]",
    }
    assert (set(model.weights), trainable(model), list(model.graph.updates)) == ({"w", "steps"}, {"w"}, ["steps"])
    assert int(steps) == 0


def test_results_without_names_are_numbered():
    assert list(ha.capture(ha.relu, floats(2)).outputs) == ["output"]
    assert list(ha.capture(lambda x: (x, -x), floats(2)).outputs) == ["output_0", "output_1"]


def test_a_model_keeps_the_numbers_that_it_was_captured_with():
    w = ha.Variable([1.0, 2.0], name="w")
    model = ha.capture(lambda x: x * w, floats(2))
    w.assign([5.0, 6.0])
    np.testing.assert_array_equal(run(model, {"x": np.ones(2, "f4")})["output"], [1, 2])
    with pytest.raises(ValueError, match="read-only"):
        model.weights["w"][0] = 0


def test_shapes_that_break_an_assumption_are_captured_again():
    model = ha.capture(lambda x: x[:5] * 2, ha.TensorType("float32", ("n",)))
    for count in (9, 3):
        np.testing.assert_array_equal(run(model, {"x": floats(count)})["output"], floats(count)[:5] * 2)


@pytest.mark.parametrize(
    "examples", [(), (1.0, 2.0), ("text",), (ha.TensorType("float16", (2,)),), (ha.TensorType("float32", (-1,)),)]
)
def test_examples_that_do_not_fit_are_refused(examples):
    with pytest.raises(ha.InputError):
        ha.capture(ha.relu, *examples)


def test_another_graph_needs_the_same_weights():
    w = ha.Variable(floats(2), name="w")
    weighted, plain = ha.capture(lambda x: x * w, floats(2)), ha.capture(ha.relu, floats(2))
    assert not weighted.with_graph(plain.graph).weights
    with pytest.raises(ha.InputError, match=r"w: float32\[2\]"):
        plain.with_graph(weighted.graph)

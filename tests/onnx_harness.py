"""Small ONNX files written as text, and running them here and in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import holdall as ha


def build(text, opset=20, functions="", **initializers):
    """A model from ONNX's text form of a graph: `(float[n,3] x) => (float[n,3] y) { y = Relu(x) }`."""
    if onnx.__version__.startswith("1.17.") and ', ""' in text + functions:
        pytest.skip("the text parser of onnx 1.17 has no way to leave an input out")
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} main {text} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def loaded(folder, model, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return ha.load(folder / "model.onnx")


def refused(path, problem):
    with pytest.raises(ha.ModelError, match=problem) as caught:
        ha.load(path)
    assert "\n" not in str(caught.value)


def run(model, feed):
    return ha.compile(model, threads=1)(feed)


def run_peer(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def assert_close(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        scale = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1e-30)
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance * scale, strict=True, err_msg=name)


def assert_agrees(model, path, feed, tolerance=1e-5):
    assert_close(run(model, feed), run_peer(path, feed), tolerance)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f4")


def trainable(model):
    return {name for name, parameter in model.graph.parameters.items() if parameter.trainable}

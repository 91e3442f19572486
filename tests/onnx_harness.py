"""Small ONNX files written as text, and running them here and in ONNX Runtime."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import holdall as ha


def build(text, opset=20, functions="", **initializers):
    """A model from ONNX's text form of a graph: `(float[n,3] x) => (float[n,3] y) { y = Relu(x) }`."""
    if onnx.__version__.startswith("1.17.") and any(gap in text + functions for gap in (', ""', "(, ")):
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


class Fixed(NamedTuple):
    """An input of a node that is stored in the file."""

    array: object


def one_node(op, *inputs, opset=22, outputs=1, free="", **attributes):
    """A model of one node, and its feed. `outputs` is a count or names; `free` names the first input's sizes."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"in{index}" for index, x in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    stored = [numpy_helper.from_array(np.asarray(x.array), name) for name, x in given.items() if isinstance(x, Fixed)]
    feed = {name: np.asarray(x) for name, x in given.items() if name and not isinstance(x, Fixed)}
    shapes = {name: [*free, *x.shape[len(free) :]] if name == "in0" else x.shape for name, x in feed.items()}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shapes[name])
        for name, x in feed.items()
    ]
    results = [f"out{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "main", ports, [onnx.ValueInfoProto(name=name) for name in results if name], stored
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feed


def assert_node_agrees(folder, op, *inputs, tolerance=1e-5, **options):
    proto, feed = one_node(op, *inputs, **options)
    assert_agrees(loaded(folder, proto), folder / "model.onnx", feed, tolerance)

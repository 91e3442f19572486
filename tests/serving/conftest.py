import onnx
import pytest
from onnx_harness import build, floats


@pytest.fixture
def path(tmp_path):
    """Two layers with 1 MiB of weights, and two outputs."""
    text = """(float[n,64] x) => (float[n,64] y, float[n] total) {
        h = MatMul(x, up)  r = Relu(h)  y = MatMul(r, down)  total = ReduceSum<keepdims=0>(x, last) }"""
    model = build(text, up=floats(64, 2048), down=floats(2048, 64), last=[1])
    model.producer_name = "tests"
    model.metadata_props.add(key="labels", value="a,b")
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"

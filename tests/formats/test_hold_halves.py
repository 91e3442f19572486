"""Weights of 16 bits in .hold files, as they are written now and as they were before."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from hold_harness import assert_same_bits, put_together, reloaded, taken_apart
from onnx_harness import assert_close, build, loaded, run, run_peer
from safetensors import safe_open

import holdall as ha

# Both are of `source`. The first holds uint16 tensors, which `widen` and `coded_matmul` read.
AS_INTEGERS, AS_HALVES = (Path(__file__).with_name(f"format-{version}-halves.hold") for version in (1, 2))
NUMBERS = np.sin(np.arange(1200, dtype="f8")).round(2)
TABLE, MATRIX = NUMBERS.reshape(40, 30).astype(ml_dtypes.bfloat16), NUMBERS.reshape(30, 40).astype("f2")
FEED = {"ids": np.array([3, 39, 0])}
EXPECTED = {"y": (TABLE.astype("f8")[FEED["ids"]] @ MATRIX.astype("f8") * MATRIX.astype("f8").max(0)).astype("f4")}


def source():
    text = """(int64[n] ids) => (float[n,40] y) {
        t = Cast<to=1>(table)  m = Cast<to=1>(matrix)  rows = Gather(t, ids)  p = MatMul(rows, m)
        most = ReduceMax<axes=[0]>(m)  y = Mul(p, most) }"""
    return build(text, 17, table=TABLE, matrix=MATRIX)


@pytest.mark.parametrize("path", [AS_INTEGERS, AS_HALVES])
def test_stored_files_run_on_their_bits_and_can_be_saved_again(path, tmp_path):
    model = ha.load(path)
    for each in (model, reloaded(model, tmp_path)):
        assert_close(run(each, FEED), EXPECTED, 1e-6)
        plan = ha.compile(each).plan({"ids": (3,)})
        assert plan.weight_bytes == TABLE.nbytes + MATRIX.nbytes
        assert sum(x.size == 4 * MATRIX.size for x in plan.buffers) == 1  # For the maximum alone.
    model.save(tmp_path / "model.onnx")
    assert_close(run_peer(tmp_path / "model.onnx", FEED), EXPECTED, 1e-6)


def test_halves_stay_halves(tmp_path):
    model = loaded(tmp_path, source())
    assert_same_bits(run(reloaded(model, tmp_path), FEED), run(model, FEED))
    with safe_open(tmp_path / "model.hold", "pt") as file:
        table, matrix, version = file.get_tensor("table"), file.get_tensor("matrix"), file.metadata()["holdall.format"]
    assert (table.dtype, matrix.dtype, version) == (torch.bfloat16, torch.float16, "2")
    assert (table.float().numpy() == TABLE.astype("f4")).all() and (matrix.numpy() == MATRIX).all()
    model.save(tmp_path / "copy.onnx")
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "copy.onnx").graph.initializer}
    assert_same_bits(stored, {"table": TABLE, "matrix": MATRIX})


def test_the_first_format_has_no_halves(tmp_path):
    header, data = taken_apart(AS_HALVES)
    header["__metadata__"]["holdall.format"] = 1
    with pytest.raises(ha.ModelError, match="F16"):
        ha.load(put_together(tmp_path / "model.hold", header, data))

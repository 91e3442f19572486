"""Tables that stay in their files, of which runs read only the rows that they look up."""

import os

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from small_families import saved, tokens

import holdall as ha
from holdall.compiler import lowering


@pytest.fixture
def all_tables_are_large(monkeypatch):
    monkeypatch.setattr(lowering, "LARGE_TABLE_BYTES", 1)


def lookup(path, table, index_type):
    indices = helper.make_tensor_value_info("indices", index_type, ["a", "b"])
    rows = helper.make_tensor_value_info("rows", TensorProto.FLOAT, None)
    nodes = [
        helper.make_node("Transpose", ["indices"], ["turned"]),
        helper.make_node("Gather", ["t", "turned"], ["rows"]),
    ]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", [indices], [rows], [numpy_helper.from_array(table, "t")])), path
    )
    return ha.load(path)


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize(("dtype", "index_type"), [("i4", TensorProto.INT32), ("i8", TensorProto.INT64)])
def test_the_rows_are_numpys_and_the_table_takes_no_room(tmp_path, all_tables_are_large, budget, dtype, index_type):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((20_000, 33), np.float32)
    run = ha.compile(lookup(tmp_path / "model.onnx", table, index_type), budget=budget)
    for shape in [(1, 1), (7, 50), (0, 3)]:
        indices = rng.integers(-len(table), len(table), shape, dtype)
        np.testing.assert_array_equal(run({"indices": indices})["rows"], table[indices.T])
    assert run.plan({"indices": (7, 50)}).peak_bytes < table.nbytes / 8
    for index in (len(table), -len(table) - 1):
        with pytest.raises(ha.InputError, match=str(index)):
            run({"indices": np.array([[0, index]], dtype)})
    os.truncate(tmp_path / "model.onnx", 1000)
    with pytest.raises(ha.ModelError):
        run({"indices": np.array([[-1]], dtype)})


@pytest.mark.parametrize("name", ["folder", "model.gguf"])
def test_no_bit_of_a_language_model_changes(tmp_path, spill_dir, monkeypatch, name):
    saved(tmp_path / "folder", "llama", dtype=torch.bfloat16, num_hidden_layers=1, tie_word_embeddings=False)
    if name.endswith(".gguf"):
        ha.load(tmp_path / "folder").save(tmp_path / name, quantize="q4_0")
    model, feed = ha.load(tmp_path / name), {"input_ids": tokens(3, 20)}

    def results(budget):
        trainer = ha.Trainer(model, "causal_lm", lora=2, budget=budget, spill_dir=spill_dir)
        return ha.compile(model, budget=budget)(feed)["logits"].tobytes(), [trainer.step(feed) for _ in range(2)]

    expected = results(None)
    monkeypatch.setattr(lowering, "LARGE_TABLE_BYTES", 1)
    assert lowering.looked_up_tables(model.graph, model.store) == {"model.embed_tokens.weight"}
    assert results(None) == results("min") == expected

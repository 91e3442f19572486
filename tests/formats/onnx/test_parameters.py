"""Which weights train, and that the saved file holds what they became."""

import os
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_harness import assert_agrees, build, floats, loaded, trainable

import holdall as ha
from holdall.api.saving import check_save
from holdall.formats.onnx import writer
from holdall.ir.weights import HeldWeight

ROWS = "(float[n,4] x) => (float[n,4] y)"
ONES, ZEROS = np.ones(4, "f4"), np.zeros(4, "f4")
TIED = "(int64[n] ids) => (float[n,?] y) { e = Gather(table, ids)  t = Tanh(e)  y = MatMul(t, head) }"


def tuned(model):
    """The model with other numbers in each trainable weight, and a key that names none."""
    changed = {
        name: HeldWeight(model.weights[name] + 0.1 * seed) for seed, name in enumerate(sorted(trainable(model)), 1)
    }
    return replace(model, store={**model.store, **changed, "optimizer/step": HeldWeight(np.zeros(()))})


def assert_saves(model, folder, feed):
    """ONNX Runtime runs the saved file as we run the model, and loading it gives the same parameters."""
    model = tuned(model)
    model.save(folder / "tuned.onnx")
    onnx.checker.check_model(folder / "tuned.onnx")
    assert_agrees(model, folder / "tuned.onnx", feed)
    again = ha.load(folder / "tuned.onnx")
    assert (again.inputs, again.outputs, trainable(again)) == (model.inputs, model.outputs, trainable(model))
    for name in trainable(model):
        np.testing.assert_array_equal(again.weights[name], model.weights[name], strict=True)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(folder / "tuned.onnx").graph.initializer}


def test_an_exporters_constants_do_not_train(tmp_path):
    text = f"""{ROWS} {{
        n = BatchNormalization(x, scale, bias, mean, variance)  a = Mul(n, w)  b = Add(a, epsilon)
        s = Sin(angles)  c = Add(b, s)  d = Add(c, mask)  keep = Greater(pattern, epsilon)  e = Where(keep, d, x)
        shape = Shape(like)  f = Expand(e, shape)  y = Resize(f, "", scales) }}"""
    names = ["scale", "bias", "mean", "w", "angles", "pattern", "like", "unused"]
    constants = {name: floats(4, seed=seed) for seed, name in enumerate(names)}
    constants |= {"variance": ONES * 2, "epsilon": np.float32(0), "mask": np.float32([0, 0, 0, -1e4])}
    model = loaded(tmp_path, build(text, **constants, scales=np.float32([1, 1])))
    assert trainable(model) == model.weights.keys() == {"scale", "bias", "w"}
    assert_saves(model, tmp_path, {"x": floats(3, 4)})


def test_constants_that_an_optimiser_stored_do_not_train(tmp_path):
    text = f"""{ROWS} {{ a = Mul(x, "/norm/Constant_1_output_0_2")  keep = Less(a, x)  b = Where(keep, a, fill)
                        c = Softmax(b)  y = Add(c, bias) }}"""
    stored = {"/norm/Constant_1_output_0_2": floats(4), "fill": np.float32([-np.inf]), "bias": np.float32([-200])}
    assert trainable(loaded(tmp_path, build(text, **stored))) == {"bias"}


def test_a_module_that_is_called_again_keeps_one_weight(tmp_path):
    calls = {"dense": "onnx::MatMul_1", "clone": "onnx::MatMul_2", "dense_1": "onnx::MatMul_3"}
    calls |= {"clone_1": "onnx::MatMul_4", "dense_2": "dense_2.weight"}
    proto = build("(float[n,4] x0) => (float[n,4] x5) { }", **{"onnx::MatMul_1": floats(4, 4)})
    for index, (module, weight) in enumerate(calls.items()):
        if index:
            proto.graph.node.add(op_type="Identity", input=["onnx::MatMul_1"], output=[weight])
        proto.graph.node.add(
            name=f"/{module}/MatMul", op_type="MatMul", input=[f"x{index}", weight], output=[f"x{index + 1}"]
        )
    model = loaded(tmp_path, proto)
    assert [node.inputs[1].name for node in model.graph.nodes] == [
        *["onnx::MatMul_1", "onnx::MatMul_2"] * 2,
        "dense_2.weight",
    ]
    assert_saves(model, tmp_path, {"x0": floats(3, 4)})


def test_a_large_constant_is_a_weight_that_does_not_train(tmp_path):
    model = loaded(tmp_path, build("(float[4] x) => (float[500,4] y) { c = Cos(t)  y = Mul(x, c) }", t=floats(500, 4)))
    assert (list(model.weights), trainable(model)) == (["t"], set())


@pytest.mark.parametrize("shape", [(7, 4), (4, 4), (1700, 900)])
def test_a_table_stored_twice_is_one_parameter(tmp_path, shape):
    table = floats(*shape)
    model = loaded(tmp_path, build(TIED, head=table.T, table=table))
    assert list(model.weights) == ["table"]
    saved = assert_saves(model, tmp_path, {"ids": np.array([3, 0])})
    np.testing.assert_array_equal(saved["head"], saved["table"].T)


def test_matrices_that_differ_in_one_entry_stay_apart(tmp_path):
    head = floats(1700, 900).T.copy()
    head[850, 1650] += 1
    assert trainable(loaded(tmp_path, build(TIED, table=floats(1700, 900), head=head))) == {"table", "head"}


def test_fresh_weights_that_were_merged_come_apart(tmp_path):
    text = f"""{ROWS} {{ a = LayerNormalization(x, ones, zeros)  b = Mul(a, w)  c = Mul(b, w)
                        y = BatchNormalization(c, ones, zeros, zeros, ones) }}"""
    model = loaded(tmp_path, build(text, ones=ONES, zeros=ZEROS, w=floats(4)))
    assert trainable(model) == {"ones", "ones_1", "zeros", "zeros_1", "w"}
    saved = assert_saves(model, tmp_path, {"x": floats(3, 4)})
    np.testing.assert_array_equal([saved["zeros_2"], saved["ones_2"]], [ZEROS, ONES])


def test_weights_fanned_out_by_identity_come_apart_and_stay_so(tmp_path):
    text = f"""{ROWS} {{ w2 = Identity(w1)  bias = Identity(mean)  variance = Identity(scale)
                        a = MatMul(x, w1)  b = MatMul(a, w2)
                        y = BatchNormalization(b, scale, bias, mean, variance) }}"""
    model = loaded(tmp_path, build(text, w1=floats(4, 4), mean=ZEROS, scale=ONES))
    assert trainable(model) == {"w1", "w2", "bias", "scale"}
    assert_saves(model, tmp_path, {"x": floats(3, 4)})
    model.save(tmp_path / "untrained.onnx")
    assert trainable(ha.load(tmp_path / "untrained.onnx")) == trainable(model)


def test_the_exporters_notes_are_trusted(tmp_path):
    text = f"""{ROWS} {{ a = MatMul(x, val_1)  b = MatMul(a, val_2)  c = Add(b, buffer)  d = Add(c, val_3)
                        y = Mul(d, gain) }}"""
    cloned = floats(4, 4)
    proto = build(text, val_1=cloned, val_2=cloned, val_3=floats(4), buffer=floats(4, seed=1), gain=np.float32(2))
    signature = "".join(f"p: PARAMETER target='{name}'\n" for name in ("one.weight", "two.weight", "gain"))
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    kind, folded = "pkg.torch.export.graph_signature.InputSpec.kind", "pkg.onnxscript.optimizer.folded_from"
    for name, key, value in [
        ("val_1", folded, "['one.weight']"),
        ("val_2", folded, "['two.weight']"),
        ("val_3", folded, "['arange', 'val_0']"),
        ("buffer", kind, "BUFFER"),
        ("gain", kind, "PARAMETER"),
    ]:
        proto.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    model = loaded(tmp_path, proto)
    assert trainable(model) == {"one.weight", "two.weight", "gain"}
    assert assert_saves(model, tmp_path, {"x": floats(3, 4)}).keys() == {"val_1", "val_2", "val_3", "buffer", "gain"}


def test_an_unchanged_model_saves_as_it_was(tmp_path):
    proto = build(TIED, table=floats(70, 40), head=floats(40, 9))
    onnx.helper.set_model_props(proto, {"classes": "a,b"})
    expected = proto.SerializeToString()
    model = loaded(tmp_path, proto, save_as_external_data=True, location="weights")
    model.save(tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx").SerializeToString() == expected
    assert model.metadata == {"classes": "a,b"}


def test_saving_streams_the_weights(tmp_path):
    table = floats(9000, 1000)
    model = loaded(tmp_path, build(TIED, table=table, head=table.T))
    tracemalloc.start()
    model.save(tmp_path / "saved.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 6


def test_a_model_too_large_for_one_file_gets_two(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "EMBEDDED_LIMIT", 10_000)
    model = loaded(tmp_path, build(TIED, table=floats(70, 41), head=floats(70, 41).T))
    for _ in range(2):
        assert_saves(model, tmp_path, {"ids": np.array([3, 0])})
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "tuned.onnx", "tuned.onnx.data"]
    assert (tmp_path / "tuned.onnx").stat().st_size < 1000
    (tmp_path / "tuned.onnx").rename(tmp_path / "kept.onnx")  # It still reads tuned.onnx.data.
    with pytest.raises(ha.InputError, match="may be another model's"):
        model.save(tmp_path / "tuned.onnx")


def test_the_input_files_are_never_replaced(tmp_path):
    proto = build(TIED, table=floats(70, 40), head=floats(40, 9))
    model = loaded(tmp_path, proto, save_as_external_data=True, location="weights")
    (tmp_path / "link").symlink_to("model.onnx")
    for saved, name in [(tuned(model), "model.onnx"), (model, "link"), (model.with_graph(model.graph), "weights")]:
        for method in (partial(check_save, saved), saved.save):
            with pytest.raises(ha.InputError, match="loaded from"):
                method(tmp_path / name)


def test_a_failed_save_leaves_nothing(tmp_path):
    model = loaded(tmp_path, build(TIED, table=floats(70, 40), head=floats(40, 9)))
    os.truncate(tmp_path / "model.onnx", 5000)
    for name in ("saved.onnx", "saved.hold"):
        with pytest.raises(ha.ModelError, match="cut short"):
            model.save(tmp_path / name)
    assert os.listdir(tmp_path) == ["model.onnx"]

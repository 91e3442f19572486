import os
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_harness import assert_agrees, build, floats, loaded, run

import holdall as ha

EXTERNAL = {"save_as_external_data": True, "location": "weights", "size_threshold": 0, "convert_attribute": True}


def linear(width=40):
    model = build(
        "(float[n,40] x) => (float[] y) { m = MatMul(x, w)  a = Add(m, b)  y = Mul(a, c) }", w=floats(40, width)
    )
    model.graph.initializer.append(helper.make_tensor("b", onnx.TensorProto.FLOAT, [width], floats(width)))
    scale = numpy_helper.from_array(floats(width, seed=1))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=scale))
    return model


def refused(path, problem):
    with pytest.raises(ha.ModelError, match=problem) as caught:
        ha.load(path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("options", [{}, EXTERNAL])
def test_weights_stay_in_the_file(tmp_path, options):
    loaded(tmp_path, linear(100_000), **options)
    tracemalloc.start()
    model = ha.load(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000  # The smallest tensor takes 400,000.
    np.testing.assert_array_equal(model.weights["b"], floats(100_000))
    assert not model.weights["w"].flags.writeable
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(2, 40)})


def test_a_model_outlives_its_files_and_ignores_the_working_folder(tmp_path, monkeypatch):
    folder = tmp_path / "folder"
    folder.mkdir()
    onnx.save(linear(), folder / "any.name", format="protobuf", **EXTERNAL)
    monkeypatch.chdir(tmp_path)
    model = ha.load("folder/any.name")
    for path in folder.iterdir():
        path.unlink()
    expected = (floats(2, 40) @ floats(40, 40) + floats(40)) * floats(40, seed=1)
    np.testing.assert_allclose(run(model, {"x": floats(2, 40)})["y"], expected, atol=1e-4)


def test_links_into_a_blob_folder_are_followed(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    onnx.save(linear(), tmp_path / "blobs" / "model.onnx", **EXTERNAL)
    for name, blob in {"model.onnx": "a1", "weights": "b2"}.items():
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(ha.load(tmp_path / "snapshot" / "model.onnx").weights["w"], floats(40, 40))


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "../outside"}, "outside its folder"),
        ({"location": "{tmp}/outside"}, "outside its folder"),
        ({"location": "link"}, "outside its folder"),
        ({"location": "a\0b"}, "outside its folder"),
        ({"location": "absent"}, "missing"),
        ({"location": "pipe"}, "no regular file"),
        ({"location": "weights", "offset": "4"}, "cut short"),
        ({"location": "weights", "offset": "-4"}, "damaged"),
        ({"location": "weights", "offset": "many"}, "damaged"),
        ({"location": "weights", "length": "8"}, "damaged"),
        ({}, "damaged"),
    ],
)
def test_external_data_must_be_beside_the_model_and_whole(tmp_path, entries, problem):
    folder = tmp_path / "folder"
    folder.mkdir()
    for path in (tmp_path / "outside", folder / "weights"):
        path.write_bytes(floats(40, 40).tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(folder / "pipe")
    model = linear()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.format(tmp=tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    refused(folder / "model.onnx", problem)


def test_wrong_files_are_named(tmp_path):
    refused(tmp_path / "absent", "No such file")
    refused(tmp_path, "folder")
    path = tmp_path / "model.onnx"
    for content, problem in {
        b"": "empty",
        b"id,size\n1,2\n": "not an ONNX model",
        b"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
        linear().SerializeToString()[:3000]: "cut short",
    }.items():
        path.write_bytes(content)
        refused(path, problem)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", b"")
    refused(path, "zip archive")


def test_damage_gives_a_model_or_a_model_error(tmp_path):
    text = """(float[n,2,6,6] x) => (float[n,?] y) {
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  i = Identity(g)  l = LayerNormalization(c, g, i)
        s = Shape<end=1>(l)  t = Concat<axis=0>(s, rest)  r = Reshape(l, t)  y = Softmax<axis=1>(r) }"""
    whole = build(text, w=floats(1, 2, 1, 1), g=np.ones(4, "f4"), rest=[-1]).SerializeToString()
    rng, survivors = np.random.default_rng(0), 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(rng.choice([8, 256]))
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            ha.load(tmp_path / "model.onnx")
            survivors += 1
        except ha.ModelError as error:
            assert "\n" not in str(error)
    assert 0 < survivors < 300


@pytest.mark.parametrize("first", ["", "import onnx"])
def test_loading_does_not_import_onnx_or_disturb_it(tmp_path, first):
    onnx.save(linear(), tmp_path / "model.onnx")
    script = f"""
import sys
{first}
import holdall
model = holdall.load("model.onnx")
assert ("onnx" in sys.modules) == {bool(first)}
import onnx
model.save("saved.onnx")
proto = onnx.load("saved.onnx")
onnx.shape_inference.infer_shapes(proto)
assert isinstance(proto.graph.node[0], onnx.onnx_ml_pb2.NodeProto)
"""
    source = os.path.dirname(os.path.dirname(ha.__file__))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "PYTHONPATH": source}, check=True)

import io
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx_harness import assert_agrees, assert_close, build, floats, loaded, refused, run, run_peer, trainable

import holdall as ha

EXTERNAL = {"save_as_external_data": True, "location": "weights", "size_threshold": 0, "convert_attribute": True}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def linear(width=40):
    model = build(
        "(float[n,40] x) => (float[] y) { m = MatMul(x, w)  a = Add(m, b)  y = Mul(a, c) }", w=floats(40, width)
    )
    model.graph.initializer.append(helper.make_tensor("b", onnx.TensorProto.FLOAT, [width], floats(width)))
    scale = numpy_helper.from_array(floats(width, seed=1))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=scale))
    return model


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


def test_one_side_file_holds_initializers_and_attributes_at_their_offsets(tmp_path, monkeypatch):
    model = build("() => (float[] y, float[] c) { y = Add(w, b) }", w=np.float32([1, 2]), b=np.float32([10, 20]))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.float32([7]))))
    onnx.save(model, tmp_path / "model.onnx", **EXTERNAL)
    assert (tmp_path / "weights").read_bytes() == np.float32([1, 2, 10, 20, 7]).tobytes()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "weights").write_bytes(bytes(20))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_close(run(ha.load("../model.onnx"), {}), {"y": np.float32([11, 22]), "c": np.float32([7])})


def hub_cache(root, shared):
    """A model in a Hugging Face cache. The files named in `shared` lie in the store that all its models share."""
    blobs, snapshot = root / "models--a--b" / "blobs", root / "models--a--b" / "snapshots" / "5e" / "onnx"
    for folder in (blobs, snapshot, root / "blobs" / "a1", root / "blobs" / "b2"):
        folder.mkdir(parents=True)
    (root / "blobs" / ".huggingface-shared-blobs").write_text("1")
    onnx.save(linear(), blobs / "model.onnx", **EXTERNAL)
    for name, blob in {"model.onnx": "a1", "weights": "b2"}.items():
        (blobs / name).rename(root / "blobs" / blob / blob if name in shared else blobs / blob)
        if name in shared:
            (blobs / blob).symlink_to(f"../../blobs/{blob}/{blob}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", [(), ("weights",), ("model.onnx", "weights")])
def test_the_links_of_a_hub_cache_are_followed(tmp_path, shared):
    np.testing.assert_array_equal(ha.load(hub_cache(tmp_path, shared)).weights["w"], floats(40, 40))


def test_a_link_cannot_pose_as_a_hub_cache(tmp_path):
    path = hub_cache(tmp_path / "cache", ["weights"])
    (tmp_path / "cache" / "blobs").rename(tmp_path / "private")
    (tmp_path / "cache" / "blobs").symlink_to(tmp_path / "private")
    refused(path, "outside its folder")


def test_a_snapshot_copied_without_its_blobs_is_named(tmp_path):
    shutil.copytree(hub_cache(tmp_path / "cache", ()).parent, tmp_path / "copy", symlinks=True)
    refused(tmp_path / "copy" / "model.onnx", "a link to .*a1', which is missing")


@pytest.mark.parametrize("name", ["mes modèles (1) 模型", os.fsdecode(b"latin \xe9")])
def test_odd_paths_and_a_read_only_folder(tmp_path, spill_dir, name):
    onnx.save(linear(), tmp_path / "model.onnx", **{**EXTERNAL, "location": "poids é.bin"})
    expected, folder = run_peer(tmp_path / "model.onnx", {"x": floats(2, 40)}), tmp_path / name
    folder.mkdir()
    for file, renamed in {"model.onnx": f"{name}.onnx", "poids é.bin": "poids é.bin"}.items():
        (tmp_path / file).rename(folder / renamed).chmod(0o444)
    folder.chmod(0o555)
    before = folder.stat().st_mtime_ns  # Permissions do not bind the superuser.
    compiled = ha.compile(ha.load(folder / f"{name}.onnx"), budget="min", spill_dir=spill_dir)
    assert_close(compiled({"x": floats(2, 40)}), expected)
    assert folder.stat().st_mtime_ns == before
    folder.chmod(0o755)


def test_initializers_may_be_listed_as_inputs(tmp_path):
    text = "(float[n,4] x, float[4,3] w, int64[1] s) => (float[] y) { m = MatMul(x, w)  y = Reshape(m, s) }"
    model = loaded(tmp_path, build(text, w=floats(4, 3), s=[-1]))
    assert list(model.inputs) == ["x"]
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(2, 4)})


@pytest.mark.parametrize("options", [{}, EXTERNAL])
def test_scalars_and_empty_tensors(tmp_path, options):
    text = """(float s, float[n,2] x) => (float[] y, float[] z, float[] e) {
        y = Mul(s, k)  c = Concat<axis=0>(e, x)  z = Add(c, y) }"""
    proto = build(text, k=np.float32(3), e=floats(0, 2))
    onnx.save(proto, tmp_path / "whole.onnx")
    model = loaded(tmp_path, proto, **options)
    for rows in (0, 3):
        assert_agrees(model, tmp_path / "whole.onnx", {"s": np.array(2, "f4"), "x": floats(rows, 2)})


def test_unsorted_nodes_run_and_train(tmp_path):
    function = '<domain: "local", opset_import: ["": 20]> F (a) => (c) { c = Tanh(b)  b = Neg(a) }'
    text = """(float[n,4] x) => (float[] y) {
        y = If(yes) <then_branch = t () => (float[] p) { p = local.F(q)  q = Mul(r, x) },
                     else_branch = e () => (float[] o) { o = Identity(x) }>
        r = Relu(m)  m = MatMul(x, w) }"""
    model, x = loaded(tmp_path, build(text, functions=function, w=floats(4, 4), yes=True)), floats(2, 4)
    assert_close(run(model, {"x": x}), {"y": np.tanh(-np.maximum(x @ floats(4, 4), 0) * x)})
    assert trainable(model) == {"w"}
    model.save(tmp_path / "saved.onnx")
    assert_agrees(model, tmp_path / "saved.onnx", {"x": x})


@pytest.mark.parametrize(
    "arrive",
    [
        np.asfortranarray,
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(f"{x.dtype.kind}8"),
        lambda x: x.astype(f"{x.dtype.kind}2"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        np.ndarray.tolist,
    ],
    ids=["fortran", "big-endian", "strided", "reversed", "wider", "narrower", "unaligned", "lists"],
)
def test_a_feed_may_have_any_layout_and_width(tmp_path, arrive):
    text = "(float[n,3] x, int32[n,3] i) => (float[] y) { y = GatherElements<axis=1>(x, i) }"
    x, i = np.float32([[1, 2, 3], [4, 5, 6]]), np.int32([[2, 0, 1], [1, 1, 0]])
    y = run(loaded(tmp_path, build(text)), {"x": arrive(x), "i": arrive(i)})["y"]
    np.testing.assert_array_equal(y, np.float32([[3, 1, 2], [5, 5, 4]]), strict=True)


@pytest.mark.parametrize(("given", "problem"), [([2**40], "cannot hold its value 1099511627776"), ([0.5], "float64")])
def test_a_feed_that_would_change_is_refused(tmp_path, given, problem):
    with pytest.raises(ha.InputError, match=f"'i' must be int32.*{problem}"):
        run(loaded(tmp_path, build("(int32[n] i) => (int32[] y) { y = Neg(i) }")), {"i": given})


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "../outside"}, "outside its folder"),
        ({"location": "{tmp}/outside"}, "outside its folder"),
        ({"location": "link"}, "outside its folder"),
        ({"location": "a\0b"}, "outside its folder"),
        ({"location": "../folder/weights"}, "outside its folder"),
        ({"location": "absent"}, "missing"),
        ({"location": "pointer"}, "'pointer', which is a Git LFS pointer"),
        ({"location": "weights", "offset": str(2**64)}, "cut short"),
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
    (folder / "pointer").write_bytes(LFS_POINTER)
    os.mkfifo(folder / "pipe")
    model = linear()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.format(tmp=tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    refused(folder / "model.onnx", problem)


def written(write, *arguments):
    file = io.BytesIO()
    write(file, *arguments)
    return file.getvalue()


def test_wrong_files_are_named(tmp_path):
    refused(tmp_path / "absent", "No such file")
    refused(tmp_path, "folder")
    path = tmp_path / "model.onnx"
    for content, problem in {
        b"": "empty",
        b"id,size\n1,2\n": "not an ONNX model",
        LFS_POINTER: "git lfs pull",
        b"\n<!DOCTYPE html>\n<title>404</title>": "a web page",
        b'{"error":"Repository not found"}': "a server's error message",
        b'{\n  "architectures": []}': "JSON text",
        b"GGUF\x03\0\0\0": "cut short",
        pickle.dumps({"w": [1.0]}, 2): "a pickle",
        written(np.savez, floats(2)): "a .npz file",
        written(lambda file: torch.save({}, file)): "a PyTorch checkpoint",
        linear().SerializeToString()[:3000]: "cut short",
    }.items():
        path.write_bytes(content)
        refused(path, problem)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.onnx", b"")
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

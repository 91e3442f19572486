"""The names of Lite's Python package, against NumPy and ONNX Runtime."""

import ctypes
import gc
import json
import threading
import weakref

import numpy as np
import pytest
from onnx_harness import floats, run_peer

import holdall as ha
from holdall import lite
from holdall.lite import (
    LiteConfig,
    LiteDataType,
    LiteDeviceType,
    LiteGlobal,
    LiteIO,
    LiteLayout,
    LiteNetwork,
    LiteNetworkIO,
    LiteOptions,
    LiteTensor,
)

X = floats(3, 64)


def loaded(path, config=None, io=None):
    network = LiteNetwork(config, io)
    network.load(path)
    return network


def configured(**fields):
    config = LiteConfig()
    for name, value in fields.items():
        setattr(config, name, value)
    return config


def answer(network, x=X):
    if x is not None:
        network.get_io_tensor(b"x").set_data_by_copy(x)
    network.forward()
    network.wait()
    return network.get_io_tensor("y").to_numpy()


def test_networks_give_the_bits_of_compile_however_they_are_set_up(path):
    expected = ha.compile(ha.load(path))({"x": X})["y"]
    np.testing.assert_allclose(expected, run_peer(path, {"x": X})["y"], atol=1e-3)
    options = LiteOptions()
    options.weight_preprocess, options.jit_level, options.enable_nchw88, options.const_shape = 1, 2, True, True
    first, second, third = loaded(path, LiteConfig(option=options, budget="min")), LiteNetwork(), LiteNetwork()
    second.threads_number, second.device_id, second.stream_id = 2, 3, 4
    second.enable_cpu_inplace_mode()
    second.share_weights_with(first)
    third.share_runtime_memroy(second)
    with open(path, "rb") as file:
        third.load(file)
    for network in (first, second, third):
        np.testing.assert_array_equal(answer(network), expected)
    assert [first.threads_number, second.threads_number, second.device_id, second.stream_id] == [1, 2, 3, 4]
    assert second.is_cpu_inplace_mode()
    for name in ("threads_number", "device_id", "stream_id"):
        with pytest.raises(RuntimeError, match="no model yet"):
            setattr(second, name, 1)


def test_a_dropped_network_is_freed_at_once(path):
    network = loaded(path).set_finish_callback(len)
    answer(network)
    gc.disable()
    try:
        watched, network = weakref.ref(network), None
        assert watched() is None
    finally:
        gc.enable()


def test_callbacks_get_each_tensor_by_its_io(path):
    given, seen, written = LiteIO("x", False, layout=LiteLayout([3, 64])), [], threading.Event()
    network = loaded(path, io=LiteNetworkIO([given], [["total"]]))
    assert network.get_io_tensor("y").layout.shapes == [3, 64]
    network.set_start_callback(lambda ios: seen.append({io.name: each.to_numpy() for io, each in ios.items()}))
    network.set_finish_callback(lambda ios: seen.append({io.name: each.to_numpy() for io, each in ios.items()}))
    network.async_with_callback(written.set)
    y = answer(network)
    assert written.is_set() and [list(each) for each in seen] == [["x"], ["y", "total"]]
    assert (seen[0]["x"] == X).all() and (seen[1]["y"] == y).all()


def test_a_discrete_input_is_a_tensor_for_each_example(path):
    io = LiteNetworkIO()
    io.add_input("x", layout=LiteLayout(X.shape))
    network = loaded(path, configured(discrete_input_name=b"x"), io)
    for index, row in enumerate(X):
        network.get_discrete_tensor("x", index).set_data_by_share(row)
    np.testing.assert_array_equal(answer(network, None), answer(loaded(path)))
    with pytest.raises(ha.InputError, match="has 3 examples"):
        network.get_discrete_tensor("x", 3)


def test_the_files_that_a_network_writes(path, tmp_path):
    network = loaded(path)
    network.enable_profile_performance(tmp_path / "profile.json")
    network.io_txt_dump(tmp_path / "io.txt")
    network.io_bin_dump(tmp_path / "arrays")
    answer(network)
    y = answer(network, X[:2])
    network.dump_layout_transform_model(tmp_path / "again.mgb")
    network.get_static_memory_alloc_info(tmp_path / "logs")
    calls = [each for each in json.loads((tmp_path / "profile.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert calls and "[2," in calls[0]["args"]["shapes"]
    assert "run 1, y: float32[2,64]" in (tmp_path / "io.txt").read_text()
    with np.load(tmp_path / "arrays" / "run-1.npz") as arrays:
        assert (arrays["x"] == X[:2]).all() and (arrays["y"] == y).all()
    assert (answer(loaded(tmp_path / "again.mgb"), X[:2]) == y).all()
    assert "<html" in (tmp_path / "logs" / "plan.html").read_text()
    info = lite.get_model_io_info(path)
    assert [(io.name, io.config_layout.ndim) for io in info.inputs + info.outputs] == [("x", 0), ("y", 0), ("total", 0)]


@pytest.mark.parametrize("data_type", LiteDataType)
def test_a_tensor_takes_lists_arrays_buffers_and_addresses(data_type):
    array = np.arange(6).reshape(2, 3).astype(lite.lite_dtype_2_numpy(data_type))
    layout, address = LiteLayout([2, 3], data_type), array.ctypes.data
    assert layout == LiteLayout(array.shape, array.dtype) and layout.data_type == data_type
    pointers = address, ctypes.c_void_p(address), ctypes.cast(address, ctypes.POINTER(ctypes.c_byte))
    for source in (array, array.reshape(-1), (ctypes.c_byte * array.nbytes).from_address(address), *pointers):
        shared, copied = LiteTensor(layout), LiteTensor()
        shared.set_data_by_share(source, array.nbytes)
        copied.set_data_by_copy(source, layout=layout)
        assert shared.get_ctypes_memory().value == address != copied.get_ctypes_memory().value
        for tensor in (shared, copied):
            np.testing.assert_array_equal(tensor.to_numpy(), array, strict=True)
    copied.set_data_by_copy([5, 4, 3, 2, 1, 0])
    np.testing.assert_array_equal(copied.to_numpy(), array[::-1, ::-1], strict=True)


def test_a_layout_is_a_copy_and_a_shape_of_the_same_count_keeps_the_data():
    tensor = LiteTensor(shapes=[2, 3], dtype="int8")
    tensor.set_data_by_copy(list(range(6)))
    layout = tensor.layout
    layout.shapes = [3, 2]
    assert tensor.layout.shapes == [2, 3]
    tensor.layout = layout
    layout.data_type = LiteDataType.LITE_INT
    np.testing.assert_array_equal(tensor.to_numpy(), np.arange(6, dtype="i1").reshape(3, 2), strict=True)
    tensor.layout = [4]
    assert tensor.to_numpy().tolist() == [0] * 4 and tensor.layout.data_type == LiteDataType.LITE_INT8
    tensor.set_data_by_share(np.ones(1, "f4"))
    assert tensor.to_numpy().tolist() == [1.0]
    assert LiteTensor().to_numpy().size == 0 and LiteTensor().is_continue


def test_slices_write_through_and_tensors_join():
    batch, row, expected = LiteTensor(shapes=[3, 64]), LiteTensor(), np.zeros_like(X)
    row.set_data_by_copy(X[2])
    batch.slice([0], [1]).set_data_by_copy(X[0])
    batch.slice([2], [3]).copy_from(row)
    gapped = batch.slice([0, 0], [3, 64], [1, 2])
    gapped.fill_zero()
    expected[::2, 1::2] = X[::2, 1::2]
    np.testing.assert_array_equal(batch.to_numpy(), expected)
    assert not gapped.is_continue
    joined = lite.LiteTensorConcat([batch, gapped], 1).to_numpy()
    np.testing.assert_array_equal(joined, np.concatenate([expected, expected[:, ::2]], 1))


def test_a_collector_fills_the_free_rows_of_a_networks_input(path):
    network = loaded(path, io=LiteNetworkIO([LiteIO("x", layout=LiteLayout(X.shape))]))
    collector = lite.TensorBatchCollector(X.shape, tensor=network.get_io_tensor("x"))
    collector.collect_id(X[1], 1)
    assert [collector.collect(X[0]), collector.collect(X[0]), collector.collect(X[0])] == [0, 2, -1]
    collector.free([2])
    assert collector.collect_by_ctypes(X[2].ctypes.data, X[2].nbytes) == 2
    np.testing.assert_array_equal(collector.to_numpy(), X)
    np.testing.assert_array_equal(answer(network, None), answer(loaded(path)))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda path: LiteNetwork(LiteConfig(LiteDeviceType.LITE_CUDA)), "no device LITE_CUDA"),
        (lambda path: LiteTensor(device_type=LiteDeviceType.LITE_NPU), "no device LITE_NPU"),
        (lambda path: LiteNetwork().use_tensorrt(), "no TensorRT"),
        (lambda path: LiteNetwork(configured(bare_model_cryption_name=b"AES_default")), "encryption.*'AES_default'"),
        (lambda path: LiteGlobal.update_decryption_key("RC4_default", [1]), "encryption.*'RC4_default'"),
        (lambda path: loaded(b"MGBC" + bytes(99)), r"a MegEngine model, such as a \.mge file"),
        (lambda path: loaded(b"packed_model" + bytes(99)), "a MegEngine model"),
        (lambda path: loaded(path, configured(discrete_input_name="x")), "give its LiteIO a layout"),
        (lambda path: loaded(path, configured(discrete_input_name="z")), "discrete_input_name is 'z'"),
        (lambda path: loaded(path).get_discrete_tensor("x", 0), "not the config's discrete_input_name"),
        (lambda path: loaded(path).io_txt_dump(path / "below-a-file"), "cannot write"),
        (lambda path: loaded(path).set_start_callback(3), "a callback is a function"),
        (lambda path: LiteNetwork(LiteOptions()), "takes a LiteConfig"),
        (lambda path: LiteNetworkIO(["x"]), "lists LiteIOs"),
        (lambda path: LiteLayout([1], 99), "expected a LiteDataType"),
        (lambda path: LiteLayout([1], bool).data_type, "no name for bool"),
        (lambda path: LiteTensor(shapes=[2]).set_data_by_share(X.ctypes.data, 4), "4 bytes do not fit"),
        (lambda path: LiteTensor(shapes=[2]).set_data_by_copy((ctypes.c_float * 1)()), "exactly 8 bytes"),
        (lambda path: LiteTensor(shapes=[2]).set_data_by_share(ctypes.c_void_p(), 8), "an address"),
        (lambda path: LiteTensor(shapes=[2]).set_data_by_copy(7, 8), "no 8 bytes at the address 0x7"),
        (lambda path: LiteTensor(shapes=[2]).set_data_by_copy(5), "length in bytes"),
        (lambda path: LiteTensor(shapes=[3, 4]).slice([0, 0], [3, 2]).set_data_by_copy(X), "a slice with gaps"),
        (lambda path: lite.LiteTensorConcat([LiteTensor(shapes=[2]), LiteTensor(shapes=[2], dtype="i4")], 0), "joined"),
        (lambda path: lite.TensorBatchCollector([2, 64]).collect(X[0]), r"float32\[64\] is no row"),
        (lambda path: lite.TensorBatchCollector([2, 64]).free([2]), r"cannot free \[2\]"),
        (lambda path: LiteTensor().copy_from(X), "use set_data_by_copy"),
    ],
)
def test_what_is_lacking_or_misused_is_named(path, misuse, message):
    with pytest.raises(ha.HoldallError, match=message):
        misuse(path)


def test_an_array_with_gaps_fails_as_an_assertion_does():
    with pytest.raises(AssertionError, match="ascontiguousarray"):
        LiteTensor().set_data_by_copy(X.T)

"""`IOBinding` and `OrtValue`, each beside ONNX Runtime's own."""

import ctypes
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_harness import build, floats

import holdall as ha
from holdall import lite, ort
from holdall.ir.types import ValueType
from holdall.ort.transformers.io_binding_helper import TypeHelper
from holdall.ort.values import DTYPES
from holdall.runtime.feeds import converted


def assert_same_story(story, *arguments):
    """Each library must yield the same facts, and nearly the same arrays."""
    ours, theirs = ([np.array(each) for each in story(library, *arguments)] for library in (ort, onnxruntime))
    for actual, expected in zip(ours, theirs, strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def values(library, code):
    array = np.arange(6).reshape(2, 3).astype(DTYPES[code])
    shared = library.OrtValue.ortvalue_from_numpy(array)
    made = [library.OrtValue.ortvalue_from_shape_and_type((2, 3), kind) for kind in (code, array.dtype.type)]
    for value in (shared, *made):
        value.update_inplace(array[::-1].copy())
        yield from (value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes())
        yield from (value.device_name(), value.is_tensor(), value.has_value(), value.numpy(), np.asarray(value))
    yield from (array, shared.data_ptr() == array.ctypes.data == shared.numpy().ctypes.data)


@pytest.mark.parametrize("code", DTYPES)
def test_a_value_is_onnx_runtimes(code):
    assert_same_story(values, code)
    value = ort.OrtValue.ortvalue_from_shape_and_type([1], code)
    assert TypeHelper.ort_type_to_numpy_type(value.data_type()) == onnx.helper.tensor_dtype_to_np_dtype(code)
    assert np.from_dlpack(ort.OrtValue.from_dlpack(value)).ctypes.data == value.data_ptr()


def bound_arrays(library, path):
    session, x = library.InferenceSession(path), floats(3, 64)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("total")
    binding.bind_output("y", "cpu")
    for _ in range(2):
        session.run_with_iobinding(binding)
        yield from binding.copy_outputs_to_cpu()
        x *= 2
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", floats(5, 64))
    binding.bind_output("y")
    session.run_with_iobinding(binding, library.RunOptions())
    yield from (value.numpy() for value in binding.get_outputs())


def bound_addresses(library, path):
    session = library.InferenceSession(path)
    binding = library.IOBinding(session)
    for rows, kind in ((3, np.float32), (7, onnx.TensorProto.FLOAT)):
        x, y = floats(rows, 64), np.zeros((rows, 64), "f4")
        binding.bind_input("x", "cpu", 0, kind, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, kind, y.shape, y.ctypes.data)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        yield from (y, binding.get_outputs()[0].data_ptr() == y.ctypes.data)


def bound_values(library, path):
    session, value = library.InferenceSession(path), library.OrtValue
    x, y = value.ortvalue_from_numpy(floats(3, 64)), value.ortvalue_from_shape_and_type([3, 64], np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x.update_inplace(floats(3, 64, seed=1))
    session.run_with_iobinding(binding)
    yield from (y.numpy(), *session.run(["y"], {"x": x}))
    yield from (each.numpy() for each in session.run_with_ort_values(["total", "y"], {"x": x}))


@pytest.mark.parametrize("story", [bound_arrays, bound_addresses, bound_values])
def test_a_binding_is_onnx_runtimes(path, story):
    assert_same_story(story, str(path))


def growing_cache(library, model):
    """Starts empty, and binds each run's output as the next one's input, as a decoder does."""
    session = library.InferenceSession(model)
    binding, past = session.io_binding(), library.OrtValue.ortvalue_from_numpy(np.zeros((0, 4), "f2"))
    for step in range(3):
        last = np.zeros((1, 4), "f2")
        binding.bind_ortvalue_input("past", past)
        binding.bind_cpu_input("new", floats(1, 4, seed=step).astype("f2"))
        binding.bind_output("present")
        binding.bind_output("last", "cpu", 0, np.float16, last.shape, last.ctypes.data)
        session.run_with_iobinding(binding)
        past = binding.get_outputs()[0]
        yield from (past.numpy(), last)


def test_halves_and_a_cache_that_starts_empty():
    text = """(float16[n,4] past, float16[1,4] new) => (float16[m,4] present, float16[1,4] last) {
        last = Neg(new)  present = Concat<axis=0>(past, last) }"""
    assert_same_story(growing_cache, build(text).SerializeToString())


def test_an_output_may_lie_over_its_input_with_the_bits_of_run(path):
    session, x = ort.InferenceSession(path, ort.SessionOptions(budget="min")), floats(300, 64)
    (expected,), binding = session.run(["y"], {"x": x}), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(x))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(x, expected)


def test_a_binding_that_does_not_fit_is_named(path):
    session, x = ort.InferenceSession(path), floats(3, 64)
    binding, frozen = session.io_binding(), np.frombuffer(x.tobytes(), "f4")

    def run_into(shape, dtype):
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype))
        session.run_with_iobinding(binding)

    for misuse, problem in [
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: (binding.bind_output("y"), binding.get_outputs()), "'y' has no value yet"),
        (lambda: session.run_with_iobinding(binding), "'x' is missing"),
        (lambda: binding.bind_cpu_input("y", x), r"no input 'y' to bind; it has \['x'\]"),
        (lambda: binding.bind_output("x"), "no output 'x'"),
        (lambda: binding.bind_output("y", "cuda"), "not 'cuda'"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, x.shape, 0), "an address"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, x.shape, 7), "no 768 bytes at the address 0x7"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data + 2**64), "no 768 bytes"),
        (lambda: binding.bind_output("y", "cpu", 0, np.float32, (2**50,), x.ctypes.data), "check it, and the shape"),
        (lambda: binding.bind_input("x", "cpu", 0, 1, x.shape, ctypes.c_float()), "an address"),
        (lambda: binding.bind_input("x", "cpu", 0, onnx.TensorProto.STRING, x.shape, x.ctypes.data), "and 8"),
        (lambda: binding.bind_output("y", shape=x.shape, buffer_ptr=x.ctypes.data), "and None"),
        (lambda: binding.bind_ortvalue_input("x", x), "expected an OrtValue"),
        (lambda: binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(frozen)), "read-only"),
        (lambda: ort.OrtValue.ortvalue_from_numpy(x).update_inplace(x[:2]), r"numbers of float32\[2, ?64\]"),
        (lambda: run_into((2, 64), np.float32), r"is float32\[3, ?64\], but is bound to float32\[2"),
        (lambda: run_into((3, 64), np.int32), "is bound to int32"),
    ]:
        with pytest.raises(ha.HoldallError, match=problem):
            misuse()


def test_what_optimum_imports_is_there_under_onnx_runtimes_name():
    code = """if True:
        import sys, holdall.ort
        sys.modules["onnxruntime"] = holdall.ort
        from onnxruntime import InferenceSession, IOBinding, SessionOptions
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64" and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def run_network(path, x, budget):
    network = lite.Network(lite.Config(budget=budget))
    network.load_model(path)
    network.get_input_tensor(0).set_data_by_copy(x)
    network.forward()
    network.wait()


def run_session(path, x, budget):
    options = ort.SessionOptions(budget=budget) if budget else onnxruntime.SessionOptions()
    ort.InferenceSession(path, options).run(None, {"x": x})


@pytest.mark.parametrize("run", [run_network, run_session])
def test_the_environment_gives_the_budget_that_the_caller_does_not(path, monkeypatch, run):
    x = floats(3, 64)
    monkeypatch.setenv("HOLDALL_BUDGET", "1KiB")
    with pytest.raises(ha.BudgetError, match="1 KiB"):
        run(path, x, None)
    run(path, x, "64MiB")
    for fine in ("", "auto", " 64MiB "):
        monkeypatch.setenv("HOLDALL_BUDGET", fine)
        run(path, x, None)
    monkeypatch.setenv("HOLDALL_BUDGET", "200")
    with pytest.raises(ha.InputError, match=r"HOLDALL_BUDGET: .*did you mean 200MiB"):
        run(path, x, None)


def test_memory_at_an_odd_address_is_aligned_before_a_kernel_reads_it():
    odd = np.frombuffer(bytes(range(17)), np.int32, 4, 1)
    for given in (odd, ort.OrtValue.ortvalue_from_numpy(odd)):
        fed = converted({"x": given}, {"x": ValueType(odd.dtype, (4,))})["x"]
        assert (odd.flags.aligned, fed.flags.aligned, fed.tolist()) == (False, True, odd.tolist())

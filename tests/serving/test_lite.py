import gc
import runpy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_harness import assert_close, build, floats, run_peer

import holdall as ha
from holdall import lite
from holdall.lite import Runtime


def network(source, io=None, budget=None, prepare=lambda net: None, **options):
    net = lite.Network(lite.Config(lite.Options(**options), budget, spill=False), io)
    prepare(net)
    Runtime.shared_weight_with_network(net, source) if isinstance(source, lite.Network) else net.load_model(source)
    return net


def answer(net, x):
    net.get_input_tensor(0).set_data_by_copy(x)
    net.forward()
    net.wait()
    return net.get_output_tensor(0).to_numpy()


def mappings(path):
    return Path("/proc/self/maps").read_text().count(str(path))


needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")


@pytest.mark.parametrize("suffix", [".onnx", ".hold"])
def test_the_example_of_two_networks(path, suffix, capsys):
    copy, x = path.with_name(f"copy{suffix}"), floats(3, 64)
    ha.load(path).save(copy)
    np.save(path.with_name("x.npy"), x)
    runpy.run_path(Path(__file__).parents[2] / "examples/shared_weights.py")["main"](copy, path.with_name("x.npy"))
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith("y: 192 numbers, equal to the bit")
    y = run_peer(path, {"x": x})["y"]
    assert [float(word[4:]) for word in first.split()[-2:]] == pytest.approx([y.max(), y.sum()], rel=1e-4)


def test_a_model_may_be_bytes_or_a_file(path):
    expected = answer(network(path), floats(2, 64))
    with path.open("rb") as file:
        for source in (path.read_bytes(), file, ha.load(path)):
            assert answer(network(source), floats(2, 64)).tobytes() == expected.tobytes()
    with pytest.raises(ha.ModelError, match="the model given as bytes is not"):
        network(b"no model")


def test_batch_norm_gives_the_same_on_every_run_and_network(tmp_path):
    text = "(float[1,1,1,1] x) => (float[1,1,1,1] y) { c = Conv(x, w) y = BatchNormalization<epsilon=0.0>(c,s,b,m,v) }"
    numbers = {name: np.float32([value]) for name, value in zip("sbmv", (3, 0, 0, 1), strict=True)}
    onnx.save(build(text, w=np.full((1, 1, 1, 1), 2, "f4"), **numbers), tmp_path / "bn.onnx")
    before, first = (tmp_path / "bn.onnx").read_bytes(), network(tmp_path / "bn.onnx")
    assert first.get_output_tensor(0).get_layout() == lite.Layout((1, 1, 1, 1), "float32")
    assert [answer(net, np.ones((1, 1, 1, 1), "f4")).item() for net in (first, network(first)) * 5] == [6] * 10
    assert (tmp_path / "bn.onnx").read_bytes() == before


@needs_proc
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_weights_are_mapped_once_and_go_with_the_last_network(path, order):
    gc.disable()
    try:
        nets = {0: network(path)}
        nets[1] = network(nets[0], const_shape=True)
        nets[2] = network(nets[1], graph_opt_level=0)
        expected = answer(nets[0], floats(2, 64)).tobytes()
        for dropped in order:
            assert all(answer(net, floats(2, 64)).tobytes() == expected for net in nets.values())
            assert mappings(path) == 2
            with pytest.raises(ha.InputError):
                answer(nets[dropped], floats(2, 3))
            reference = weakref.ref(nets.pop(dropped))
            assert reference() is None
        assert mappings(path) == 0
    finally:
        gc.enable()


def test_errors_come_out_of_wait_and_the_network_lives_on(path):
    net = network(path, budget="2MiB")
    net.forward()
    with pytest.raises(ha.InputError, match="input 'x' has symbolic sizes"):
        net.wait()
    net.get_input_tensor(0).set_data_by_copy(floats(9000, 64))
    net.forward()
    with pytest.raises(ha.BudgetError) as refusal:
        net.wait()
    assert refusal.value.minimum_bytes > 2 << 20
    assert answer(net, floats(600, 64)).tobytes() == answer(network(net), floats(600, 64)).tobytes()


def test_const_shape_refuses_another_shape(path):
    net = network(path, const_shape=True)
    expected = answer(net, floats(2, 64))
    with pytest.raises(ha.InputError, match=r"const_shape has fixed input 'x' at \[2,64\], but it is \[3,64\]"):
        answer(net, floats(3, 64))
    assert (answer(net, floats(2, 64)) == expected).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_of_an_output_follows_runs_unless_each_gets_new_memory(path, dynamic):
    net = network(path, force_output_dynamic_alloc=dynamic)
    first, view = answer(net, floats(2, 64)), net.get_output_tensor(0).get_data_by_share()
    second = answer(net, floats(2, 64, seed=1))
    assert (view == (first if dynamic else second)).all() and (first != second).any()


def test_outputs_go_to_the_callers_memory(path):
    net, y = network(path, force_output_use_user_specified_memory=True), np.zeros((2, 64), "f4")
    with pytest.raises(RuntimeError, match="output 'y' has no memory"):
        answer(net, floats(2, 64))
    net.get_io_tensor("y").set_data_by_share(y)
    net.get_io_tensor("total").set_data_by_share(np.zeros(2, "f4"))
    answer(net, floats(2, 64))
    assert (y == answer(network(net), floats(2, 64))).all()
    with pytest.raises(ha.InputError, match="share one that fits"):
        answer(net, floats(3, 64))


def test_an_input_may_share_an_output(path):
    net = network(path)
    expected = answer(network(net), answer(net, floats(40, 64)))
    net.get_input_tensor(0).share_memory_with(net.get_output_tensor(0))
    net.forward()
    assert (net.get_output_tensor(0).to_numpy() == expected).all()


def test_a_fake_run_only_plans_and_dynamic_allocation_keeps_no_arena(path):
    net = network(path, fake_next_exec=True, force_dynamic_alloc=True)
    assert answer(net, floats(2, 64)).tolist() == [[0] * 64] * 2
    assert answer(net, floats(2, 64)).all() and len(net._arena._memory) == 0
    with pytest.raises(AttributeError):
        lite.Config().options.enable_nchw44 = True


def test_network_io_sets_layouts_and_chooses_outputs(path):
    io = lite.NetworkIO()
    io.add_input("x", config_layout=lite.Layout((5, 64)))
    io.add_output("total")
    whole = network(path, io)
    assert whole.get_all_output_name() == ["y", "total"] and whole.get_output_tensor(0).layout.shapes == (5, 64)
    part = network(whole, io, budget=100_000, prepare=lite.Network.compute_only_configured_output)
    assert_close({part.get_output_name(0): answer(part, floats(5, 64))}, {"total": floats(5, 64).sum(1)})
    shaped = network(part, lite.NetworkIO(outputs=[lite.IO("y", io_type=lite.LiteIOType.LITE_IO_SHAPE)]))
    assert answer(shaped, floats(3, 64)).tolist() == [[0] * 64] * 3


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda net: lite.Network().forward(), "has no model"),
        (lambda net: Runtime.shared_weight_with_network(lite.Network(), lite.Network()), "has no model"),
        (lambda net: net.load_model("other.onnx"), "has no model yet"),
        (lambda net: Runtime.set_cpu_threads_number(net, 2), "has no model yet"),
        (lambda net: Runtime.share_runtime_memory_with(net, lite.Network()), "has no model yet"),
        (lambda net: Runtime.set_cpu_threads_number(lite.Network(), 0), "from 1 to"),
        (lambda net: net.get_input_tensor(1), "no input 1"),
        (lambda net: net.get_io_tensor("x", lite.LiteTensorPhase.LITE_OUTPUT), "there are 'y', 'total'"),
        (lambda net: net.get_input_tensor(0).get_memory_ptr(), "input 'x' has no shape"),
        (lambda net: network(net, lite.NetworkIO([lite.IO("z")])), "no input 'z'"),
        (lambda net: network(net, force_output_dynamic_alloc=1, force_output_use_user_specified_memory=1), "exclude"),
        (lambda net: lite.Layout((2, -1)), "from 0 on"),
        (lambda net: lite.Tensor(lite.Layout((2,))).set_data_by_copy([1, 2, 3]), "does not fit"),
        (lambda net: lite.Tensor(lite.Layout((2,))).set_data_by_copy(b"abcd"), "exactly 8 bytes"),
        (lambda net: lite.Tensor().set_data_by_share(floats(3, 2).T), "C-contiguous"),
        (lambda net: lite.Tensor(lite.Layout((2,))).slice([1], [3]), "no slice"),
        (lambda net: lite.Tensor(lite.Layout((2,))).reshape((3,)), "cannot be reshaped"),
    ],
)
def test_misuse_is_named(path, misuse, message):
    with pytest.raises(ha.HoldallError, match=message):
        misuse(network(path))


def test_tensors_copy_share_and_slice():
    data, shared, copied = np.arange(12).reshape(3, 4), lite.Tensor(), lite.Tensor()
    assert shared.get_tensor_total_size_in_byte() == 0
    shared.set_data_by_share(data)
    copied.copy_from(shared)
    shared.slice([1, 0], [2, 4], [1, 2]).fill_zero()
    shared.get_memory_ptr([2, 1])[:8] = np.int64(-1).tobytes()
    assert data.tolist() == [[0, 1, 2, 3], [0, 5, 0, 7], [8, -1, 10, 11]]
    copied.reshape((-1, 6))
    assert (copied.to_numpy() == np.arange(12).reshape(2, 6)).all()
    assert (copied.nbytes, copied.get_layout().get_elem_size()) == (96, 8)
    copied.set_layout(lite.Layout((2,)))
    copied.set_data_by_copy([7, 8])
    assert copied.get_data_by_share().tobytes() == np.int64([7, 8]).tobytes()


def test_forward_returns_before_the_run_and_callbacks_fire_once(path):
    net, events = network(path), []
    net.set_start_callback(lambda inputs: events.append(list(inputs)))
    net.set_finish_callback(lambda outputs: events.append(outputs["y"][1].to_numpy().shape))
    net.get_input_tensor(0).set_data_by_share(floats(2, 64))
    with net._arena.lock:
        net.forward()
        assert events == [["x"]]
    net.wait()
    net.wait()
    net.set_async_callback(lambda: events.append(threading.current_thread() is threading.main_thread()))
    answer(net, floats(3, 64))
    assert events == [["x"], (2, 64), ["x"], False, (3, 64)]
    net.set_async_callback(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        answer(net, floats(3, 64))


@pytest.mark.parametrize("in_place", [False, True])
def test_thread_settings(path, in_place):
    def prepare(net):
        Runtime.set_cpu_threads_number(net, 3)
        if in_place:
            Runtime.set_cpu_inplace_mode(net)

    net, threads = network(path, prepare=prepare), {}
    Runtime.set_runtime_thread_affinity(net, lambda index: threads.update({index: threading.get_ident()}))
    assert (Runtime.get_cpu_threads_number(net), Runtime.is_cpu_inplace_mode(net)) == (3, in_place)
    assert sorted(threads) == [0, 1, 2] and len(set(threads.values())) == 3
    assert (threads[2] == threading.get_ident()) == in_place
    assert (answer(net, floats(70, 64)) == answer(network(net), floats(70, 64))).all()
    with pytest.raises(ZeroDivisionError):
        Runtime.set_runtime_thread_affinity(net, lambda index: 1 / index)


@pytest.mark.parametrize("one_arena", [False, True])
def test_threads_make_use_and_drop_networks(path, one_arena):
    source, feeds = network(path), [floats(rows, 64) for rows in (1, 7, 30)]
    expected = [answer(source, x).tobytes() for x in feeds]

    def client(_):
        net = source
        for index in range(60):
            if index % 10 == 0:
                net = network(net, prepare=lambda new: one_arena and Runtime.share_runtime_memory_with(new, source))
            assert answer(net, feeds[index % 3]).tobytes() == expected[index % 3]
        return net._arena is source._arena

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(client, range(8))) == [one_arena] * 8

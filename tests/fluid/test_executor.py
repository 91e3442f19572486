import numpy as np
import pytest
from fluid_harness import start, starting_as, value
from onnx_harness import floats

import holdall as ha
import holdall.fluid as fluid
from holdall.fluid import layers as L

FEED = {"x": np.float32([[1, 2]]), "label": np.float32([[0]])}


@pytest.fixture
def prediction():
    y = L.fc(L.data("x", [2]), 1, param_attr=starting_as([[1], [1]], name="w"), bias_attr=False)
    fluid.optimizer.SGD(0.5).minimize(L.mean(L.square_error_cost(y, L.data("label", [1]))))
    return y


def test_errors_name_the_variable_and_change_nothing(prediction):
    exe = fluid.Executor()
    with pytest.raises(ha.InputError, match=r"'w' is not initialized.*startup"):
        exe.run(feed=FEED)
    exe.run(fluid.default_startup_program())
    for feed, fetch, error, message in [
        ({"x": FEED["x"]}, prediction, ha.InputError, "'label'.*feed"),
        (FEED, "fc_9.tmp_0", ha.InputError, "'fc_9.tmp_0' is not in this program"),
        ({**FEED, "x": floats(1, 3)}, [], ha.InputError, r"'x' float32\[1,3\]"),
        ({**FEED, "x": [[1, 2]]}, [], TypeError, "'x'"),
        (list(FEED.values()), [], TypeError, "dictionary"),
    ]:
        with pytest.raises(error, match=message):
            exe.run(feed=feed, fetch_list=fetch)
    assert value("w").tolist() == [[1], [1]]
    with pytest.warns(UserWarning, match="'stray'"):
        assert exe.run(feed={**FEED, "stray": FEED["x"]}, fetch_list=prediction)[0].item() == 3
    fluid.global_scope().find_var("w").get_tensor().set(np.ones(3, "f4"), fluid.CPUPlace())
    with pytest.raises(ha.InputError, match=r"'w' as float32\[2,1\]"):
        exe.run(feed=FEED)
    exe.close()
    with pytest.raises(RuntimeError, match="closed"):
        exe.run(feed=FEED)


def test_every_op_runs_unless_pruned_and_fetches_come_last(prediction):
    exe = start()
    assert exe.run(feed={"x": FEED["x"]}, fetch_list=[prediction], use_prune=True)[0].item() == 3
    assert exe.run(feed=FEED) == []
    assert value("w").tolist() == [[-2], [-5]]
    first, second = exe.run(feed=FEED, fetch_list=["w", "w"])
    exe.run(feed=FEED)
    first[:] = 0
    assert second.tolist() == [[10], [19]]
    start()
    assert value("w").tolist() == [[1], [1]]


def test_only_fluid_data_checks_its_feeds():
    loose, strict = L.abs(L.data("loose", [1, 2, 2])), L.abs(fluid.data("strict", [None, 2]))
    exe = start()
    for shape in [(1, 2, 2), (3, 1, 2, 2), (5,), (0, 1, 2, 2)]:
        results = exe.run(None, {"loose": np.ones(shape), "strict": floats(shape[0], 2)}, [loose, strict])
        assert [each.shape for each in results] == [shape, (shape[0], 2)]
    for bad in (floats(2), floats(1, 3), np.ones((1, 2))):
        with pytest.raises(ValueError, match="strict"):
            exe.run(None, {"loose": floats(2), "strict": bad})


def test_an_edit_is_seen_by_the_next_run():
    y, exe, feed = L.scale(L.data("x", [1]), 2), start(), {"x": np.float32([[1]])}
    assert exe.run(None, feed, y)[0].item() == 2
    y.op._set_attr("scale", 5.0)
    assert exe.run(None, feed, y)[0].item() == 5
    y.persistable = True
    exe.run(None, feed, y)[0][:] = 0
    assert value(y).tolist() == [[5]]
    assert exe.run(None, {**feed, y.name: np.float32([[7]])}, y)[0].item() == 5


def test_a_state_can_shift_onto_itself():
    state = L.create_parameter([3], "float32", attr=starting_as([1, 2, 3]))
    L.assign(L.concat([L.data("new", [1], False), L.split(state, [2, 1])[0]]), state)
    fluid.memory_optimize(fluid.default_main_program())
    exe = start()
    assert [exe.run(None, {"new": np.float32([n])}, state)[0].tolist() for n in (4, 5)] == [[4, 1, 2], [5, 4, 1]]


def test_scopes_nest_and_keep_values_apart(prediction):
    exe, outer = start(), fluid.global_scope()
    other, inner = fluid.core.Scope(), outer.new_scope()
    exe.run(fluid.default_startup_program(), scope=other)
    [tensor] = exe.run(feed=FEED, fetch_list=[prediction], scope=inner, return_numpy=False)
    assert (np.array(tensor).item(), tensor.lod(), tensor.recursive_sequence_lengths()) == (3, [], [])
    assert value("w").tolist() == [[-2], [-5]]
    assert np.array(other.find_var("w").get_tensor()).tolist() == [[1], [1]]
    assert inner.find_var("w") is outer.var("w")
    assert outer.find_var(prediction.name) is None


def test_samples_become_feeds():
    feeder = fluid.DataFeeder([L.data("image", [1, 2, 2]), L.data("label", [1], dtype="int64").name], fluid.CPUPlace())
    reader = fluid.io.batch(fluid.io.shuffle(lambda: (([n] * 4, n) for n in range(5)), 3), 2)
    feeds = [feeder.feed(samples) for samples in reader()]
    assert [(feed["image"].shape, feed["image"].dtype) for feed in feeds] == [((n, 1, 2, 2), "f4") for n in (2, 2, 1)]
    assert sorted(label for feed in feeds for [label] in feed["label"]) == [0, 1, 2, 3, 4]
    with pytest.raises(ha.InputError, match="image"):
        feeder.feed([([1] * 8, 0)])

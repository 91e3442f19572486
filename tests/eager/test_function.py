import gc
import os
import threading

import numpy as np
import pytest
from op_cases import CASES

import holdall as ha


class Network(ha.nn.Module):
    def __init__(self, width=16):
        ha.nn.manual_seed(0)
        self.conv, self.norm = ha.nn.Conv2d(2, 4, 3, bias=False), ha.nn.BatchNorm2d(4)
        self.hidden = [ha.nn.Linear(16, width), ha.nn.Dropout(0.2), ha.nn.Linear(width, width), ha.nn.LayerNorm(width)]
        self.head = ha.nn.Linear(width, 3)

    def forward(self, x):
        x = ha.max_pool2d(ha.relu(self.norm(self.conv(x))), 2).reshape(x.shape[0], -1)
        for layer in self.hidden:
            x = ha.recompute_grad(layer)(ha.tanh(x))
        return self.head(x)


def batch(size):
    random = np.random.default_rng(size)
    return random.normal(size=(size, 2, 6, 6)).astype("float32"), random.integers(3, size=size)


def train(wrap, width=16):
    """Steps at two batch sizes, with evaluation, a new rate and an assignment in between. Returns all that it saw."""
    model, optimizer, seen = Network(width), ha.optim.AdamW(0.01), []

    @wrap
    def step(x, labels):
        with ha.GradientTape(budget="1GiB") as tape:
            loss = ha.cross_entropy(model(x), labels)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.parameters()), model.parameters(), strict=True))
        return loss

    predict = ha.function(model) if wrap is not unchanged else model
    for index, size in enumerate([8, 8, 5, 8, 5, 5]):
        seen += [step(*batch(size)), model.state_dict()["hidden.2.weight"]]
        if index == 2:
            optimizer.lr = 0.03
            model.hidden[2].weight.assign(model.hidden[2].weight * 0.5)
        if index % 2:
            seen.append(predict(batch(4)[0]))
            model.eval()
            seen.append(predict(batch(4)[0]))
            model.train()
    return [each.numpy() for each in [*seen, *model.state_dict().values()]], step


def unchanged(fn):
    return fn


def test_a_captured_step_trains_as_the_eager_one_does():
    for ours, eager in zip(train(ha.function)[0], train(unchanged)[0], strict=True):
        np.testing.assert_allclose(ours, eager, rtol=1e-4, atol=1e-5, strict=True)


def test_the_smallest_budget_spills_and_keeps_the_bits(tmp_path):
    expected, plain = train(ha.function(optimize=False), 512)
    results, tight = train(ha.function(budget="min", spill_dir=tmp_path), 512)
    assert [each.tobytes() for each in results] == [each.tobytes() for each in expected]
    assert tight.plan(*batch(8)).peak_bytes < plain.plan(*batch(8)).weight_bytes
    assert any(node.name.startswith("gradients/hidden.2/") for node in tight.graph.nodes)


@pytest.mark.parametrize("case", CASES[::3], ids=lambda case: case.name)
def test_captured_ops_and_gradients_equal_eager_ones(case):
    def both(*inputs):
        with ha.GradientTape() as tape:
            tape.watch(inputs)
            result = case.ours(*inputs)
        return result, *tape.gradient(result, inputs, ha.cos(result), "zero")

    inputs = [ha.constant(array) for array in case.arrays()]
    for ours, eager in zip(ha.function(both)(*inputs), both(*inputs), strict=True):
        np.testing.assert_allclose(ours.numpy(), eager.numpy(), atol=1e-12, strict=True)


def test_is_captured_once_for_each_shape_and_other_value():
    seen = []

    @ha.function
    def scaled(batch, factor=1):
        seen.append(factor)
        return {"y": (batch["x"] * factor, None), "factor": factor}

    first, second = scaled({"x": [1]}), scaled({"x": np.array([5])})
    assert (first["y"][0].item(), second["y"][0].item(), second["y"][1], second["factor"]) == (1, 5, None, 1)
    assert scaled({"x": [1]}, 2.0)["y"][0].dtype == "float32"
    scaled({"x": [1]}, factor=2), scaled({"x": [1, 2]}), scaled({"x": [3]})
    assert [*map(repr, seen)] == ["1", "2.0", "2", "1"]
    with pytest.warns(UserWarning, match="captured more than 16 times"):
        [scaled({"x": [1]}, factor) for factor in range(20)]


def test_a_function_that_switches_modes_itself_is_captured_once():
    layer, traces = ha.nn.Dropout(), []

    @ha.function
    def evaluate(x):
        traces.append(x)
        y = layer.eval()(x)
        layer.train()
        return y

    assert [float(evaluate(ha.ones(50)).sum()) for _ in range(3)] == [50] * 3
    assert len(traces) == 1


def test_a_variable_is_held_once_and_reads_stay_snapshots(held):
    state = ha.Variable(np.arange(1.0, 4.0))
    shift = ha.function(lambda buffer, new: buffer.assign(ha.concatenate([buffer[1:], new])))
    shift(state, [4.0])
    address = np.asarray(state).ctypes.data
    shift(state, [5.0])
    assert (np.asarray(state).ctypes.data, held()[1]) == (address, 0)
    snapshot, exported = state[::-1], np.asarray(state)
    assert shift(state, [6.0]).numpy().tolist() == state.numpy().tolist() == [4, 5, 6]
    assert (snapshot.numpy().tolist(), exported.tolist()) == ([5, 4, 3], [3, 4, 5])
    del shift
    assert state.assign_add(1).numpy().tolist() == [5, 6, 7]


def test_a_dropped_function_closes_its_spill_file(tmp_path):
    def open_files():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    before = open_files()
    w = ha.Variable(np.ones((1000, 1000), "float32"))
    step = ha.function(lambda w: w.assign(ha.dropout(w)).sum(), budget="min", spill_dir=tmp_path)
    step(w)
    assert open_files() > before
    del step, w
    assert open_files() <= before


def test_a_refused_call_changes_nothing():
    table = ha.Variable(np.ones((300, 300), "float32"))

    def decay(rows):
        table.assign(table * 0.5)
        return ha.sum(table[rows])

    with pytest.raises(ha.BudgetError) as caught:
        ha.function(decay, budget=1000, spill=False)([0])
    step = ha.function(decay, budget=caught.value.minimum_bytes, spill=False)
    with pytest.raises(ha.InputError, match="index 300 is out of range"):
        step([300])
    assert float(step([1])) == 150


def test_plans_take_examples_types_or_shapes_and_run_nothing():
    count = ha.Variable(0)
    step = ha.function(lambda x, y: (count.assign_add(1), x @ y))
    with pytest.raises(ha.InputError, match="no graph until"):
        _ = step.graph
    assert step.plan({"x": (2, 3), "y": (3, 50)}).flops >= 600
    assert step.plan(ha.TensorType("float64", (2, 3)), y=np.ones((3, 500))).peak_bytes >= 8000
    assert step.plan({"x": (20, 3)}).peak_bytes >= 80_000
    assert int(count) == 0


def test_python_cannot_branch_on_a_captured_value():
    with pytest.raises(ha.InputError, match=r"captured value.*cannot read it or branch on it"):
        ha.function(lambda x: x if x > 0 else -x)(ha.constant(1.0))
    leaked = []
    ha.function(leaked.append)(ha.constant(1.0))
    with pytest.raises(ha.InputError, match="captured value"):
        leaked[0] + 1


def test_methods_nest_and_can_be_differentiated():
    class Model(ha.nn.Module):
        def __init__(self):
            self.w = ha.Variable(3.0)

        @ha.function
        def forward(self, x):
            return x * self.w * self.w

    def slope(x):
        with ha.GradientTape() as tape:
            y = model(x)
        return tape.gradient(y, model.w)

    model = Model()
    assert [float(f(np.float32(2))) for f in (model, slope, ha.function(slope))] == [18, 12, 12]


def test_functions_in_several_threads_lose_no_update():
    counts = [ha.Variable(0), ha.Variable(0)]

    def work(order):
        step = ha.function(lambda: [each.assign_add(1) for each in order])
        for _ in range(200):
            step()

    threads = [threading.Thread(target=work, args=(order,)) for order in (counts, counts[::-1])]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [*map(int, counts)] == [400, 400]

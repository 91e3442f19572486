"""`cond` and `while_loop` in captures, against the same functions run at once, and against PyTorch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from onnx_harness import assert_close, floats, run, run_peer

import holdall as ha


def halved_until_small(x, w):
    def body(count, y):
        return count + 1, ha.cond(ha.sum(y) > 0, lambda: ha.tanh(y @ w) * 0.5, lambda: y * ha.sum(w * w) * -0.01)

    count, y = ha.while_loop(lambda count, y: (ha.max(abs(y)) > 0.05) & (count < 6), body, [0, x])
    return ha.sum(y * y) * count


def halved_in_torch(x, w):
    count, y = 0, x
    while y.abs().max() > 0.05 and count < 6:
        count, y = count + 1, torch.tanh(y @ w) * 0.5 if y.sum() > 0 else y * (w * w).sum() * -0.01
    return (y * y).sum() * count


def with_gradients(function):
    def differentiated(*inputs):
        with ha.GradientTape() as tape:
            tape.watch(inputs)
            result = function(*inputs)
        return result, *tape.gradient(result, inputs, unconnected_gradients="zero")

    return differentiated


@pytest.mark.parametrize("scale", [1, -1, 1e-3, 40])
def test_gradients_are_those_of_pytorch(scale):
    x, w = floats(3, 4) * scale, floats(4, 4)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, w)]
    result = halved_in_torch(*leaves)
    expected = [result.detach(), *torch.autograd.grad(result, leaves, materialize_grads=True)]
    function = with_gradients(halved_until_small)
    at_once = function(ha.constant(x), ha.constant(w))
    planned, smallest = (ha.function(function, budget=budget)(x, w) for budget in (None, "min"))
    for wanted, eager, fast, small in zip(expected, at_once, planned, smallest, strict=True):
        np.testing.assert_allclose(eager, wanted, rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(fast, wanted, rtol=1e-4, atol=1e-7)
        np.testing.assert_array_equal(small, fast)


def test_second_derivative_of_a_loop():
    @ha.function
    def curvature(x, n):
        with ha.GradientTape() as outer:
            outer.watch(x)
            with ha.GradientTape() as inner:
                inner.watch(x)
                _, power = ha.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), [0, 1.0])
            slope = inner.gradient(power, x)
        return power, slope, outer.gradient(slope, x)

    for n in range(5):
        expected = [3.0**n, n * 3.0 ** (n - 1), n * (n - 1) * 3.0 ** (n - 2)]
        assert [*map(float, curvature(np.float32(3), np.int64(n)))] == expected


def test_only_the_branch_that_is_taken_assigns_and_checks():
    taken, total = ha.Variable(0), ha.Variable([0.0, 0.0])

    @ha.function
    def step(x, index):
        def add():
            taken.assign_add(1)
            total.assign_add(x)
            return ha.take(x, index, 0)

        return ha.cond(index < 2, add, lambda: -1.0)

    results = [float(step([1.0, 2.0], np.int64(index))) for index in (1, 7, 0)]
    assert (results, int(taken), total.numpy().tolist()) == ([2, -1, 1], 2, [2, 4])


def test_a_loop_carries_variables_and_draws_anew_at_each_turn():
    turns = ha.Variable(0)

    def body(rows):
        turns.assign_add(1)
        return ha.concatenate([rows, ha.dropout(ha.ones((1, 64)), 0.5)])

    (rows,) = ha.function(lambda rows: ha.while_loop(lambda _: turns < 4, body, [rows]))(np.zeros((0, 64), "f4"))
    assert int(turns) == 4
    assert len({row.tobytes() for row in rows.numpy()}) == 4


def head_or_twice(x):
    parts = ha.cond(ha.sum(x) > 0, lambda: {"a": x[:2], "b": None}, lambda: {"b": None, "a": ha.concatenate([x, x])})
    return parts["a"] * ha.arange(parts["a"].shape[0])


@pytest.mark.parametrize("x", [[1, 2, 3], [-1, -2, 0], [5], []])
def test_branches_may_differ_in_size(x):
    x = np.array(x, "f4")
    model = ha.capture(head_or_twice, ha.TensorType("float32", ("n",)))
    expected = x[:2] if x.sum() > 0 else np.tile(x, 2)
    for result in (ha.compile(model)({"x": x})["output"], model(x)["output"]):
        np.testing.assert_array_equal(result, expected * np.arange(len(expected)))


def test_captured_control_flow_is_saved_in_both_formats(tmp_path):
    types = ha.TensorType("float32", ("n", 4)), ha.TensorType("float32", (4, 4))
    model = ha.capture(with_gradients(halved_until_small), *types)
    for name in ("model.hold", "model.onnx"):
        model.save(tmp_path / name)
    held, exported = ha.load(tmp_path / "model.hold"), ha.load(tmp_path / "model.onnx")
    for scale in (1, -1, 1e-3):
        feed = dict(zip(model.inputs, [floats(3, 4) * scale, floats(4, 4)], strict=True))
        expected = run(model, feed)
        assert_close(run(held, feed), expected, tolerance=0)
        assert_close(run(exported, feed), expected)
        assert_close(run_peer(tmp_path / "model.onnx", feed), expected)


def test_a_model_that_is_called_twice_measures_twice():
    model = ha.capture(head_or_twice, ha.TensorType("float32", ("n",)))
    both = ha.function(lambda x: (model(x)["output"], model(-x)["output"]))([1.0, 2.0, 3.0])
    assert [each.numpy().tolist() for each in both] == [[0, 2], [0, -2, -6, -3, -8, -15]]


def test_outputs_belong_to_the_caller():
    w, x = ha.Variable([1.0, 2.0]), np.array([3, 4], "f4")
    run = ha.compile(ha.capture(lambda x, flag: ha.cond(flag, lambda: (x, x, w), lambda: (w, x, -x)), x, True))
    outputs = [*run({"x": x, "flag": True}).values()]
    assert [each.tolist() for each in outputs] == [[3, 4], [3, 4], [1, 2]]
    arrays = [x, *outputs]
    assert all(each.flags.writeable for each in outputs)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def recurrent_model(width=96):
    first, inner, last = (ha.Variable(floats(width, width, seed=n) * 0.1, name=f"w{n}") for n in range(3))

    def forward(x):
        y = ha.tanh(x @ first)
        y = ha.cond(ha.sum(x) > 0, lambda: ha.tanh(y @ inner), lambda: y * y)
        return ha.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + ha.tanh(y @ last)), [0, y])[1]

    return ha.capture(forward, ha.TensorType("float32", ("batch", width)))


def trained(model, steps=4, **options):
    trainer = ha.Trainer(model, "mse", ha.optim.AdamW(1e-3), **options)
    losses = [
        trainer.step({"x": abs(floats(8, 96)) * (-1) ** n, "labels": floats(8, 96, seed=1)}) for n in range(steps)
    ]
    return losses, {name: weight.tobytes() for name, weight in trainer.model.weights.items()}


def test_training_gives_the_same_bits_at_every_budget(tmp_path):
    model = recurrent_model()
    losses, weights = trained(model)
    assert losses[2] < losses[0] and losses[3] < losses[1]
    assert all(weights[name] != model.weights[name].tobytes() for name in weights)
    for options in ({"budget": "min"}, {"budget": "min", "spill": False}, {"budget": 300_000}, {"optimize": False}):
        assert trained(model, spill_dir=tmp_path, **options) == (losses, weights)


def test_a_loss_may_branch():
    w = ha.Variable([[2.0]], name="w")

    def loss(outputs, batch):
        error = ha.sum(outputs["output"] - batch["labels"])
        return ha.cond(abs(error) < 1, lambda: error * error / 2, lambda: abs(error) - 0.5)

    trainer = ha.Trainer(ha.capture(lambda x: x @ w, ha.TensorType("float32", ("n", 1))), loss, ha.optim.SGD(0.75))
    batch = {"x": np.ones((1, 1), "f4"), "labels": np.zeros((1, 1), "f4")}
    assert [trainer.step(batch) for _ in range(4)] == [1.5, 0.75, 0.125, 0.125**2 / 2]


def test_the_plan_is_the_smallest_budget_that_works():
    model, x = recurrent_model(), abs(floats(64, 96))
    smallest = ha.compile(model, budget="min").plan({"x": x.shape}).peak_bytes
    expected = ha.compile(model)({"x": x})["output"]
    np.testing.assert_array_equal(ha.compile(model, budget=smallest)({"x": x})["output"], expected)
    with pytest.raises(ha.BudgetError) as refusal:
        ha.compile(model, budget=1000)({"x": x})
    assert refusal.value.minimum_bytes == smallest


def test_a_budget_error_in_the_middle_changes_no_weight():
    runs = ha.Variable(0)

    @ha.function(budget="1MiB")
    def doubled(x, times):
        runs.assign_add(1)
        return ha.sum(ha.while_loop(lambda i, _: i < times, lambda i, y: (i + 1, ha.concatenate([y, y])), [0, x])[1])

    with pytest.raises(ha.BudgetError):
        doubled([1.0], np.int64(30))
    assert (float(doubled([1.0], np.int64(10))), int(runs)) == (1024, 1)


def test_a_compiled_model_goes_with_its_last_reference():
    run = ha.compile(recurrent_model())
    run({"x": floats(2, 96)})
    session = weakref.ref(run._session)
    gc.disable()
    try:
        del run
        assert session() is None
    finally:
        gc.enable()


@ha.custom_gradient
def damped(x):
    return x, lambda grad: grad * 0.1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ha.cond(x > 0, lambda: x, lambda: x), "a condition is one number"),
        (lambda x: ha.cond(x[0] > 0, x, x), "takes functions"),
        (lambda x: ha.cond(x[0] > 0, lambda: x, lambda: (x, x)), "nest them alike"),
        (lambda x: ha.cond(x[0] > 0, lambda: x, lambda: x[0]), "number of dimensions"),
        (lambda x: ha.while_loop(lambda i: i < 2, lambda i: i + 0.5, [0]), "element type"),
        (lambda x: ha.while_loop(lambda i: i < 2, lambda i: i, x), "list or tuple"),
        (with_gradients(lambda x: ha.cond(x[0] > 0, lambda: damped(x), lambda: x)), "custom gradient"),
        (with_gradients(lambda x: ha.while_loop(lambda y: y[0] < 9, lambda y: y[1:], [x])[0]), "change shape"),
    ],
)
def test_misuse_is_named(function, message):
    with pytest.raises(ha.InputError, match=message):
        ha.function(function)([1.0, 2.0])

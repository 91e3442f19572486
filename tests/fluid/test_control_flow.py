"""Fluid's branches and loops, against worked examples and PyTorch."""

import numpy as np
import pytest
import torch
from fluid_harness import bits, declared, start, starting_as, value
from onnx_harness import floats

import holdall as ha
import holdall.fluid as fluid
from holdall.fluid import layers


def constant(number, dtype="int64"):
    return layers.fill_constant([1], dtype, number)


def test_while_moves_state_by_writing_outer_variables():
    limit, i, total = fluid.data("limit", [1], "int64"), constant(0), constant(0, "float32")
    going = layers.less_than(i, limit)
    with layers.While(going).block():
        layers.assign(total + layers.cast(i, "float32"), total)
        layers.increment(i)
        layers.less_than(i, limit, cond=going)
    exe = start()
    for turns in (0, 1, 10):
        assert exe.run(feed={"limit": np.array([turns])}, fetch_list=[i, total]) == [turns, sum(range(turns))]


def test_while_loop_nests_and_may_swap():
    def body(i, pair):
        return i + 1, {"b": pair["a"] + pair["b"], "a": pair["b"]}

    first = constant(0)
    _, pair = layers.while_loop(lambda i, _: i < 10, body, [first, {"a": constant(0), "b": constant(1)}])
    assert start().run(fetch_list=[pair["a"], first]) == [55, 0]


def test_only_the_chosen_branch_has_an_effect():
    x, count = declared("x", floats(1, 3)), layers.create_global_var([1], 0, "int64", persistable=True)

    def counted():
        layers.increment(count)
        return x, layers.concat([x, x])

    _, y = layers.cond(layers.reduce_sum(x) > 0, counted, lambda: [x, -x])
    assert y.shape == (-1, 3)
    exe = start()
    shapes = [exe.run(feed={"x": np.full((2, 3), sign, "f4")}, fetch_list=[y])[0].shape for sign in (1, -1, 1)]
    assert (shapes, value(count)) == ([(4, 3), (2, 3), (4, 3)], 2)


W, V, X = floats(4, 4) / 2, floats(4, 4, seed=1) / 2, floats(5, 4)


def recurrent_loss(dropout=0.0):
    def dense(y, name, numbers):
        return layers.fc(y, 4, param_attr=starting_as(numbers, name=name), bias_attr=False, act="tanh")

    def body(i, y):
        y = layers.cond(i < 2, lambda: dense(y, "w", W), lambda: dense(layers.dropout(y, dropout), "v", V))
        return i + 1, y

    x, turns = declared("x", X), fluid.data("turns", [1], "int64")
    return layers.mean(layers.square(layers.while_loop(lambda i, _: i < turns, body, [constant(0), x])[1]))


@pytest.mark.parametrize("turns", [0, 1, 4])
def test_gradients_are_those_of_pytorch(turns):
    loss = recurrent_loss()
    fluid.backward.append_backward(loss)
    w, v, y = leaves = [torch.tensor(each, requires_grad=True) for each in (W, V, X)]
    for turn in range(turns):
        y = torch.tanh(y @ (w if turn < 2 else v))
    expected = torch.autograd.grad(y.square().mean(), leaves, materialize_grads=True)
    grads = start().run(feed={"x": X, "turns": np.array([turns])}, fetch_list=["w@GRAD", "v@GRAD", "x@GRAD"])
    for ours, theirs in zip(grads, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)


FEED = {"x": X, "turns": np.array([4])}


def test_sub_blocks_survive_clones_and_every_plan(capsys):
    loss = recurrent_loss(dropout=0.5)
    fluid.optimizer.Adam(0.01).minimize(loss)
    main = fluid.default_main_program()
    optimized, smallest = main.clone(), main.clone()
    fluid.memory_optimize(optimized, [loss], print_log=True)
    assert "peak after" in capsys.readouterr().out
    fluid.memory_optimize(smallest, budget="min")
    histories = []
    for program in (main, optimized, smallest, fluid.Program.parse_from_string(main.desc.serialize_to_string())):
        with fluid.scope_guard(fluid.Scope()):
            exe = start()
            histories.append(bits([*(exe.run(program, FEED, [loss])[0] for _ in range(3)), value("w"), value("v")]))
        assert program.num_blocks == 4
    assert histories == histories[:1] * 4
    assert histories[0][3:] != bits([W, V])


def test_a_saved_model_keeps_its_sub_blocks_in_test_mode(tmp_path):
    loss = recurrent_loss(dropout=0.5)
    fluid.optimizer.SGD(0.1).minimize(loss)
    exe, y = start(), np.tanh(np.tanh(X @ W) @ W)
    expected = np.square(np.tanh(np.tanh(y / 2 @ V) / 2 @ V)).mean()
    fluid.io.save_inference_model(tmp_path, ["x", "turns"], [loss], exe)
    with fluid.scope_guard(fluid.Scope()):
        program, _, fetches = fluid.io.load_inference_model(tmp_path, exe)
        np.testing.assert_allclose(exe.run(program, FEED, fetches)[0], expected, rtol=1e-5)
    np.testing.assert_allclose(ha.compile(ha.load(tmp_path))(FEED)[loss.name], expected, rtol=1e-5)


def test_misuse_is_named_and_leaves_the_global_block_current():
    i, inside = constant(0), []
    with pytest.raises(TypeError, match="one bool"):
        layers.While(i)
    with pytest.raises(ha.InputError, match="never end"), layers.While(i < 1).block():
        inside.append(i + 1)
    with pytest.raises(ha.InputError, match="only inside a branch or loop"):
        layers.abs(inside[0])
    with pytest.raises(ha.InputError, match="nest them alike"):
        layers.cond(i < 1, lambda: i, None)
    assert start().run(fetch_list=[i + 2]) == [2]

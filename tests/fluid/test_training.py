"""Backward passes, optimizers, regularizers and clips."""

import numpy as np
import pytest
import torch
from fluid_harness import bits, declared, start, starting_as, value
from onnx_harness import floats

import holdall.fluid as fluid
from holdall.fluid import clip, optimizer, regularizer
from holdall.fluid import layers as L


def adam(p, g, state, t):
    m, v = state[:2] = 0.8 * state[0] + 0.2 * g, 0.9 * state[1] + 0.1 * g * g
    return p - 0.1 * np.sqrt(1 - 0.9**t) / (1 - 0.8**t) * m / (np.sqrt(v) + 0.01)


def centered_rmsprop(p, g, state, t):
    square, mean = state[:2] = 0.9 * state[0] + 0.1 * g * g, 0.9 * state[1] + 0.1 * g
    state[2] = 0.5 * state[2] + 0.1 * g / np.sqrt(square - mean * mean + 0.01)
    return p - state[2]


def trained_weight(ours):
    """Yields the weight after each step on the loss sum(w^3)."""
    w = L.create_parameter([5], "float32", attr=starting_as(floats(5)))
    ours.minimize(L.reduce_sum(w * w * w))
    exe = start()
    return (exe.run(fetch_list=[w])[0] for _ in range(4))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optimizer.SGD(0.01, regularization=regularizer.L2Decay(0.5)), {"weight_decay": 0.5}),
        (optimizer.MomentumOptimizer(0.01, 0.9), {"momentum": 0.9}),
        (optimizer.Momentum(0.01, 0.9, use_nesterov=True), {"momentum": 0.9, "nesterov": True}),
        (optimizer.Adagrad(0.01, 0.1), {"kind": torch.optim.Adagrad, "eps": 0.1}),
        (optimizer.RMSProp(0.01, epsilon=0), {"kind": torch.optim.RMSprop, "alpha": 0.95, "eps": 0}),
    ],
)
def test_optimizers_match_pytorch(ours, theirs):
    twin, settings = torch.tensor(floats(5), requires_grad=True), dict(theirs)
    peer = settings.pop("kind", torch.optim.SGD)([twin], lr=0.01, **settings)
    for weight in trained_weight(ours):
        twin.grad = 3 * twin.detach() ** 2
        peer.step()
        np.testing.assert_allclose(weight, twin.detach(), rtol=1e-5)


@pytest.mark.parametrize(
    ("ours", "formula"),
    [(optimizer.Adam(0.1, 0.8, 0.9, 0.01), adam), (optimizer.RMSProp(0.1, 0.9, 0.01, 0.5, True), centered_rmsprop)],
)
def test_epsilon_stands_where_fluid_puts_it(ours, formula):
    expected, state = floats(5).astype("f8"), [0, 0, 0]
    for step, weight in enumerate(trained_weight(ours), 1):
        expected = formula(expected, 3 * expected**2, state, step)
        np.testing.assert_allclose(weight, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        (clip.GradientClipByValue(3.5), [3, -3.5, 3.5]),
        (clip.GradientClipByValue(5, 0), [3, 0, 5]),
        (clip.GradientClipByNorm(10), [3, -4, 10]),
        (clip.GradientClipByGlobalNorm(6.5), [1.5, -2, 6]),
        (clip.GradientClipByGlobalNorm(20), [3, -4, 12]),
    ],
)
@pytest.mark.parametrize("on_optimizer", [False, True])
def test_gradients_are_clipped_and_then_regularized(bound, expected, on_optimizer):
    a = L.create_parameter([2], "float32", attr=starting_as([-2, 2], regularizer=regularizer.L1Decay(0.25)))
    b = L.create_parameter([1], "float32", attr=starting_as([2]))
    if not on_optimizer:
        clip.set_gradient_clip(bound)
    ours = optimizer.SGD(1, regularization=regularizer.L2Decay(0.5), grad_clip=bound if on_optimizer else None)
    ours.minimize(L.reduce_sum(a * L.assign(np.float32([3, -4]))) + b * 12)
    np.testing.assert_allclose(np.concatenate(start().run(fetch_list=[a, b])), np.subtract([-1.75, 1.75, 1], expected))


def test_the_flow_of_gradients_can_be_cut_and_bounded():
    a, b, c, d, unused = (L.create_parameter([1], "float32", name, starting_as([2])) for name in "abcde")
    stopped, bounded = L.square(b), L.square(d)
    stopped.stop_gradient, bounded.error_clip = True, clip.ErrorClipByValue(0.5)
    loss = a * stopped * c + bounded * 7
    pairs = fluid.backward.append_backward(loss, no_grad_set={"c"})
    assert [(p.name, g.name) for p, g in pairs] == [("a", "a@GRAD"), ("d", "d@GRAD")]
    [(_, again)] = fluid.backward.append_backward(loss, parameter_list=[c, unused.name])
    assert np.ravel(start().run(fetch_list=["a@GRAD", "d@GRAD", again])).tolist() == [8, 2, 8]


def test_gradients_take_seeds_and_differentiate_again():
    feed = {"x": np.float32([[1, 2]]), "seed": np.float32([[1, 10]])}
    x, seed = (declared(*each) for each in feed.items())
    [first] = fluid.gradients(L.square(x) * x, x, seed)
    [second] = fluid.gradients(first, x)
    assert np.ravel(start().run(None, feed, [first, second])).tolist() == [3, 120, 6, 120]


def test_the_rate_can_be_a_variable_and_the_halves_can_be_apart():
    w, rate = L.create_parameter([1], "float32", attr=starting_as([1])), L.data("rate", [1], False)
    ours = optimizer.SGD(rate)
    ours.apply_gradients([(p, g * 2) for p, g in ours.backward(L.mean(w))])
    exe = start()
    assert [exe.run(None, {"rate": np.float32([n])}, w)[0].item() for n in (1, 0.25)] == [-1, -1.5]


def test_recomputing_keeps_the_bits_and_saves_memory():
    def trained(recompute):
        main, startup, checkpoints = fluid.Program(), fluid.Program(), []
        main.random_seed = startup.random_seed = 1
        with fluid.program_guard(main, startup), fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
            x = L.data("x", [16])
            for _ in range(9):
                checkpoints.append(x := L.dropout(L.batch_norm(L.fc(x, 16, act="tanh")), 0.2))
            loss, ours = L.mean(L.square(x)), optimizer.SGD(0.1)
            if recompute:
                ours = optimizer.RecomputeOptimizer(ours)
                with pytest.raises(AssertionError):
                    ours.minimize(loss)
                ours._set_checkpoints(checkpoints[1::2])
            else:
                fluid.memory_optimize(main)
            ours.minimize(loss)
            exe, feed = start(), {"x": floats(512, 16)}
            losses = [exe.run(main, feed, loss)[0] for _ in range(2)]
            return exe.plan(main, feed, loss), bits([*losses, *map(value, main.all_parameters())])

    (plain, expected), (recomputing, actual) = trained(False), trained(True)
    assert actual == expected
    assert recomputing.recomputed_flops > 0 == plain.recomputed_flops
    assert recomputing.peak_bytes < 0.6 * plain.peak_bytes

import weakref

import numpy as np
import pytest

import holdall as ha
from holdall import autodiff
from holdall.formats.source import Source
from holdall.ops.builder import GraphBuilder

MB = 1 << 20


def gradient(function, *sources):
    with ha.GradientTape() as tape:
        tape.watch(sources)
        result = function()
    return tape.gradient(result, sources)


def test_a_custom_gradient_replaces_the_usual_one_and_keeps_nothing_alive(held):
    for _ in range(3):
        doubled, x = ha.custom_gradient(lambda x: (x * 2, lambda grad: grad * 0.1)), ha.constant(1.0)
        with ha.GradientTape() as tape:
            tape.watch(x)
            y = doubled(x)
        assert (float(y), float(tape.gradient(y, x))) == (2, pytest.approx(0.1))
        result = weakref.ref(y)
        del x, y
        assert (result(), held()) == (None, (0, 0))


def test_several_arguments_results_and_variables():
    w, a, b = ha.Variable(3.0), ha.constant([1.0, 2.0]), ha.Variable(4.0)

    @ha.custom_gradient
    def function(a, b, factor, *, label):
        def grad_fn(first, second, variables):
            assert [each is w for each in variables] == [True]
            return (first * factor, first + second, None), [7.0]

        return {label: a * b * w, "unused": a + b}, grad_fn

    grads = gradient(lambda: function(a, b, 5, label="y")["y"], a, b, w)
    assert [grad.numpy().tolist() for grad in grads] == [[5, 5], 2, 7]


def test_a_custom_gradient_can_be_differentiated():
    @ha.custom_gradient
    def softplus(x):
        e = ha.exp(x)
        return ha.log(1 + e), lambda grad: grad * (1 - 1 / (1 + e))

    x = ha.constant(0.0)
    assert float(gradient(lambda: gradient(lambda: softplus(x), x), x)[0]) == 0.25


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x, ValueError, r"must return \(result, grad_fn\)"),
        (lambda x: (x, lambda grad: (grad, grad)), ValueError, r"for 1 argument\(s\)"),
        (lambda x: (x, lambda grad: ha.ones(3)), ValueError, r"returned float32\[3\]"),
        (lambda x: (x * ha.Variable(1.0), lambda grad: grad), TypeError, "must take variables="),
    ],
)
def test_a_faulty_custom_gradient_is_named(function, error, message):
    x = ha.constant([1.0, 2.0])
    with pytest.raises(error, match=message):
        gradient(lambda: ha.custom_gradient(function)(x), x)


def test_a_graph_with_no_tape_uses_the_custom_gradient_too():
    builder, flipped = GraphBuilder(), ha.custom_gradient(lambda x: ([x * 2, x], lambda first, second: -first - second))
    with builder.active():
        x = builder.input("x", ha.ones(2).type)
        first, second = flipped(x)
        (grad,) = autodiff.gradients(builder, first * 3 + second, [x])
    assert ha.Model(Source(builder.finish({"grad": grad})), {})([1.0, 2.0])["grad"].numpy().tolist() == [-4, -4]


def test_recomputing_covers_arguments_variables_and_closures():
    w, x, outside = ha.Variable(3.0), ha.constant(2.0), ha.constant(1.0)

    def run():
        y, same = ha.recompute_grad(lambda pair, *, scale: (pair[0] * w * w * outside * scale, x))([x], scale=outside)
        w.assign(100.0)
        return y + same

    assert [*map(float, gradient(run, w, x, outside))] == [12, 10, 36]


def test_recomputing_saves_memory_and_keeps_the_bits(held):
    def chain(y):
        for _ in range(20):
            y = ha.tanh(y)
        return y

    x = ha.constant(np.linspace(-1, 1, MB // 4, dtype="float32"))
    with ha.GradientTape() as tape:
        tape.watch(x)
        y = ha.recompute_grad(lambda x: ha.recompute_grad(chain)(x))(x)
    assert held()[1] == 2 * MB
    assert tape.gradient(y, x).numpy().tobytes() == gradient(lambda: chain(x), x)[0].numpy().tobytes()


def test_recomputing_repeats_the_mask_and_no_side_effect():
    x, norm, results = ha.Variable(np.ones(1000, "float32")), ha.nn.BatchNorm2d(1), []

    @ha.recompute_grad
    def block(x):
        return ha.dropout(x, 0.5), norm(ha.constant([0.0, 4.0]).reshape(2, 1, 1, 1))

    for _ in range(2):
        with ha.GradientTape() as tape:
            y, _ = block(x)
        results.append(y.numpy())
        assert (tape.gradient(y, x).numpy() == results[-1]).all()
    assert (results[0] != results[1]).any()
    assert float(norm.running_mean) == pytest.approx(0.38)


def test_a_recomputed_gradient_can_be_differentiated():
    w, x = ha.Variable(2.0), ha.constant(3.0)
    cube = ha.recompute_grad(lambda x: x * x * x * w)
    assert [*map(float, gradient(lambda: gradient(lambda: cube(x), x), x, w))] == [36, 27]

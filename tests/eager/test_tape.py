import collections
import threading

import numpy as np
import pytest
import torch

import holdall as ha

MB = 1 << 20


def values(nest):
    return [None if each is None else each.numpy().tolist() for each in nest]


def test_watches_trainable_variables_and_what_it_is_told_to():
    w, frozen, x, other = ha.Variable(3.0), ha.Variable(2.0, trainable=False), ha.constant([1.0, 2.0]), ha.constant(1.0)
    with ha.GradientTape() as tape:
        tape.watch(x)
        y = ha.sum(ha.relu(x * w)) * frozen * other
        assert [each is w for each in tape.watched_variables()] == [True]
    assert values(tape.gradient(y, [x, w, frozen, other])) == [[6, 6], 6, None, None]
    with ha.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch({"only": [frozen]})
        y = w * frozen
    assert values(tape.gradient(y, [w, frozen], unconnected_gradients="zero")) == [0, 3]


def test_watching_does_not_reach_back():
    x = ha.constant(3.0)
    with ha.GradientTape() as outer, ha.GradientTape() as tape:
        outer.watch(x)
        early = x * x
        tape.watch([x, early])
        y = early * x
    assert values(tape.gradient(y, [x, early])) == [9, 3]
    assert float(outer.gradient(y, x)) == 27


def test_results_are_nested_as_the_sources_are():
    x, Pair = ha.Variable(2.0), collections.namedtuple("Pair", "first second")
    with ha.GradientTape() as tape:
        middle = x * x
        y = middle * 5
    grads = tape.gradient(y, {"pair": Pair(x, middle), "again": [(x,), y]})
    assert values(grads["pair"]._asdict().values()) == [20, 5]
    assert values([*grads["again"][0], grads["again"][1]]) == [20, 1]


def test_targets_are_totalled_with_their_weights():
    x = ha.Variable([1.0, 2.0])
    with ha.GradientTape(persistent=True) as tape:
        square, outer = x * x, ha.sum(x[:, None] * x, 0)
    assert values([tape.gradient(outer, x), tape.gradient(square, x, [10.0, 1.0])]) == [[6, 6], [20, 4]]
    assert values(tape.gradient([square, outer], [x], [np.array([0.0, 1.0]), None])) == [[6, 10]]
    with pytest.raises(ha.InputError, match=r"float32\[2\] cannot take an output gradient of type float32\[3\]"):
        tape.gradient(square, x, ha.ones(3))


def test_a_tape_answers_once_unless_it_is_persistent():
    x = ha.Variable(3.0)
    with ha.GradientTape() as tape:
        assert float(tape.gradient(x * x, x)) == 6
        after = x * x
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(after, x)
    with ha.GradientTape(persistent=True) as tape, pytest.warns(UserWarning, match="its own gradient"):
        first = tape.gradient(ha.exp(x * 2), x)
    assert float(tape.gradient(first, x)) == pytest.approx(4 * np.exp(6))


def test_can_be_paused_reset_and_entered_again():
    x, tape = ha.Variable(3.0), ha.GradientTape(persistent=True)
    with ha.GradientTape() as outer, tape:
        forgotten = x * x
        tape.reset()
        with pytest.raises(KeyError), tape.stop_recording():
            unseen = x * x
            raise KeyError
        y = x * unseen
    with tape:
        y = y * x
    assert values([tape.gradient(forgotten, x), tape.gradient(y, x), outer.gradient(unseen, x)]) == [None, 54, 6]


def test_misuse_is_named():
    tape = ha.GradientTape()
    for misuse, message in [
        (tape.reset, "needs a tape that is recording"),
        (tape.stop_recording().__enter__, "needs a tape that is recording"),
        (lambda: tape.watch(np.ones(2)), "but got a ndarray"),
        (lambda: tape.gradient(None, ha.ones(1)), "but got a NoneType"),
        (lambda: tape.gradient(ha.ones(1), ha.ones(1), unconnected_gradients="zeros"), "'none' or 'zero'"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    with tape, pytest.raises(ValueError, match="already recording"):
        tape.__enter__()
    with pytest.warns(UserWarning, match="int64"):
        tape.watch(ha.constant(1))


def test_nested_tapes_give_higher_derivatives():
    x = ha.Variable(0.5, "float64")
    with ha.GradientTape() as third:
        with ha.GradientTape() as second:
            with ha.GradientTape() as first:
                y = ha.tanh(x**3)
            slope = first.gradient(y, x)
        curve = second.gradient(slope, x)
    peer = torch.func.grad(torch.func.grad(torch.func.grad(lambda x: torch.tanh(x**3))))
    assert float(third.gradient(curve, x)) == pytest.approx(peer(torch.tensor(0.5, dtype=torch.float64)).item())


def test_a_read_is_a_snapshot_and_no_gradient_crosses_an_assignment():
    v, x = ha.Variable(3.0), ha.Variable(5.0)
    with ha.GradientTape() as tape:
        y = v * v
        v.assign(x * 2)
        y = y + v * v
    assert values(tape.gradient(y, [v, x])) == [26, None]


def test_jacobian_matches_pytorch():
    x, w = np.arange(6.0).reshape(2, 3) / 5, np.arange(12.0).reshape(3, 4) / 7
    sources = [ha.Variable(x), ha.Variable(w), ha.Variable(1.0)]
    with ha.GradientTape() as tape:
        y = ha.softmax(sources[0] @ sources[1])
    *ours, unconnected = tape.jacobian(y, sources)
    theirs = torch.autograd.functional.jacobian(lambda x, w: (x @ w).softmax(-1), (torch.tensor(x), torch.tensor(w)))
    assert unconnected is None
    for mine, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.numpy(), expected.numpy(), atol=1e-12, strict=True)
    with ha.GradientTape() as tape:
        y = sources[0][:0]
    assert [each.shape for each in tape.jacobian(y, sources[::2], "zero")] == [(0, 3, 2, 3), (0, 3)]


def test_a_tape_sees_only_its_own_thread():
    x, results = ha.Variable(3.0), {}

    def work(power):
        for _ in range(200):
            with ha.GradientTape() as tape:
                y = x**power
            results[power, float(tape.gradient(y, x))] = y

    with ha.GradientTape() as tape:
        threads = [threading.Thread(target=work, args=(power,)) for power in (2, 3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(results) == [(2, 6), (3, 27)]
    assert tape.gradient(results[2, 6], x) is None


def test_keeps_only_what_a_gradient_reads(held):
    x = ha.Variable(np.ones(MB // 4, "float32"))
    with ha.GradientTape() as tape:
        y = ha.sum(ha.tanh(-(x + 1) * 2) - x)
    assert held()[1] // MB == 2  # The variable, and the result of tanh.
    tape.gradient(y, x)
    assert held()[1] // MB == 1


def test_drops_dead_branches_while_recording(held):
    x = ha.Variable(np.ones(MB // 4, "float32"))
    with ha.GradientTape(persistent=True):
        branch = ha.exp(ha.tanh(ha.exp(x)))
        assert held()[1] // MB == 4
        del branch
        assert held() == (1, MB)


def test_frees_as_it_goes_backward(held):
    x, seen = ha.Variable(np.ones(MB // 4, "float32")), []

    @ha.custom_gradient
    def probe(x):
        return x, lambda grad: seen.append(held()[1] // MB) or grad

    with ha.GradientTape() as tape:
        y, unneeded = x, ha.sum(ha.exp(x))
        for _ in range(4):
            y = ha.tanh(probe(y))
        y = ha.sum(y)
    tape.gradient(y, x)
    assert seen == [5, 4, 3, 2], unneeded


@pytest.mark.parametrize("differentiates", [True, False])
def test_a_chain_of_100000_ops(differentiates, held):
    x = ha.constant(1.0)
    with ha.GradientTape() as tape:
        tape.watch(x)
        y = x
        for _ in range(100_000):
            y = y * x
        if differentiates:
            assert float(tape.gradient(y, x)) == 100_001
        del x, y
        assert held() == (0, 0)

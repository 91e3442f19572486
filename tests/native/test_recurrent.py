"""The kernels of layers with a state: the gated delta rule, short convolutions, and the pool of states."""

import numpy as np
import pytest
import torch
from kernel_harness import run_kernel


def operands(rng, length, depth, width, sharers=2, speed=1.0):
    keys, values = (2, length, 2, depth), (2, length, 2, sharers, width)
    query, key, value = (rng.standard_normal(shape) for shape in (keys, keys, values))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    decay, rate = -speed * rng.uniform(0.5, 1, values[:4]), rng.uniform(0, 1, values[:4])
    state = rng.standard_normal((2, 2, sharers, width, depth)).swapaxes(3, 4)
    return [each.astype(np.float32) for each in (query, key, value, decay, rate, state)]


def blank(*arrays):
    return [np.full(each.shape, np.nan, np.float32) for each in arrays]


def forward(given, **options):
    return run_kernel("delta_rule", given, blank(given[5], given[2], given[2]), **options)


def step_by_step(query, key, value, decay, rate, state):
    read = [value[:, :0]]
    for t in range(query.shape[1]):
        state = state * decay[:, t, ..., None, None].exp()
        written = rate[:, t, ..., None] * (value[:, t] - torch.einsum("bhk,bhrkv->bhrv", key[:, t], state))
        state = state + torch.einsum("bhk,bhrv->bhrkv", key[:, t], written)
        read.append(torch.einsum("bhk,bhrkv->bhrv", query[:, t], state)[:, None])
    return state, torch.cat(read, 1)


def assert_near(ours, theirs):
    expected = np.zeros_like(ours) if theirs is None else theirs.detach().numpy()
    np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-5 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    ("length", "depth", "width", "speed"),
    [(0, 3, 2, 1), (1, 1, 1, 1), (70, 37, 70, 1), (130, 64, 32, 0.01), (60, 8, 8, 20)],
)
def test_the_delta_rule_and_its_gradients_are_those_of_its_steps(isa, length, depth, width, speed):
    rng = np.random.default_rng(depth)
    given = operands(rng, length, depth, width, speed=speed)
    last, read, errors = forward(given, skew=1)
    to_last, to_read = (rng.standard_normal(each.shape, np.float32) for each in (last, read))
    to_last *= speed < 20  # So that every gradient of a decay is as small as the decay.
    inputs = [*given[:2], errors, *given[3:], to_read, to_last]
    grads, again = (run_kernel("delta_rule_grad", inputs, blank(*given), workers=x, skew=x) for x in (1, 3))
    assert [each.tobytes() for each in grads] == [each.tobytes() for each in again]

    wide = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in given]
    expected = step_by_step(*wide)
    torch.autograd.backward(expected, [torch.tensor(each, dtype=torch.float64) for each in (to_last, to_read)])
    for ours, theirs in zip([last, read, *grads], [*expected, *(each.grad for each in wide)], strict=True):
        assert_near(ours, theirs)


def test_no_bit_of_the_delta_rule_shows_where_the_positions_were_cut(isa):
    *given, state = operands(np.random.default_rng(0), 20, 33, 40)
    last, read, _ = forward([*given, state])
    for cut in (1, 13):
        early, late = ([each[:, part] for each in given] for part in (slice(cut), slice(cut, None)))
        middle = forward([*early, state], workers=1)[0]
        resumed = run_kernel("delta_rule", [*late, state], [middle, *blank(late[2], late[2])], first=False)
        for each in (resumed, forward([*late, middle], workers=3)):
            assert (each[0].tobytes(), each[1].tobytes()) == (last.tobytes(), read[:, cut:].tobytes())


@pytest.mark.parametrize(("length", "channels", "taps"), [(1, 1, 1), (2, 9, 4), (70, 530, 3)])
def test_a_short_convolution_is_that_of_pytorch_either_way(isa, length, channels, taps):
    rng = np.random.default_rng(taps)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in ((2, length, channels + 3), (channels, taps)))
    x = x[..., 3:]
    padded = torch.nn.functional.pad(torch.tensor(x).mT, (taps - 1, 0))
    expected = torch.conv1d(padded, torch.tensor(weight)[:, None], groups=channels).mT
    assert_near(run_kernel("short_conv", [x, weight], blank(x), [0], skew=1)[0], expected)
    assert_near(run_kernel("short_conv", [x[:, ::-1], weight], blank(x), [1])[0][:, ::-1], expected)


@pytest.mark.parametrize("aliases", [None, {0: 0}])
def test_a_row_that_the_pool_lacks_is_zeros_and_takes_nothing(isa, aliases):
    pool, rows = np.random.default_rng(0).standard_normal((3, 40000), np.float32), np.array([2, -1, 3, 2**62, -(2**63)])
    [states] = run_kernel("state_load", [pool, rows], [np.ones((5, 40000), np.float32)])
    assert (states[0] == pool[2]).all()
    assert not states[1:].any()
    [changed] = run_kernel("state_store", [pool, rows, states + 1], blank(pool), aliases=aliases)
    assert (changed == pool + np.float32([[0], [0], [1]])).all()

"""The recurrent kernels against PyTorch's cells."""

import numpy as np
import pytest
import torch
from kernel_harness import run_kernel
from native.layouts import LAYOUTS, assert_same_bits, random_array

pytestmark = pytest.mark.usefixtures("isa")

PEER_ORDER = {4: [0, 2, 3, 1], 3: [1, 0, 2]}  # Of the gates.


def operands(gates, steps, batch, units):
    shapes = [(steps, batch, gates * units), (gates * units, units), (gates * units,), *[(batch, units)] * (gates - 2)]
    return [random_array(shape, "float32", seed) * 0.3 for seed, shape in enumerate(shapes)]


def run_recur(projected, weight, bias, *states, layout=LAYOUTS[0], **options):
    gates = np.zeros(projected.shape[1:], "f4")
    inputs = [projected, *map(layout, (weight.T, gates + bias, *states))]
    outputs = [np.zeros((len(projected), *states[0].shape), "f4"), gates, *map(np.zeros_like, states[1:])]
    hiddens, _, *memory = run_kernel("recur", inputs, outputs, **options)
    return [hiddens, *memory]


def run_peer(projected, weight, bias, *states):
    gates = len(states) + 2
    order = np.arange(len(bias)).reshape(gates, -1)[PEER_ORDER[gates]].ravel()
    weights = [torch.eye(len(bias)), weight[order], torch.zeros(len(bias)), bias[order]]
    hiddens = []
    for x in projected[..., order]:
        states = torch.lstm_cell(x, states, *weights) if gates == 4 else [torch.gru_cell(x, *states, *weights)]
        hiddens.append(states[0])
    return [torch.stack(hiddens), *states[1:]]


@pytest.mark.parametrize("gates", [3, 4])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 19), (3, 14, 8), (2, 2, 270)])
def test_values_and_bits(gates, sizes):
    projected, weight, bias, *states = given = operands(gates, *sizes)
    results = run_recur(*given, workers=1)
    for actual, expected in zip(results, run_peer(*map(torch.tensor, given)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    for layout in LAYOUTS:
        alone = run_recur(projected[:, -1:], weight, bias, *(x[-1:] for x in states), layout=layout, workers=3, skew=1)
        for part, whole in zip(alone, results, strict=True):
            assert_same_bits(part, whole[..., -1:, :])


@pytest.mark.parametrize("sizes", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_with_nothing_to_do_the_memory_stays(sizes):
    given = operands(4, *sizes)
    assert_same_bits(run_recur(*given)[1], given[-1])


def run_recur_grad(weight, *operands, layout=LAYOUTS[0], **options):
    gates, _, hiddens = operands[:3]
    state = np.zeros(hiddens.shape[1:], "f4")
    others = (state, hiddens) if len(operands) == 5 else (gates, state)
    outputs = [np.ones_like(each, order="C") for each in (gates, state, *others)]
    return run_kernel("recur_grad", [layout(weight), *operands], outputs, **options)[:3]


@pytest.mark.parametrize("gates", [3, 4])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 19), (3, 14, 8), (2, 2, 270)])
def test_gradients_and_their_bits(gates, sizes):
    projected, weight, bias, *states = given = operands(gates, *sizes)
    twins = [torch.tensor(each, requires_grad=True) for each in given]
    results = run_peer(*twins)
    grads = [random_array(each.shape, "float32", 7) for each in results]
    torch.autograd.backward(results, list(map(torch.tensor, grads)))
    before = np.concatenate([states[0][None], results[0].detach().numpy()[:-1]])
    inputs = [projected, before @ weight.T + bias, grads[0], *(states[1:] or [before]), *grads[1:]]

    to_projected, to_hidden, third = ours = run_recur_grad(weight, *inputs, workers=1)
    pairs = [(to_projected, 0), (to_hidden, 3), (third, 4) if gates == 4 else (third.sum((0, 1)), 2)]
    for actual, index in pairs:
        np.testing.assert_allclose(actual, twins[index].grad, atol=2e-4)
    for layout in LAYOUTS:
        alone = run_recur_grad(weight, *(x[..., -1:, :] for x in inputs), layout=layout, workers=3, skew=1)
        for part, whole in zip(alone, ours, strict=True):
            assert_same_bits(part, whole[..., -1:, :])

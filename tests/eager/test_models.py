"""A loaded model, called on tensors."""

import numpy as np
import pytest
import torch

import holdall as ha


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    layer, peer = ha.nn.MultiheadAttention(4, 2), torch.nn.MultiheadAttention(4, 2, batch_first=True)
    layer.load_state_dict(peer.state_dict())
    path, kind = tmp_path_factory.mktemp("models") / "model.onnx", ha.TensorType("float32", ("batch", "length", 4))
    ha.capture(lambda x, memory: {"y": layer(x[:, 1:], memory).mean(1)}, kind, kind).save(path)
    return ha.load(path), lambda x, memory: peer(x[:, 1:], memory, memory)[0].mean(1)


@pytest.mark.parametrize("wrap", [lambda fn: fn, ha.function], ids=["eager", "captured"])
@pytest.mark.parametrize("shape", [(2, 5, 4), (1, 2, 4)])
def test_a_tape_differentiates_through_it(twins, shape, wrap):
    model, peer = twins

    @wrap
    def slope(x, memory):
        with ha.GradientTape() as tape:
            tape.watch(x)
            y = model(x, memory=memory)["y"]
        return y, tape.gradient(y, x)

    x, memory = torch.tensor(np.random.default_rng(0).normal(size=(2, *shape)), dtype=torch.float32)
    y, grad = slope(ha.constant(x), ha.constant(memory))
    expected, expected_grad = torch.autograd.functional.vjp(lambda x: peer(x, memory), x, torch.ones(shape[0], 4))
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(grad, expected_grad, atol=1e-5)


def test_it_can_be_part_of_another_model_with_other_names_for_its_sizes(twins):
    model, x = twins[0], np.random.default_rng(0).normal(size=(3, 6, 4)).astype("float32")
    outer = ha.capture(lambda x: model({"x": x, "memory": -x})["y"], ha.TensorType("float32", ("n", "t", 4)))
    np.testing.assert_allclose(ha.compile(outer)({"x": x})["output"], model(x, -x)["y"], atol=1e-6)


def test_inputs_that_do_not_fit_are_named(twins):
    x = ha.ones((1, 3, 4))
    with pytest.raises(ha.InputError, match=r"takes the inputs \['x', 'memory'\]"):
        twins[0](x, x=x)
    with pytest.raises(ha.InputError, match=r"'memory' must be float32\[batch,length,4\]"):
        twins[0](x, ha.ones((1, 3, 5)))

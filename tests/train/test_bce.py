"""The loss `bce` against PyTorch's."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import holdall as ha

X = np.float32([[0, 0, 0], [1, -2, 0.5], [300, -300, 0], [-1, 3, 2]])  # Logits of 0, and ones whose exp overflows.


def linear(weight, activation=lambda x: x):
    variable = ha.Variable(weight, name="weight")
    return ha.capture(lambda x: activation(x @ variable), ha.TensorType(np.dtype("float32"), ("batch", 3)))


@pytest.mark.parametrize(("outputs", "dtype"), [(1, "float32"), (4, "float32"), (4, "int64"), (4, "bool")])
def test_the_loss_and_its_gradient_are_pytorchs(outputs, dtype):
    random = np.random.default_rng(0)
    weight, labels = random.normal(size=(3, outputs)).astype("float32"), random.random((4, outputs))
    labels = (labels if dtype == "float32" else labels > 0.5).astype(dtype)
    trainer, theirs = ha.Trainer(linear(weight), "bce", ha.optim.SGD(lr=1)), torch.tensor(weight, requires_grad=True)
    loss = functional.binary_cross_entropy_with_logits(torch.tensor(X) @ theirs, torch.tensor(labels).float())
    loss.backward()
    assert trainer.step({"x": X, "labels": labels.squeeze()}) == pytest.approx(loss.item(), rel=1e-6)
    np.testing.assert_allclose(trainer.model.weights["weight"], weight - theirs.grad.numpy(), rtol=1e-5, atol=1e-6)
    assert json.loads(trainer.model.metadata["config.json"])["problem_type"] == "multi_label_classification"


def test_a_model_that_ends_in_a_sigmoid_gets_no_second_one():
    weight, batch = np.eye(3, dtype="float32"), {"x": X[[1, 3]], "labels": np.float32([[1, 0, 0], [1, 1, 0]])}
    plain, squashed = (ha.Trainer(x, "bce").evaluate(batch) for x in (linear(weight), linear(weight, ha.sigmoid)))
    assert squashed["loss"] == pytest.approx(plain["loss"], rel=1e-5)


def test_a_label_that_is_no_probability_is_refused():
    with pytest.raises(ha.InputError, match="from 0 to 1, but got -2"):
        ha.Trainer(linear(np.eye(3, dtype="float32")), "bce").step({"x": X[:2], "labels": X[:2]})

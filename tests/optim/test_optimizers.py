import numpy as np
import pytest
import torch

import holdall as ha

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "eps": 1e-3, "weight_decay": 0.2, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_follows_pytorch_through_skipped_steps_and_a_change_of_rate(name, settings, dtype, tolerance):
    random = np.random.default_rng(0)
    starts = [random.normal(size=shape).astype(dtype) for shape in [(3, 5), ()]]
    ours, theirs = [ha.Variable(x) for x in starts], [torch.tensor(x, requires_grad=True) for x in starts]
    optimizer, peer = getattr(ha.optim, name)(**settings), getattr(torch.optim, name)(theirs, **settings)
    for step in range(8):
        grads = [random.normal(size=x.shape).astype(dtype) for x in starts]
        if step in (0, 3):
            grads[1] = None
        if step == 5:
            optimizer.lr = peer.param_groups[0]["lr"] = optimizer.lr / 3
        for weight, grad in zip(theirs, grads, strict=True):
            weight.grad = None if grad is None else torch.tensor(grad)
        optimizer.apply_gradients(zip(grads, ours, strict=True))
        peer.step()
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.dtype == dtype
        np.testing.assert_allclose(mine.numpy(), expected.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("SGD", {"lr": -1}, "lr must be"),
        ("SGD", {"lr": [1.0]}, "lr must be"),
        ("SGD", {"nesterov": True}, "nesterov needs"),
        ("Adam", {"lr": float("nan")}, "lr must be"),
        ("Adam", {"betas": (0.9, 1.0)}, r"betas\[1\] must be"),
        ("AdamW", {"betas": 0.9}, "a pair"),
    ],
)
def test_refuses_bad_settings(name, settings, message):
    with pytest.raises(ha.InputError, match=message):
        getattr(ha.optim, name)(**settings)


def test_a_bad_pair_changes_no_variable():
    first, second = ha.Variable([1.0]), ha.Variable([1.0, 2.0])
    with pytest.raises(ha.InputError, match=r"float32\[2\], but its gradient is float32\[1\]"):
        ha.optim.SGD(1.0).apply_gradients([([1.0], first), ([1.0], second)])
    assert first.numpy() == [1.0]

"""AdamW with moments of a byte, against PyTorch's AdamW in float32."""

import numpy as np
import pytest
import torch

import holdall as ha


def moves(gradients, shape, **settings):
    """What each gradient does to a weight: here, and in PyTorch."""
    start = np.random.default_rng(0).normal(size=shape).astype(np.float32) * 0.01
    ours, theirs = ha.Variable(start), torch.tensor(start, requires_grad=True)
    optimizer, peer = ha.optim.AdamW8bit(**settings), torch.optim.AdamW([theirs], **settings)
    paths = [(start, start)]
    for gradient in gradients:
        theirs.grad = torch.tensor(gradient, dtype=torch.float32)
        optimizer.apply_gradients([(theirs.grad.numpy(), ours)])
        peer.step()
        paths.append((ours.numpy().copy(), theirs.detach().numpy().copy()))
    return np.diff(paths, axis=0).swapaxes(0, 1) / settings.get("lr", 1e-3)


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((16, 576), {}),
        ((4099,), {"maximize": True, "weight_decay": 3.0}),
        ((32, 16, 3, 3), {"betas": (0.0, 0.9), "eps": 1e-3}),
        ((600, 8), {"betas": (0.95, 0.99), "weight_decay": 0}),
    ],
)
def test_follows_pytorch_on_gradients_of_many_sizes(shape, settings):
    random = np.random.default_rng(1)
    sizes, drift = 10 ** random.uniform(-4, 0, shape), random.normal(size=shape) * 0.3
    ours, theirs = moves((sizes * (drift + random.normal(size=shape)) for _ in range(60)), shape, **settings)
    assert relative_error(ours[0], theirs[0]) < 1e-4
    assert relative_error(ours.sum(0), theirs.sum(0)) < 0.1
    assert np.abs(ours).mean() == pytest.approx(np.abs(theirs).mean(), rel=0.02)


@pytest.mark.parametrize("later", [0.3, 1.4])
def test_a_second_moment_decays_and_grows_by_less_than_a_code_a_step(later):
    """One steady weight in each block holds its scale still. The others move by 2% at most, and a code is over 6%."""
    early = np.full((16, 256), 0.1)
    late = early * later
    early[:, 0] = late[:, 0] = 1
    ours, theirs = moves([early] * 200 + [late] * 200, early.shape, betas=(0.9, 0.98), weight_decay=0)
    assert ours[-20:, :, 1:].mean() == pytest.approx(theirs[-20:, :, 1:].mean(), rel=0.03)


def test_a_first_moment_dies_away():
    shape = (16, 256)
    ours, _ = moves([np.ones(shape)] * 3 + [np.zeros(shape)] * 250, shape, weight_decay=0)
    assert np.abs(ours[-1]).mean() < 1e-5


def test_no_step_blows_up_beside_a_huge_gradient_and_no_gradient_moves_nothing():
    random, shape = np.random.default_rng(2), (16, 256)
    gradients = random.normal(size=(40, *shape)) * 1e-6 * (random.random((40, *shape)) < 0.3)
    gradients[5::7, :, 0], gradients[:, 3], gradients[:, :, 9] = 1e6, 0, 0
    ours, theirs = moves(gradients, shape, weight_decay=0)
    assert np.abs(ours).max() <= 1.1 * np.abs(theirs).max()
    assert not ours[:, 3].any()
    assert not ours[:, :, 9].any()


@pytest.mark.parametrize("start", [np.ones((63, 65), np.float32), np.ones((64, 64), np.float64)])
def test_a_small_or_float64_weight_gets_the_bits_of_adamw(start):
    weights = [ha.Variable(start), ha.Variable(start)]
    for weight, optimizer in zip(weights, (ha.optim.AdamW(), ha.optim.AdamW8bit()), strict=True):
        for gradient in np.random.default_rng(0).normal(size=(3, *start.shape)):
            optimizer.apply_gradients([(gradient.astype(start.dtype), weight)])
    np.testing.assert_array_equal(*(each.numpy() for each in weights))


def test_refuses_betas_under_which_a_step_has_no_bound():
    with pytest.raises(ha.InputError, match=r"above the square of betas\[0\], but got 0.9 and 0.8"):
        ha.optim.AdamW8bit(betas=(0.9, 0.8))


def test_a_large_update_streams_with_the_bits_of_eager_steps(tmp_path):
    random = np.random.default_rng(3)
    weights = [ha.Variable(random.normal(size=(1024, 576)).astype(np.float32) * 0.02, name=name) for name in "uv"]
    batch = {name: random.normal(size=(4, 576)).astype(np.float32) for name in ("x", "labels")}

    def forward(x):
        return ha.relu(ha.linear(x, weights[0])) @ weights[1]

    ha.capture(forward, ha.TensorType(np.float32, ("batch", 576))).save(tmp_path / "model.hold")
    optimizer = ha.optim.AdamW8bit()
    for _ in range(3):
        with ha.GradientTape() as tape:
            loss = ha.mean(ha.square(forward(batch["x"]) - batch["labels"]))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    for budget, threads in [(None, 1), ("3MiB", 3), ("min", 2)]:
        trainer = ha.Trainer(
            ha.load(tmp_path / "model.hold"), "mse", ha.optim.AdamW8bit(), budget=budget, threads=threads
        )
        for _ in range(3):
            trainer.step(batch)
        for weight in weights:
            np.testing.assert_array_equal(trainer.model.weights[weight.name], weight.numpy())
    plan, count = trainer.plan({"x": (4, 576)}), 2 * 1024 * 576
    assert plan.peak_bytes < count  # Half of one gradient.
    assert plan.written_bytes < 6.2 * count

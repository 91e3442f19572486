"""Training one module in PyTorch and in Holdall, side by side."""

import numpy as np
import torch
from safetensors.torch import load_file

import holdall as ha

STEPS = 5


def pytorch_steps(module, batches, rate):
    optimizer, losses = torch.optim.SGD([each for each in module.parameters() if each.requires_grad], rate), []
    for batch in batches:
        *inputs, labels = map(torch.from_numpy, batch.values())
        result = module(*inputs)
        loss = torch.nn.functional.cross_entropy(getattr(result, "logits", result), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_trains_alike(module, batches, folder, rate=0.05, loss_error=1e-4, model=None, **options):
    """The losses, and then every weight and batch statistic. A batch has the inputs in order, and then the labels."""
    model = model or ha.from_torch(module, tuple(map(torch.from_numpy, batches[0].values()))[:-1])
    trainer = ha.Trainer(model, "cross_entropy", ha.optim.SGD(rate), **options)
    losses = [trainer.step(batch) for batch in batches]
    np.testing.assert_allclose(losses, pytorch_steps(module, batches, rate), rtol=loss_error)
    trainer.model.save(folder / "tuned.safetensors")
    tuned = load_file(folder / "tuned.safetensors")
    torch.testing.assert_close(tuned, dict(module.state_dict()), rtol=1e-3, atol=1e-4)
    return trainer.model


def images(size, examples=4, name="pixel_values"):
    rng = np.random.default_rng(0)
    shapes = [(examples + step % 2, 3, size, size) for step in range(STEPS)]
    return [{name: rng.standard_normal(each, np.float32), "labels": rng.integers(0, 2, each[0])} for each in shapes]


def sentences(words, length, examples=3):
    """Of changing sizes, and padded."""
    rng, batches = np.random.default_rng(0), []
    for step in range(STEPS):
        shape = (examples + step % 2, length + step)
        mask = (np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]).astype(np.int64)
        tokens = rng.integers(1, words, shape) * mask
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": rng.integers(0, 2, shape[0])})
    return batches

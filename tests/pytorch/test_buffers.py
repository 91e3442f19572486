"""A module's buffers do not train, whichever exporter wrote its file."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx_harness import floats, run, trainable
from torch import nn

import holdall as ha
from holdall.formats.onnx.buffers import Buffers

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
ANGLES = torch.arange(5.0)[:, None] / torch.tensor([1.0, 10, 100])
BATCH = {"x": floats(4, 5, 3), "labels": floats(4, 5, 2)}


class Net(nn.Module):
    """Every parameter is applied element by element somewhere, as buffers are."""

    def __init__(self, before=None, inside=None, after=None, **buffers):
        super().__init__()
        torch.manual_seed(0)
        self.steps = [step or (lambda _, x: x) for step in (before, inside, after)]
        self.pos_embed, self.scale = nn.Parameter(torch.randn(5, 3)), nn.Parameter(torch.randn(6))
        self.temperature = nn.Parameter(torch.tensor([1.5]))
        self.first, self.last = nn.Linear(3, 6), nn.Linear(6, 2)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        before, inside, after = self.steps
        hidden = inside(self, self.first(before(self, x) + self.pos_embed))
        return after(self, self.last(hidden.tanh() * self.scale) / self.temperature)


NETS = {
    "mean and std": lambda: Net(lambda m, x: (x - m.mean) / m.std, mean=MEAN, std=STD),
    "equal": lambda: Net(lambda m, x: (x - m.mean) / m.std, mean=torch.full((3,), 0.5), std=torch.full((3,), 0.5)),
    "viewed": lambda: Net(lambda m, x: (x / 255 - m.mean.view(1, 1, 3)) / m.std[None, None], mean=MEAN, std=STD),
    "other names": lambda: Net(lambda m, x: x * m.factor + m.shift, factor=STD, shift=MEAN),
    "inside": lambda: Net(inside=lambda m, x: (x - m.centre) / m.spread, centre=MEAN.repeat(2), spread=STD.repeat(2)),
    "targets": lambda: Net(after=lambda m, y: y * m.y_std + m.y_mean, y_std=STD[:2], y_mean=MEAN[:2]),
    "sinusoids": lambda: Net(inside=lambda m, x: x + m.table, table=torch.cat([ANGLES.sin(), ANGLES.cos()], 1)),
    "triangle": lambda: Net(inside=lambda m, x: m.bias @ x, bias=torch.ones(5, 5).tril()),
}


def exported(module, path, dynamo=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (torch.from_numpy(BATCH["x"]),), path, input_names=["x"], dynamo=dynamo)
    return ha.load(path)


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in NETS), ("viewed", True)])
def test_training_moves_what_pytorch_moves(tmp_path, name, dynamo):
    module = NETS[name]()
    model = exported(module, tmp_path / "model.onnx", dynamo)
    assert sum(model.weights[each].size for each in trainable(model)) == sum(x.numel() for x in module.parameters())
    trainer, optimizer = ha.Trainer(model, "mse", ha.optim.SGD(0.01)), torch.optim.SGD(module.parameters(), 0.01)
    x, labels = map(torch.from_numpy, BATCH.values())
    for _ in range(3):
        trainer.step(BATCH)
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), labels).backward()
        optimizer.step()
    trainer.model.save(tmp_path / "tuned.onnx")
    tuned = ha.load(tmp_path / "tuned.onnx")
    assert trainable(tuned) == trainable(model)
    np.testing.assert_allclose(*run(tuned, {"x": BATCH["x"]}).values(), module(x).detach(), atol=1e-5)


def test_a_checkpoint_that_trained_buffers_resumes_with_those_of_the_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Buffers, "has", lambda *_: False)
        first = ha.Trainer(exported(NETS["mean and std"](), tmp_path / "model.onnx"), "mse", ha.optim.AdamW(0.01))
        first.step(BATCH)
        first.save_checkpoint(tmp_path / "checkpoint")
    assert first.model.weights["mean"][0] != MEAN[0]
    second = ha.Trainer(ha.load(tmp_path / "model.onnx"), "mse", ha.optim.AdamW(0.01))
    second.load_checkpoint(tmp_path / "checkpoint")
    np.testing.assert_array_equal(second.model.weights["scale"], first.model.weights["scale"])
    second.step(BATCH)
    second.model.save(tmp_path / "tuned.onnx")
    saved = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "tuned.onnx").graph.initializer}
    np.testing.assert_array_equal(saved["mean"], MEAN)

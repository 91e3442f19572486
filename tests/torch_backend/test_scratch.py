"""The working space that a plan allows each of PyTorch's kernels, against what its allocator reports."""

import itertools

import pytest
import torch
from tensor_bytes import allocations
from torch import nn
from torch.nn import functional

from holdall.torch.backend.joint import layouts_of
from holdall.torch.backend.passes import is_random
from holdall.torch.backend.problem import GENERATOR_STATE_BYTES
from holdall.torch.backend.runs import Run


class Attention(nn.Module):
    def __init__(self, dropout, masked):
        super().__init__()
        self.mix, self.dropout, self.masked = nn.Linear(128, 384), dropout, masked

    def forward(self, x):
        queries, keys, values = self.mix(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        mask = x[:, None, None, :, 0] > -1 if self.masked else None
        return functional.scaled_dot_product_attention(queries, keys, values, mask, self.dropout, not self.masked)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(3000, 128), nn.Parameter(torch.ones(128))

    def forward(self, x):
        picks = (x[..., 0].abs() * 300).long()
        y = torch.where(x > 0, self.table(picks), x * self.scale).transpose(0, 1).cumsum(0).softmax(0)
        y = functional.rms_norm(functional.silu(y) * (y > 0), (128,), self.scale).roll(1, 1).flip(2)
        y = torch.cat([y, y.sort(-1).values], 1) / y.var((0, 1)).add(1) + y.amax(1, keepdim=True) + y.logsumexp((0, 1))
        return functional.cross_entropy(y.flatten(0, 1), picks.flatten().repeat(2) % 128, label_smoothing=0.1)


class MixedTypes(nn.PReLU):
    def forward(self, x):
        y = super().forward(x)
        return torch.cat([y.bfloat16(), y]) + y.bfloat16().mean()


def pictures():
    return nn.Sequential(
        *(nn.Conv2d(3, 24, 7, 2), nn.BatchNorm2d(24), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), nn.Conv2d(24, 96, 1)),
        *(nn.GroupNorm(4, 96), nn.Conv2d(96, 96, 3, groups=96), nn.Hardswish(), nn.Conv2d(96, 64, 3, 2)),
        *(nn.ConvTranspose2d(64, 12, 4, 2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.InstanceNorm2d(12)),
        *(nn.Dropout2d(), nn.PReLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3)),
    )


SEQUENCES, PICTURES = (8, 192, 128), (6, 3, 128, 128)
MODELS = {
    "pictures": (pictures, PICTURES),
    "one picture": (pictures, (1, 3, 64, 64)),
    "few channels": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3)), PICTURES),
    "mixed types": (MixedTypes, SEQUENCES),
    "channels last": (lambda: pictures().to(memory_format=torch.channels_last), PICTURES),
    "encoder": (lambda: nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True), SEQUENCES),
    "causal attention": (lambda: Attention(0.0, masked=False), SEQUENCES),
    "masked attention": (lambda: Attention(0.1, masked=True), SEQUENCES),
    "assorted": (Assorted, SEQUENCES),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("halves", [False, True])
def test_no_kernel_takes_more_than_its_plan_allows(device, name, halves, monkeypatch):
    if halves and device == "cpu" and name not in ("encoder", "one picture"):
        pytest.skip("bfloat16 is slow on a CPU")
    make, shape = MODELS[name]
    compiled, x = torch.compile(make().to(device), backend="holdall"), torch.randn(shape, device=device)
    call, excesses, measured = Run._call, {}, []

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=halves):
            result = compiled(x)
        with torch.autograd.set_multithreading_enabled(False):
            result.float().square().sum().backward()

    def measuring(run, kernel, node, step):
        sizes = [size for _, size in allocations(lambda: call(run, kernel, node, step), device)]
        new = set(step.buffers[len(step.task.reads) : -1]) - set(step.buffers[: len(step.task.reads)])
        allowed = step.task.scratch + sum(run.plan.buffers[each].size for each in new)
        allowed += GENERATOR_STATE_BYTES * is_random(node)
        measured.append(max(itertools.accumulate(sizes), default=0))
        if measured[-1] > allowed:
            excesses[f"{node.target} {[each.shape for each in layouts_of(node)]}"] = measured[-1], allowed

    step()  # Libraries take their lasting workspaces, on each thread.
    monkeypatch.setattr(Run, "_call", measuring)
    step()
    assert max(measured) > x.nbytes
    assert not excesses, "\n".join(map(str, excesses.items()))

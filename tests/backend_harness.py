"""Small PyTorch models, and a model's compiled twin beside it."""

import copy

import torch
from tensor_bytes import activation_peak
from torch import nn
from torch.nn import functional

import holdall as ha


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = dropout

    def forward(self, x):
        return x + self.down(functional.dropout(functional.gelu(self.up(self.norm(x))), self.dropout, self.training))


class Stack(nn.Module):
    def __init__(self, depth=8, width=32, dropout=0.0):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x).square().mean()


class Twins:
    """`loss(model, *inputs)` is differentiated, on the model and on a compiled copy."""

    def __init__(self, model, device, loss=lambda model, *inputs: model(*inputs)):
        self.eager, self.device, self.loss = model.to(device), device, loss
        self.twin = copy.deepcopy(self.eager)

    def _step(self, model, inputs):
        torch.manual_seed(1)
        loss = self.loss(model, *inputs)
        loss.backward()
        return loss.item(), torch.rand(3, device=self.device).tolist()

    def eager_peak(self, *inputs):
        model = copy.deepcopy(self.eager)
        self._step(model, inputs)  # Libraries take their lasting workspaces.
        return activation_peak(lambda: self._step(model, inputs), model.parameters(), self.device)

    def compile(self, budget, dynamic=None, **options):
        self.budget = budget
        self.compiled = torch.compile(
            self.twin, backend="holdall", dynamic=dynamic, options={"budget": budget, **options}
        )
        return self

    def check(self, *inputs):
        """One step of each gives the same loss, gradients, buffers and later draws. Returns the compiled peak."""
        self.eager.zero_grad()
        expected, results = self._step(self.eager, inputs), []
        peak = activation_peak(
            lambda: results.append(self._step(self.compiled, inputs)), self.twin.parameters(), self.device
        )
        torch.testing.assert_close(results[0], expected, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(self.twin.state_dict(), self.eager.state_dict())
        torch.testing.assert_close(gradients(self.twin), gradients(self.eager))
        assert not isinstance(self.budget, int) or peak <= self.budget
        return peak


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def minimum_bytes(model, *inputs, **options):
    try:
        torch.compile(model, backend="holdall", options={"budget": "1KiB", **options})(*inputs)
    except ha.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("a budget of 1 KiB was not refused")

"""Checks that a module's trace has the module's gradients. A trace keeps only the forward pass of what it calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from holdall.base.errors import InputError
from holdall.torch.calls import Call, named_outputs
from holdall.torch.tracing import Trace, evaluating

_TOLERANCE = 1e-3  # Of the largest entry of any gradient.


def require_same_gradients(call: Call, trace: Trace) -> None:
    """Raises InputError if a custom `autograd.Function` or a hook changes a gradient, on the example in eval mode."""
    weights = {name: each for name, each in call.module.named_parameters() if each.requires_grad}
    if not weights:
        return
    with _keeping_buffers(call.module), evaluating(call.module), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        outputs = [*named_outputs(call.run(_copies(call))).values()]
        causes = [*_custom_steps(outputs), *(f"a hook on {name!r}" for name, x in weights.items() if x._backward_hooks)]
        if not causes:
            return
        own = _gradients(outputs, weights.values())
        torch.set_rng_state(state)
        outputs = trace.program.module()(*_copies(call).values())[: len(outputs)]
        # The trace reads the module's own weights, so their hooks are taken off meanwhile.
        hooks = {each: dict(each._backward_hooks) for each in weights.values() if each._backward_hooks}
        try:
            for each in hooks:
                each._backward_hooks.clear()
            traced = _gradients(outputs, weights.values())
        finally:
            for each, held in hooks.items():
                each._backward_hooks.update(held)
    largest = max((float(each.abs().max()) for each in own if each.numel()), default=0)
    for name, first, second in zip(weights, own, traced, strict=True):
        if not torch.allclose(first, second, rtol=0, atol=_TOLERANCE * largest, equal_nan=True):
            raise InputError(
                f"{name!r} would get another gradient than in PyTorch, because a trace cannot keep {causes[0]}; write "
                "that with detach(), or call .requires_grad_(False) on the module if the model is only to run"
            )


@contextmanager
def _keeping_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Restores a module's buffers. One that changes them in eval mode is refused later, and must stay as it was."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        yield
    finally:
        with torch.no_grad():
            for name, numbers in before.items():
                if not torch.equal(buffer := module.get_buffer(name), numbers):
                    buffer.set_(numbers)


def _copies(call: Call) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().clone() for name, tensor in call.inputs.items()}


def _custom_steps(outputs: Sequence[torch.Tensor]) -> Iterator[str]:
    pending: list[Any] = [each.grad_fn for each in outputs]
    seen = {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                yield type(step).__name__


def _gradients(outputs: Sequence[torch.Tensor], weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The weights' gradients of a random mixture of the outputs, which is the same at each call."""
    generator, leaves = torch.Generator().manual_seed(0), list(weights)
    mixtures = [(y, torch.randn(y.shape, generator=generator).to(y)) for y in outputs]
    if not (terms := [(y * mixture).sum() for y, mixture in mixtures if y.requires_grad]):
        return [torch.zeros_like(each) for each in leaves]
    return list(torch.autograd.grad(terms, leaves, materialize_grads=True))

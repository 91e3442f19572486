"""Appends the ops of a backward pass: for each forward op, one that `tracing` hands to Holdall's autodiff."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count, pairwise
from typing import Any

from holdall.base.errors import InputError
from holdall.fluid.framework import Block, MemorySettings
from holdall.fluid.operator import EMPTY, FORWARD_OP, RECOMPUTED, Operator
from holdall.fluid.variable import Parameter, Variable, listed, name_of

__all__ = ["append_backward", "gradients"]
Callback = Callable[..., object]


class _BackwardPass:
    """Appends gradient ops, from the last op to the first. `grad_names` has the gradients that it reached."""

    def __init__(self, block: Block, stopped: Collection[str], callbacks: Sequence[Callback] = ()) -> None:
        self.block, self._stopped, self._callbacks = block, stopped, callbacks
        self._ops = [op for op in block.ops if op.role in ("forward", "backward")]
        self.grad_names: dict[str, str] = {}
        self._pending: set[str] = set()  # Those whose gradient has yet to flow back through the op that wrote them.

    def seed(self, target: Variable, gradient: Variable | None) -> None:
        [part] = self._parts([target.name])
        if gradient is None:
            self._append("fill_any_like", {"X": target}, {"Out": part}, {"value": 1.0})
        else:
            self._append("assign", {"X": gradient}, {"Out": part})
        self._add_up([target.name], [part])

    def run(self) -> None:
        for op in reversed(self._ops):
            self._pull(op)
        for name in sorted(self._pending):
            self._clip_error(name)

    def _varies(self, name: str) -> bool:
        variable = self.block.vars.get(name)
        return bool(
            variable and variable.dtype.kind == "f" and not variable.stop_gradient and name not in self._stopped
        )

    def _pull(self, op: Operator) -> None:
        # A parameter's gradient is its own, whatever wrote to it.
        reached = [
            x for x in op.output_arg_names if x in self._pending and not isinstance(self.block.vars[x], Parameter)
        ]
        self._pending.difference_update(reached)
        for name in reached:
            self._clip_error(name)
        sources = [name if self._varies(name) else EMPTY for name in op.input_arg_names]
        if reached and set(sources) - {EMPTY}:
            grads = [self.grad_names[name] if name in reached else EMPTY for name in op.output_arg_names]
            parts = self._parts(sources)
            inputs = {"X": op.input_arg_names, "Out@GRAD": grads}
            self._append(f"{op.type}_grad", inputs, {"X@GRAD": parts}, {FORWARD_OP: op.serial})
            self._add_up(sources, parts)
            for callback in self._callbacks:
                callback(block=self.block, context={self.grad_names[name]: name for name in sources if name != EMPTY})

    def _parts(self, sources: Sequence[str]) -> list[str]:
        """Where each source's new part goes: to its gradient if it is the first, and else to a variable of its own."""
        parts = []
        for name in sources:
            if name == EMPTY:
                parts.append(EMPTY)
            elif name in self._pending:
                parts.append(self._declare_like(name, f"{self.grad_names[name]}@RENAME"))
            else:
                self._pending.add(name)
                self.grad_names[name] = self.grad_names.get(name) or self._declare_like(name, f"{name}@GRAD")
                parts.append(self.grad_names[name])
        return parts

    def _add_up(self, sources: Sequence[str], parts: Sequence[str]) -> None:
        for name, part in zip(sources, parts, strict=True):
            if name != EMPTY and part != self.grad_names[name]:
                self._append("sum", {"X": [self.grad_names[name], part]}, {"Out": self.grad_names[name]})

    def _clip_error(self, name: str) -> None:
        if clip := self.block.vars[name].error_clip:
            self._append(
                "clip", {"X": self.grad_names[name]}, {"Out": self.grad_names[name]}, {"min": clip.min, "max": clip.max}
            )

    def _declare_like(self, original: str, name: str) -> str:
        """Declares a like variable under `name`, or a numbered one if an earlier pass has taken that."""
        like = self.block.vars[original]
        name = next(free for n in count() if not self.block.has_var(free := f"{name}@{n}" if n else name))
        return self.block.create_var(name, shape=like.shape, dtype=like.dtype).name

    def _append(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        with self.block.program._appending("backward"):
            self.block._append(self.block._new_op(op_type, inputs, outputs, attrs or {}))


def _mark_recomputed(block: Block, checkpoints: Collection[str]) -> None:
    """Marks the ops before the last checkpoint, but for those that write one, or whose result leaves their segment."""
    ops = [op for op in block.ops if op.role == "forward"]
    ends = [end for end, op in enumerate(ops, 1) if not set(op.output_arg_names).isdisjoint(checkpoints)]
    last_read = {name: index for index, op in enumerate(ops) for name in op.input_arg_names}
    for start, end in pairwise([0, *ends]):
        for op in ops[start : end - 1]:
            if all(last_read.get(name, 0) < end for name in op.output_arg_names):
                op._set_attr(RECOMPUTED, True)
    # The plain plan frees nothing, so under it recomputing would only cost memory.
    block.program._memory = block.program._memory or MemorySettings()


def _names(block: Block, variables: Any) -> list[str]:
    return [block.var(name_of(each)).name for each in listed(variables)]


def _checked_target(target: Variable) -> Variable:
    if not isinstance(target, Variable):
        raise TypeError(f"a gradient is taken of a Variable, but got a {type(target).__name__}")
    if target.block.idx:
        raise InputError(f"{target.name!r} is inside a branch or loop; take the gradient of a result outside")
    if target.dtype.kind != "f":
        raise InputError(f"a gradient is taken of floats, but got {target}")
    return target


def append_backward(
    loss: Variable,
    parameter_list: Any = None,
    no_grad_set: Any = None,
    callbacks: Sequence[Callback] | None = None,
    checkpoints: Any = None,
) -> list[tuple[Variable, Variable]]:
    """Returns each trainable or listed parameter that the loss reaches, with its gradient `<name>@GRAD`.

    The ops before and between `checkpoints` run again just before their gradients, so their results need not be kept.
    """
    block = _checked_target(loss).block
    if any(size not in (1, -1) for size in loss._shape):
        raise InputError(f"a loss is one number, but got {loss}; take its mean")
    trainable = [parameter.name for parameter in block.all_parameters() if parameter.trainable]
    wanted = trainable if parameter_list is None else list(dict.fromkeys(_names(block, parameter_list)))
    stopped = {*_names(block, no_grad_set), *({parameter.name for parameter in block.all_parameters()} - {*wanted})}
    if checkpoints:
        _mark_recomputed(block, _names(block, checkpoints))
    back = _BackwardPass(block, stopped, listed(callbacks))
    back.seed(loss, None)
    back.run()
    return [(block.vars[name], block.vars[back.grad_names[name]]) for name in wanted if name in back.grad_names]


def gradients(
    targets: Any, inputs: Any, target_gradients: Any = None, no_grad_set: Any = None
) -> list[Variable | None]:
    """The gradient of the targets' sum for each input, or None where it does not reach. These differentiate again."""
    targets = [*map(_checked_target, listed(targets))]
    seeds = listed(target_gradients) or [None] * len(targets)
    if not targets or len(seeds) != len(targets):
        raise InputError(f"there are {len(targets)} target(s), but {len(seeds)} target gradient(s)")
    for target, seed in zip(targets, seeds, strict=True):
        if seed is not None and (seed.shape, seed.dtype) != (target.shape, target.dtype):
            raise InputError(f"the gradient of {target} must be like it, but got {seed}")
    block = targets[0].block
    back, names = _BackwardPass(block, _names(block, no_grad_set)), _names(block, inputs)
    for target, seed in zip(targets, seeds, strict=True):
        back.seed(target, seed)
    back.run()
    return [block.vars[back.grad_names[name]] if name in back.grad_names else None for name in names]

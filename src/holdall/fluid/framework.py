"""`Program` and `Block`, and the default programs that layers append to."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.base.units import Budget
from holdall.fluid import unique_name
from holdall.fluid.operator import EMPTY, Operator, Role
from holdall.fluid.rules import inferred
from holdall.fluid.variable import Parameter, Variable, listed, name_of


class MemorySettings(NamedTuple):
    """What `memory_optimize` asked for."""

    skipped: Sequence[str] = ()
    budget: Budget | str = None
    level: int = 1


class Block:
    """Variables by name, and ops that run in order. Several ops may write one name."""

    def __init__(self, program: Program, idx: int = 0, parent_idx: int = -1) -> None:
        self.program, self.idx, self.parent_idx = program, idx, parent_idx
        self.vars: dict[str, Variable] = {}
        self.ops: list[Operator] = []

    def has_var(self, name: str) -> bool:
        """Whether this very block declares the name."""
        return name in self.vars

    def var(self, name: str) -> Variable:
        """The variable of that name, in this block or in one around it."""
        if not isinstance(name, str):
            raise TypeError(f"var takes a name, but got a {type(name).__name__}")
        if name in self.vars:
            return self.vars[name]
        if self.parent_idx >= 0:
            return self.program.block(self.parent_idx).var(name)
        if any(block.has_var(name) for block in self.program.blocks):
            raise InputError(f"variable {name!r} exists only inside a branch or loop; assign it to one from outside")
        raise InputError(f"variable {name!r} is not in this program; was it made under another program_guard?")

    def all_parameters(self) -> list[Parameter]:
        """The block's parameters, in the order that they were declared."""
        return [variable for variable in self.vars.values() if isinstance(variable, Parameter)]

    def create_var(self, name: str | None = None, **fields: Any) -> Variable:
        """A new variable, or the one of that name if it agrees in shape and type."""
        return self._declare(Variable(self, name or unique_name.generate("_generated_var"), **fields))

    def create_parameter(self, name: str | None = None, **fields: Any) -> Parameter:
        """Declares a parameter, as `create_var` does a variable. A new one's `initializer` appends its op."""
        new = Parameter(self, name or unique_name.generate("_generated_var"), **fields)
        parameter = self._declare(new)
        assert isinstance(parameter, Parameter)
        if parameter is new and new.initializer is not None:
            new.initializer(new, self)
        return parameter

    def _free_name(self, key: str) -> str:
        """A name that the program lacks, even if it was loaded or built under other counters."""
        name = unique_name.generate(key)
        while any(block.has_var(name) for block in self.program.blocks):
            name = unique_name.generate(key)
        return name

    def _declare(self, new: Variable) -> Variable:
        old = self.vars.setdefault(new.name, new)
        if not isinstance(old, type(new)) or (
            new.shape is not None and (old.shape, old.dtype) != (new.shape, new.dtype)
        ):
            raise InputError(f"the program has {old}, so it cannot also have {new}; choose another name")
        self.program._edited()
        return old

    def append_op(
        self,
        type: str,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Operator:
        """Appends an op, and infers its outputs' types. Each slot takes a variable, a name or a list of them."""
        op = self._new_op(type, inputs or {}, outputs or {}, attrs or {})
        targets = {name: self.var(name) for name in op.output_arg_names}
        for name, (dtype, shape, lod_level) in self._output_types(op).items():
            if targets[name].shape is None or not (targets[name].persistable or targets[name].is_data):
                targets[name].dtype, targets[name].shape, targets[name].lod_level = dtype, shape, lod_level
        return self._append(op)

    def _append_new(
        self, op_type: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Mapping[str, Sequence[str]]
    ) -> list[Variable]:
        """Appends an op, and declares its new outputs. One that is refused leaves nothing behind."""
        op = self._new_op(op_type, inputs, outputs, attrs)
        for name, (dtype, shape, lod_level) in self._output_types(op).items():
            if not any(block.has_var(name) for block in self.program.blocks):
                self.vars[name] = Variable(self, name, shape, dtype, lod_level)
        return [*map(self.var, self._append(op).output_arg_names)]

    def _new_op(
        self, op_type: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], attrs: Mapping[str, Any]
    ) -> Operator:
        reads, writes = (
            {slot: [*map(name_of, listed(given))] for slot, given in slots.items() if given is not None}
            for slots in (inputs, outputs)
        )
        scope = {"op_namescope": "/".join(["", *_name_scopes, ""])} if _name_scopes else {}
        serial = self.ops[-1].serial + 1 if self.ops else 0
        return Operator(self, op_type, reads, writes, copy.deepcopy({**attrs, **scope}), self.program._role, serial)

    def _output_types(self, op: Operator) -> dict[str, tuple[Any, tuple[int, ...], int]]:
        """Each output's element type, shape and `lod_level`. One with the rows of some sequences is sequences too."""
        types = {name: self.var(name)._symbolic_type for name in op.input_arg_names}
        rows = [x.shape[:1] for name, x in types.items() if self.var(name).lod_level]
        return {
            name: (x.dtype, tuple(n if isinstance(n, int) else -1 for n in x.shape), int(x.shape[:1] in rows))
            for name, x in inferred(op, types).items()
        }

    def _append(self, op: Operator) -> Operator:
        self.ops.append(op)
        self.program._edited()
        return op

    def _keep_only(self, ops: Iterable[Operator], names: Iterable[str]) -> None:
        """Leaves these ops, their variables and the named ones."""
        self.ops = list(ops)
        used = {*names, *(name for op in self.ops for name in op.input_arg_names + op.output_arg_names)}
        self.vars = {name: variable for name, variable in self.vars.items() if name in used}
        self.program._edited()

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        """A line for each variable and op. `with_details` adds initializers, clips and the like."""
        lines = [variable.to_string(throw_on_error, with_details) for variable in self.vars.values()]
        return "\n".join([f"block {self.idx} {{", *(f"  {line}" for line in (*lines, *self.ops)), "}"])

    def __repr__(self) -> str:
        return self.to_string()


class Program:
    """A description of a computation. It holds no values: those are in a `Scope`."""

    def __init__(self) -> None:
        self.blocks = [Block(self)]
        self._current = 0
        self._seed = 0
        self._memory: MemorySettings | None = None  # None is the plain plan.
        self._role: Role = "forward"  # Of the ops that are appended now.
        self._edited()

    def _edited(self) -> None:
        self._version = object()  # Executors know what they compiled by this.

    @property
    def random_seed(self) -> int:
        """The seed of the random ops that are appended from now on. 0 leaves them unseeded."""
        return self._seed

    @random_seed.setter
    @plain_settings
    def random_seed(self, seed: int) -> None:
        if not hasattr(seed, "__index__"):
            raise InputError(f"random_seed must be an integer, but got {seed!r}")
        self._seed = int(seed)

    @property
    def num_blocks(self) -> int:
        """The number of blocks: the global one, and one for each branch and loop body."""
        return len(self.blocks)

    def block(self, index: int) -> Block:
        """The block whose `idx` is `index`."""
        return self.blocks[index]

    def global_block(self) -> Block:
        """The outermost block, which has the parameters."""
        return self.blocks[0]

    def current_block(self) -> Block:
        """The block that layers append to."""
        return self.blocks[self._current]

    @contextmanager
    def _sub_block(self) -> Iterator[Block]:
        """A new block, which is the current one meanwhile."""
        block = Block(self, len(self.blocks), self._current)
        self.blocks.append(block)
        self._current = block.idx
        try:
            yield block
        finally:
            self._current = block.parent_idx

    def list_vars(self) -> Iterator[Variable]:
        """The variables of all blocks."""
        return (variable for block in self.blocks for variable in list(block.vars.values()))

    def all_parameters(self) -> list[Parameter]:
        """The program's parameters, in the order that they were declared."""
        return self.global_block().all_parameters()

    def clone(self, for_test: bool = False) -> Program:
        """A copy with every field. `for_test` sets `is_test`, and drops the backward and optimizer ops."""
        clone = copy.deepcopy(self)
        if for_test:
            _drop_training(clone.global_block())
            for op in (op for block in clone.blocks for op in block.ops if op.has_attr("is_test")):
                op.attrs["is_test"] = True
        return clone

    @contextmanager
    def _appending(self, role: Role) -> Iterator[None]:
        before, self._role = self._role, role
        try:
            yield
        finally:
            self._role = before

    @property
    def desc(self) -> Program:
        """The program itself, so that Fluid's `program.desc.serialize_to_string()` works."""
        return self

    def serialize_to_string(self) -> bytes:
        """The program as JSON, for `parse_from_string`. Paddle cannot read it."""
        from holdall.fluid.serial import serialized

        return serialized(self).encode()

    @staticmethod
    def parse_from_string(binary_str: bytes) -> Program:
        """The program that `serialize_to_string` described, with every field."""
        from holdall.fluid.serial import parsed

        return parsed(binary_str)

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        """The text of each block."""
        return "\n".join(block.to_string(throw_on_error, with_details) for block in self.blocks)

    def __repr__(self) -> str:
        return self.to_string()


def _drop_training(block: Block) -> None:
    """Drops the backward and optimizer ops, and the forward ops that read a gradient."""
    kept: list[Operator] = []
    gone: set[str] = set()
    touched: set[str] = set()
    for op in block.ops:
        if op.role in ("backward", "optimize") or not gone.isdisjoint(op.input_arg_names):
            gone.update(name for name in op.output_arg_names if name != EMPTY and not block.vars[name].persistable)
            touched.update(op.input_arg_names + op.output_arg_names)
        else:
            gone.difference_update(op.output_arg_names)
            kept.append(op)
    declared = (name for name, x in block.vars.items() if name not in touched or x.is_data or isinstance(x, Parameter))
    block._keep_only(kept, declared)


def declared_in(block: Block, variable: Variable) -> Variable:
    """A like variable in another block."""
    return block._declare(dataclasses.replace(variable, block=block))


_main, _startup = Program(), Program()
_name_scopes: list[str] = []


def default_main_program() -> Program:
    """The program that layers append to."""
    return _main


def default_startup_program() -> Program:
    """The program that gives parameters and optimizer state their first values."""
    return _startup


def checked_program(program: Program | None) -> Program:
    """The program, or the default main program for None."""
    if program is not None and not isinstance(program, Program):
        raise TypeError(f"expected a Program, but got a {type(program).__name__}")
    return program or _main


def switch_main_program(program: Program) -> Program:
    """Makes this the default main program, and returns the one that was."""
    global _main
    before, _main = _main, program
    return before


def switch_startup_program(program: Program) -> Program:
    """Makes this the default startup program, and returns the one that was."""
    global _startup
    before, _startup = _startup, program
    return before


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Makes these the default programs until the block ends, however it ends."""
    if not isinstance(main_program, Program) or not isinstance(startup_program, Program | None):
        raise TypeError(f"program_guard takes Programs, but got {type(main_program)} and {type(startup_program)}")
    main, startup = switch_main_program(main_program), switch_startup_program(startup_program or _startup)
    try:
        yield
    finally:
        switch_main_program(main)
        switch_startup_program(startup)


@contextmanager
def name_scope(prefix: str) -> Iterator[None]:
    """Marks the ops made inside, in their attribute `op_namescope`. Variables keep their names."""
    _name_scopes.append(prefix)
    try:
        yield
    finally:
        _name_scopes.pop()

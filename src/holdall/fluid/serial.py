"""A program as JSON, with every field of its variables and ops. Nothing is pickled."""

from __future__ import annotations

import base64
import dataclasses
import json
import warnings
from typing import Any

import numpy as np

from holdall.base.errors import ModelError
from holdall.fluid import clip, initializer, regularizer
from holdall.fluid.framework import Block, MemorySettings, Program
from holdall.fluid.operator import Operator
from holdall.fluid.variable import Parameter, Variable
from holdall.ops.tensor import checked_dtype

VERSION = 2  # A program without sub-blocks is still written as version 1.
_SETTINGS = (getattr(module, name) for module in (clip, initializer, regularizer) for name in module.__all__)
_CLASSES = {x.__name__: x for x in (Variable, Parameter, Operator, *_SETTINGS) if dataclasses.is_dataclass(x)}


def serialized(program: Program) -> str:
    first, *others = ({"vars": list(block.vars.values()), "ops": block.ops} for block in program.blocks)
    described = {"version": VERSION if others else 1, "random_seed": program.random_seed, "memory": program._memory}
    inner = [{"parent": block.parent_idx, **each} for block, each in zip(program.blocks[1:], others, strict=True)]
    return json.dumps({**described, **first, **({"sub_blocks": inner} if inner else {})}, default=_encoded)


def _encoded(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        raw = base64.b64encode(value.astype(checked_dtype(value.dtype)).tobytes()).decode()
        return {"@array": raw, "dtype": value.dtype.name, "shape": value.shape}
    if _CLASSES.get(type(value).__name__) is type(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "block"]
        return {"@class": type(value).__name__, **{name: getattr(value, name) for name in names}}
    warnings.warn(f"a {type(value).__name__} is not one of Fluid's classes, so it is saved as None", stacklevel=2)
    return None


def _fill(block: Block, described: Any) -> None:
    block.vars = {variable.name: variable for variable in described["vars"]}
    block.ops = [op for op in described["ops"] if op.input_arg_names + op.output_arg_names]
    members: list[Variable | Operator] = [*block.vars.values(), *block.ops]
    for each in members:
        each.block = block


def parsed(text: str | bytes) -> Program:
    program = Program()
    block = program.global_block()

    def decoded(fields: dict[str, Any]) -> Any:
        if "@array" in fields:
            raw = base64.b64decode(fields["@array"], validate=True)
            return np.frombuffer(raw, checked_dtype(fields["dtype"])).reshape(fields["shape"])
        if "@class" not in fields:
            return fields
        kind: Any = _CLASSES[fields.pop("@class")]
        return kind(block, **fields) if kind in (Variable, Parameter, Operator) else kind(**fields)

    try:
        described = json.loads(text, object_hook=decoded)
        if described["version"] > VERSION:
            raise ModelError(f"the program has version {described['version']}, and this is {VERSION}; upgrade Holdall")
        program.random_seed = described["random_seed"]
        program._memory = described["memory"] and MemorySettings(*described["memory"])
        _fill(block, described)
        for each in described.get("sub_blocks", ()):
            parent = program.blocks[range(program.num_blocks).index(each["parent"])]
            program.blocks.append(Block(program, program.num_blocks, parent.idx))
            _fill(program.blocks[-1], each)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = f"{type(error).__name__}: {error}"[:200]
        raise ModelError(
            f"this is no program that Holdall saved ({reason}); Paddle's own files cannot be read"
        ) from None
    return program

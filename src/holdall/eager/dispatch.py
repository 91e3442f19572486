"""Works out once how a primitive runs on inputs of given layouts, and caches that as a routine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

from holdall import _native
from holdall.base.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.primitive import Primitive, View
from holdall.ir.sizes import product, typical
from holdall.ir.types import ValueType
from holdall.ops.faults import fault_error
from holdall.ops.interpreter import result_types
from holdall.ops.pointwise import Copy
from holdall.ops.storage import Form, borrowed, form_of, guard, numbers, strided
from holdall.ops.tensor import FIELDS, Tensor
from holdall.system.threads import default_threads, new_team

Routine = Callable[[Sequence[Tensor]], list[Tensor]]

# A call's cost is counted in flops. Below BRIEF_COST, waking threads or yielding the GIL takes longer than it does.
ELEMENT_COST = 16
CALL_COST = 200_000
BRIEF_COST = 1_000_000
MAX_BYTES = 1 << 48


@functools.cache
def _team(brief: bool) -> _native.Team:
    return new_team(1 if brief else default_threads())


@functools.lru_cache(maxsize=2048)
def routine(primitive: Primitive, *forms: Form | None) -> Routine:
    known = [form for form in forms if form]
    if len(known) < len(forms):
        return lambda inputs: _run(primitive, [x if x.form else Tensor(*borrowed(x.array)) for x in inputs])
    layouts = [form.layout for form in known]
    types = _checked_types(primitive, [form.type for form in known])
    copies = {
        index: _computing(Copy(), [layout], [Layout.dense(layout.type)])
        for index, layout in enumerate(layouts)
        if not primitive.accepts(index, layout)
    }
    layouts = [Layout.dense(layout.type) if index in copies else layout for index, layout in enumerate(layouts)]
    if isinstance(primitive, View):
        last = _viewing(primitive.view(layouts[0]))
    else:
        last = _computing(primitive, layouts, primitive.place(layouts, types))
    if not copies:
        return last
    return lambda inputs: last([copies[index]([x])[0] if index in copies else x for index, x in enumerate(inputs)])


def _run(primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
    return routine(primitive, *[x.form for x in inputs])(inputs)


def _checked_types(primitive: Primitive, inputs: Sequence[ValueType]) -> list[ValueType]:
    types = result_types(primitive, inputs)
    for result in types:
        if not all(isinstance(size, int) for size in result.shape):
            raise InputError(f"{primitive.name}: {result} has a symbolic size, which only a captured function can use")
        if typical(product(size or 1 for size in result.shape)) * result.dtype.itemsize > MAX_BYTES:
            raise InputError(f"{primitive.name}: {result} is larger than any machine can address")
    return types


def _viewing(layouts: Sequence[Layout]) -> Routine:
    views = [(typical(layout.offset) * layout.dtype.itemsize, form_of(layout)) for layout in layouts]
    return _native.Viewing(FIELDS, views).run


def _computing(primitive: Primitive, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Routine:
    call, forms = primitive.call(inputs, outputs), [*map(form_of, outputs)]
    elements = sum(product(layout.shape) for layout in (*call.inputs, *call.outputs))
    cost = typical(call.flops + ELEMENT_COST * elements) + CALL_COST

    def refuse(kind: _native.Fault, value: int, limit: int) -> NoReturn:
        raise fault_error(primitive.name, kind, value, limit)

    launch = _native.Launch(
        _team(cost < BRIEF_COST),
        cost < BRIEF_COST,
        _native.KERNELS.index(call.kernel),
        [*map(strided, (*call.inputs, *call.outputs))],
        numbers(call.attrs),
        numbers([form.type.nbytes for form in forms]),
        refuse,
    )
    return _native.Computation(launch, cost, guard, FIELDS, forms).run

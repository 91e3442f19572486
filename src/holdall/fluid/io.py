"""Saving and loading the global scope's values and inference models, and readers of samples."""

from __future__ import annotations

import itertools
import json
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

from holdall.api.model import load
from holdall.base.errors import InputError, ModelError
from holdall.fluid.executor import Executor
from holdall.fluid.framework import Program, checked_program
from holdall.fluid.initializer import NumpyArrayInitializer
from holdall.fluid.lod import LENGTHS_SUFFIX
from holdall.fluid.operator import needed_for
from holdall.fluid.scope import global_scope
from holdall.fluid.tracing import traced
from holdall.fluid.variable import Parameter, Variable, listed, name_of
from holdall.formats.hold import FOLDER_MODEL
from holdall.io.arrays import open_arrays, save_arrays
from holdall.io.finite import require_finite_weights, require_no_nan
from holdall.ir.types import Array, ValueType, show_shape
from holdall.ir.weights import HeldWeight
from holdall.nn.initial import checked_sizes

__all__ = [
    "batch",
    "is_parameter",
    "is_persistable",
    "load_inference_model",
    "load_params",
    "load_persistables",
    "load_vars",
    "save_inference_model",
    "save_params",
    "save_persistables",
    "save_vars",
    "shuffle",
]
Path: TypeAlias = str | os.PathLike[str]
Predicate: TypeAlias = Callable[[Variable], bool]
Reader: TypeAlias = Callable[[], Iterable[Any]]

_PROGRAM_KEY, _FETCHES_KEY = "fluid.program", "fluid.fetches"
_LARGEST_INITIALIZER_BYTES = 1 << 16  # A model's header is read whole by all who open it.


def is_parameter(var: Variable) -> bool:
    """Whether a variable is a parameter, as batch-norm statistics are too."""
    return isinstance(var, Parameter)


def is_persistable(var: Variable) -> bool:
    """Whether a variable lasts between runs, as parameters and optimizer state do."""
    return var.persistable


def _chosen(program: Program | None, vars: Any, predicate: Predicate | None) -> list[Variable]:
    program = checked_program(program)
    if vars is None:
        return list(filter(predicate or is_persistable, program.list_vars()))
    return [each if isinstance(each, Variable) else program.global_block().var(each) for each in listed(vars)]


def _files(dirname: Path, variables: Sequence[Variable], filename: str | None) -> dict[str, list[Variable]]:
    if filename is not None:
        return {os.path.join(dirname, filename): list(variables)}
    # A name is text, and must not lead out of the folder.
    return {os.path.join(dirname, quote(x.name, "@").replace("..", "%2E%2E")): [x] for x in variables}


def _make_folder(dirname: Path) -> None:
    try:
        os.makedirs(dirname or os.curdir, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {os.fspath(dirname)!r}: {error.strerror}") from None


def _array(name: str, declared: ValueType | None = None) -> Array:
    return global_scope()._value(name, declared).held.untracked().array


def save_vars(
    executor: Executor,
    dirname: Path,
    main_program: Program | None = None,
    vars: Any = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Writes `vars`, or else those that `predicate` picks: each to a file of its name, or all to `filename`."""
    variables = _chosen(main_program, vars, predicate)
    for variable in variables:
        require_no_nan({variable.name: _array(variable.name)})
    _make_folder(dirname)
    for path, group in _files(dirname, variables, filename).items():
        save_arrays(path, {variable.name: _array(variable.name) for variable in group})


def load_vars(
    executor: Executor,
    dirname: Path,
    main_program: Program | None = None,
    vars: Any = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Reads what `save_vars` wrote. If any variable is missing or does not fit, none changes."""
    arrays = {}
    for path, group in _files(dirname, _chosen(main_program, vars, predicate), filename).items():
        sources = open_arrays(path)
        for variable in group:
            source = sources.get(variable.name) or (sources.get("") if len(group) == 1 else None)
            if source is None:
                raise InputError(f"{path!r} does not hold the variable {variable.name!r}")
            if not variable._allows(source.dtype, source.shape):
                raise InputError(
                    f"{path!r} holds {source.dtype}{show_shape(source.shape)}, which does not fit {variable}"
                )
            arrays[variable.name] = source.read()
    for name, array in arrays.items():
        global_scope()._store(name, array)


def _only(name: str, transfer: Callable[..., None], predicate: Predicate) -> Callable[..., None]:
    def some(
        executor: Executor, dirname: Path, main_program: Program | None = None, filename: str | None = None
    ) -> None:
        transfer(executor, dirname, main_program, None, predicate, filename)

    some.__name__ = some.__qualname__ = name
    some.__doc__ = f"`{transfer.__name__}` for the variables that `{predicate.__name__}` picks."
    return some


save_params = _only("save_params", save_vars, is_parameter)
load_params = _only("load_params", load_vars, is_parameter)
save_persistables = _only("save_persistables", save_vars, is_persistable)
load_persistables = _only("load_persistables", load_vars, is_persistable)


def save_inference_model(
    dirname: Path,
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    executor: Executor,
    main_program: Program | None = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
) -> list[str]:
    """Writes what leads from the feeds to the targets, in test mode, as one .hold file with the weights inside.

    The program is left as it is. Returns the names of the targets.
    """
    from holdall.formats.hold.writer import hold_writer

    feeds, targets = ([*map(name_of, listed(each))] for each in (feeded_var_names, target_vars))
    if not targets:
        raise InputError("save_inference_model needs at least one variable in target_vars")
    program = checked_program(main_program).clone(for_test=True)
    block = program.global_block()
    block._keep_only(needed_for([op for op in block.ops if op.role == "forward"], targets, feeds), feeds + targets)
    for variable in block.vars.values():
        start = variable.initializer
        if isinstance(start, NumpyArrayInitializer) and start.value.nbytes > _LARGEST_INITIALIZER_BYTES:
            variable.initializer = None
    feeds += [lengths for name in feeds if block.has_var(lengths := name + LENGTHS_SUFFIX)]
    graph = traced(block, block.ops, {name: block.var(name)._symbolic_type for name in feeds}, targets).graph
    weights = {name: HeldWeight(_array(name, each.value.type)) for name, each in graph.parameters.items()}
    require_finite_weights(weights, weights)
    notes = {_PROGRAM_KEY: program.serialize_to_string().decode(), _FETCHES_KEY: json.dumps(targets)}
    _make_folder(dirname)
    hold_writer(graph, weights, notes).write(os.path.join(dirname, model_filename or FOLDER_MODEL))
    return targets


def load_inference_model(
    dirname: Path, executor: Executor, model_filename: str | None = None, params_filename: str | None = None
) -> list[Any]:
    """Maps the weights into the global scope, and returns `[program, feed_names, fetch_vars]`."""
    if not os.path.isdir(dirname):
        raise InputError(f"there is no folder {os.fspath(dirname)!r} to load a model from")
    path = os.path.join(dirname, model_filename or FOLDER_MODEL)
    model = load(path)
    if _PROGRAM_KEY not in model.metadata:
        raise ModelError(f"{path!r} holds no Fluid program; open it with holdall.load")
    program = Program.parse_from_string(model.metadata[_PROGRAM_KEY].encode())
    try:
        targets = [program.global_block().var(name) for name in json.loads(model.metadata[_FETCHES_KEY])]
    except (KeyError, ValueError, TypeError):
        raise ModelError(f"{path!r} is damaged: it does not say what to fetch; save it again") from None
    for name, array in model.weights.items():
        global_scope()._store(name, array)
    return [program, [name for name in model.inputs if not name.endswith(LENGTHS_SUFFIX)], targets]


def _chunks(reader: Reader, size: int) -> Iterator[list[Any]]:
    samples = iter(reader())
    return iter(lambda: list(itertools.islice(samples, size)), [])


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Reader:
    """A reader of lists of `batch_size` samples."""
    checked_sizes("batch", batch_size=batch_size)
    return lambda: (chunk for chunk in _chunks(reader, batch_size) if len(chunk) == batch_size or not drop_last)


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """A reader that shuffles each `buf_size` samples, with Python's `random`."""
    checked_sizes("shuffle", buf_size=buf_size)
    return lambda: (sample for chunk in _chunks(reader, buf_size) for sample in random.sample(chunk, len(chunk)))

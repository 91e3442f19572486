"""`RewriterConfig`: which passes run. The names and numbers are those of TensorFlow's Grappler."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any

from holdall.base.errors import InputError

PASS_NAMES = ("pruning", "layout", "constfold", "arithmetic", "dependency", "remap", "memory", "autoparallel")
DEFAULT_TARGET_SCOPE = "gradients/"


class Toggle(IntEnum):
    DEFAULT = 0
    ON = 1
    OFF = 2
    AGGRESSIVE = 3


class NumIterationsType(IntEnum):
    DEFAULT_NUM_ITERS = 0
    ONE = 1
    TWO = 2


class MemOptType(IntEnum):
    DEFAULT_MEM_OPT = 0
    NO_MEM_OPT = 1
    MANUAL = 2
    HEURISTICS = 3
    SWAPPING_HEURISTICS = 4
    RECOMPUTATION_HEURISTICS = 5
    SCHEDULING_HEURISTICS = 6


@dataclass
class AutoParallelOptions:
    """The settings of `RewriterConfig.auto_parallel`. A `num_replicas` of 0 means the ranks of the MPI job."""

    enable: bool = False
    num_replicas: int = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if (name, type(value)) not in (("enable", bool), ("num_replicas", int)) or value < 0:
            raise InputError(f"auto_parallel has enable, a bool, and num_replicas, from 0 on, but got {name}={value!r}")
        vars(self)[name] = value

    def __bool__(self) -> bool:
        return self.enable or self.num_replicas > 0


class RewriterConfig:
    """Chooses the passes that rewrite a graph. Fields are given by keyword or assigned later.

    A toggle's pass runs unless it is OFF.

    Attributes:
        disable_model_pruning: Keeps the nodes that no result needs.
        layout_optimizer: Joins and cancels transposes and reshapes.
        constant_folding: Works out what depends on constants alone.
        arithmetic_optimization: Common subexpressions, and identities that keep the bits; AGGRESSIVE adds others.
        dependency_optimization: Lets the readers of a node that changes nothing read its input.
        remapping: Replaces patterns such as attention by one node, and fuses.
        memory_optimization: Which of recomputing, swapping and accumulating are done.
        memory_optimizer_target_node_name_scope: The inputs of nodes in this scope may be recomputed.
        meta_optimizer_iterations: How often the local rules run. The default is TWO.
        auto_parallel: With `enable`, a training step averages its gradients over `num_replicas` MPI ranks.
        optimizers: If not empty, the passes to run, in order, whatever the toggles say.
    """

    DEFAULT, ON, OFF, AGGRESSIVE = Toggle.DEFAULT, Toggle.ON, Toggle.OFF, Toggle.AGGRESSIVE
    DEFAULT_NUM_ITERS, ONE, TWO = NumIterationsType.DEFAULT_NUM_ITERS, NumIterationsType.ONE, NumIterationsType.TWO
    DEFAULT_MEM_OPT = MemOptType.DEFAULT_MEM_OPT
    NO_MEM_OPT = MemOptType.NO_MEM_OPT
    MANUAL = MemOptType.MANUAL
    HEURISTICS = MemOptType.HEURISTICS
    SWAPPING_HEURISTICS = MemOptType.SWAPPING_HEURISTICS
    RECOMPUTATION_HEURISTICS = MemOptType.RECOMPUTATION_HEURISTICS
    SCHEDULING_HEURISTICS = MemOptType.SCHEDULING_HEURISTICS

    disable_model_pruning: bool = False
    layout_optimizer: Toggle = DEFAULT
    constant_folding: Toggle = DEFAULT
    arithmetic_optimization: Toggle = DEFAULT
    dependency_optimization: Toggle = DEFAULT
    remapping: Toggle = DEFAULT
    memory_optimization: MemOptType = DEFAULT_MEM_OPT
    memory_optimizer_target_node_name_scope: str = ""
    meta_optimizer_iterations: NumIterationsType = DEFAULT_NUM_ITERS
    auto_parallel: AutoParallelOptions
    optimizers: list[str]

    def __init__(self, **fields: Any) -> None:
        for name, value in {"auto_parallel": {}, "optimizers": (), **fields}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (fields := RewriterConfig.__annotations__):
            raise InputError(f"RewriterConfig has no field {name!r}; it has {', '.join(fields)}")
        vars(self)[name] = _CONVERTERS[name](value) if name in _CONVERTERS else _checked(name, value)

    def _replicas(self) -> int:
        if not ("autoparallel" in self.optimizers if self.optimizers else self.auto_parallel.enable):
            return 1
        from holdall.system.ranks import world

        return self.auto_parallel.num_replicas or world().size

    def _changed(self) -> dict[str, Any]:
        return {name: value for name in RewriterConfig.__annotations__ if (value := getattr(self, name))}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RewriterConfig) and self._changed() == other._changed()

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(value, 'name', None) or repr(value)}" for name, value in self._changed().items())
        return f"RewriterConfig({', '.join(shown)})"


def _checked(name: str, value: Any) -> Any:
    kind = type(getattr(RewriterConfig, name))
    if type(value) is kind:
        return value
    if not issubclass(kind, IntEnum):
        raise InputError(f"{name} is a {kind.__name__}, but got {value!r}")
    for choice in kind:
        if type(value) in (int, str) and value in (choice.value, choice.name):
            return choice
    raise InputError(f"{name} is one of RewriterConfig.{', '.join(kind.__members__)}, but got {value!r}")


def _pass_names(given: Any) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"optimizers is a list of names, such as ['constfold', 'memory'], but got {given!r}")
    names = list(given)
    if unknown := [name for name in names if name not in PASS_NAMES]:
        raise InputError(f"there is no optimizer {unknown[0]!r}; there are {', '.join(PASS_NAMES)}")
    return names


def _parallel_options(given: Any) -> AutoParallelOptions:
    fields = asdict(given) if isinstance(given, AutoParallelOptions) else given
    if not isinstance(fields, Mapping):
        raise InputError(f"auto_parallel is like {{'enable': True, 'num_replicas': 2}}, but got {given!r}")
    options = AutoParallelOptions()
    for name, value in fields.items():
        setattr(options, str(name), value)
    return options


_CONVERTERS = {"optimizers": _pass_names, "auto_parallel": _parallel_options}


def checked_config(config: RewriterConfig) -> RewriterConfig:
    """A copy of the settings, which later changes to the original do not reach."""
    if not isinstance(config, RewriterConfig):
        raise InputError(f"the rewriter's settings are a holdall.rewrite.RewriterConfig, but got {config!r}")
    return RewriterConfig(**vars(config))

"""PEFT's adapters on stacks of experts.

PEFT wraps the module that holds the stacks once for each, and keeps a stack's factors as two matrices: A is
[experts x rank, inputs], and B is [outputs, rank x experts]. Before Transformers 5, each expert had layers of its own.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn, TypeAlias

from holdall.formats.expert_factors import stacked_factors
from holdall.formats.layouts import Transposed
from holdall.formats.merging import Adapted
from holdall.formats.transformers.experts import BANDS, EXPERT, stack_of
from holdall.ir.sizes import typical
from holdall.ir.stacks import joined, reshaped, split
from holdall.ir.types import FLOAT32, ValueType, show_shape
from holdall.ir.weights import Weight, Weights, ZeroWeight
from holdall.rewrite.adapters import Rows

Pair: TypeAlias = Mapping[str, Weight]  # By the letters "A" and "B".
Settings: TypeAlias = Callable[[str], tuple[int, float]]  # The rank and the scale of a module or a weight.
_INNER = ".base_layer"


def stack_tensors(stacks: Mapping[str, Adapted]) -> Iterator[tuple[str, Weight]]:
    """The tensors of PEFT's file for these stacks, by their names."""
    for name, weight in stacks.items():
        (module, _, own), (experts, outputs, inputs) = name.rpartition("."), weight.type.shape
        module += _INNER * (own == "gate_up_proj" and f"{module}.down_proj" in stacks)
        by_expert = reshaped(weight.left, (experts, outputs * weight.rank))
        yield f"{module}.lora_A.weight", reshaped(weight.right, (experts * weight.rank, inputs))
        yield f"{module}.lora_B.weight", reshaped(Transposed(by_expert), (outputs, weight.rank * experts))


def is_of_experts(module: str) -> bool:
    return module.removesuffix(_INNER).endswith(".experts") or bool(re.fullmatch(EXPERT, module))


def adapted_stacks(
    factors: Mapping[str, Pair], stacks: Weights, settings: Settings, misfit: Callable[[str], NoReturn]
) -> dict[str, Weight]:
    """Those of a model's `stacks` that the factors of these modules adapt."""
    adapted: dict[str, Weight] = {}
    single = defaultdict[str, dict[str, Pair]](dict)
    for module, pair in factors.items():
        if match := re.fullmatch(EXPERT, module):
            single[stack_of(match[1], match[3])][module] = pair
            continue
        names = (f"{module.removesuffix(_INNER)}.{own}" for own in BANDS)
        if not (name := next((x for x in names if x in stacks and _fits(pair, stacks[x], settings(x)[0])), None)):
            misfit(f"its factors for {module[:200]!r} are {_shapes(pair)}, which suit no experts there at its rank")
        (experts, outputs, _), (rank, scale) = stacks[name].type.shape, settings(name)
        left = reshaped(Transposed(reshaped(pair["B"], (outputs * rank, experts))), (experts, outputs, rank))
        right = joined(split(pair["A"], typical(experts)), (experts, rank))
        adapted[name] = Adapted(stacks[name], left, right, scale, Rows.EXPERTS)
    for name, pairs in single.items():
        if name not in stacks or name in adapted:
            misfit(f"the model has no experts for {next(iter(pairs))[:200]!r}")
        adapted[name] = _from_single_experts(name, stacks[name], pairs, settings, misfit)
    return adapted


def _shapes(pair: Pair) -> str:
    return " and ".join(show_shape(pair[letter].type.shape) for letter in "AB")


def _fits(pair: Pair, stack: Weight, rank: int) -> bool:
    experts, outputs, inputs = stack.type.shape
    return (pair["A"].type.shape, pair["B"].type.shape) == ((experts * rank, inputs), (outputs, rank * experts))


def _from_single_experts(
    name: str, stack: Weight, pairs: Mapping[str, Pair], settings: Settings, misfit: Callable[[str], NoReturn]
) -> Adapted:
    (module, _, own), (experts, outputs, inputs), first = name.rpartition("."), stack.type.shape, next(iter(pairs))
    rank, scale = settings(first)
    shapes = {"A": (rank, inputs), "B": (outputs // len(BANDS[own]), rank)}
    absent = {letter: ZeroWeight(ValueType(FLOAT32, shape)) for letter, shape in shapes.items()}
    found = {f"{module}.{expert}.{layer}": absent for expert in range(typical(experts)) for layer in BANDS[own]}
    for layer, pair in pairs.items():
        if layer not in found or _shapes(pair) != _shapes(absent):
            misfit(f"its factors for {layer!r} are {_shapes(pair)}, but {experts} experts need {_shapes(absent)}")
        if settings(layer)[1] != scale:
            misfit(f"{first!r} and {layer!r} have different scales, but the experts of a layer share one")
    a, b = stacked_factors([(pair["A"], pair["B"]) for pair in {**found, **pairs}.values()], typical(experts))
    return Adapted(stack, b, a, scale, Rows.EXPERTS)

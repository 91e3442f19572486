"""Training with low-rank adapters: the weights are frozen, and two thin factors for each layer train in their place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from holdall.api.model import Model, transformed
from holdall.base.errors import InputError
from holdall.formats.merging import Adapted, Merged, taken_apart
from holdall.ir.sizes import typical
from holdall.ir.stacks import reshaped
from holdall.ir.types import ValueType
from holdall.ir.weights import HeldWeight, Weight, Weights, ZeroWeight
from holdall.models.fresh import fresh_weight
from holdall.ops.functional import RANDOM_KEY
from holdall.optim.base import checked_count, checked_setting
from holdall.rewrite.adapters import Rows, adapted


class Lora(NamedTuple):
    """The settings of adapters, each None unless it was given."""

    rank: int | None = None
    alpha: float | None = None
    dropout: float | None = None

    def checked(self) -> Lora:
        rank, alpha, dropout = self
        if alpha is not None and not checked_setting("lora_alpha", alpha):
            raise InputError("a lora_alpha of 0 would stop all learning; leave it out for one that equals the rank")
        return Lora(
            None if rank is None else checked_count("lora", rank),
            None if alpha is None else float(alpha),
            None if dropout is None else checked_setting("lora_dropout", dropout, below=1),
        )

    def require_unused(self) -> None:
        """Refuses the further settings, for a training without adapters."""
        for flag, given in (("--lora-alpha", self.alpha), ("--lora-dropout", self.dropout)):
            if given is not None:
                raise InputError(f"{flag} is for adapters; add --lora with their rank, or leave it out")

    def require_like(self, weights: Mapping[str, Adapted]) -> None:
        """Refuses a rank or an alpha that the adapter which training goes on from does not have."""
        for each in weights.values():
            for flag, given, own in (("--lora", self.rank, each.rank), ("--lora-alpha", self.alpha, each.alpha)):
                if given is not None and not math.isclose(given, own):
                    raise InputError(
                        f"{flag} is {given:g}, but training goes on from the model's adapter, which has {own:g}; "
                        "leave the flag out, or first merge that adapter with `holdall convert`"
                    )


def matrix_shape(weight: Weight, rows: Rows) -> tuple[int, int]:
    """The sides of the matrix that an adapter adds to a weight, or to each of its experts."""
    height, *others = map(typical, weight.type.shape[rows == Rows.EXPERTS :])
    return height, math.prod(others)


def with_new_adapter(base: Weight, rows: Rows, rank: int, scale: float, key: int) -> Adapted:
    """A weight with an adapter that changes nothing yet. As in PEFT, A is random and B starts at zero."""
    dtype, (height, width) = base.type.dtype, matrix_shape(base, rows)
    if rows == Rows.EXPERTS:
        count = typical(base.type.shape[0])
        drawn = reshaped(fresh_weight((count * rank, width), dtype, width, key), (count, rank, width))
        return Adapted(base, ZeroWeight(ValueType(dtype, (count, height, rank))), drawn, scale, rows)
    down, up = ((rank, width), (height, rank)) if rows == Rows.OUTPUTS else ((height, rank), (rank, width))
    a, b = fresh_weight(down, dtype, math.prod(down) // rank, key), ZeroWeight(ValueType(dtype, up))
    return Adapted(base, b, a, scale, rows) if rows == Rows.OUTPUTS else Adapted(base, a, b, scale, rows)


class Adapters:
    """The adapters of a training, as they start. `of` has the names of each weight's factors."""

    def __init__(self, weights: dict[str, Adapted], dropout: float) -> None:
        self._weights, self.dropout = weights, dropout
        self.of, self.factors = taken_apart(weights)
        self.rank = max(each.rank for each in weights.values())
        self.scale = max(each.scale for each in weights.values())

    def added_to(self, model: Model, *, trains: bool) -> Model:
        dropout = self.dropout * trains
        key = {str(RANDOM_KEY.name): HeldWeight(RANDOM_KEY.numpy())} if dropout else {}
        store = {**key, **model.store, **{name: each.base for name, each in self._weights.items()}}
        change = partial(adapted, adapters=self.of, factors=self.factors, dropout=dropout)
        return transformed(replace(model, store=store), change, self.factors)

    def trained(self, weights: Weights, *, kept_apart: bool) -> dict[str, Weight]:
        """The adapted weights, with the factors that `weights` has."""
        kind = Adapted if kept_apart else Merged
        return {
            name: kind(each.base, weights[self.of[name].left], weights[self.of[name].right], each.scale, each.rows)
            for name, each in self._weights.items()
        }

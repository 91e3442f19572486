"""Finds the tensor for each weight that a family asks for, whichever of its usual names the files give it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from holdall.base.errors import ModelError, abridged
from holdall.io.payloads import Payload
from holdall.ir.encodings import stored_form
from holdall.ir.types import show_shape
from holdall.ir.weights import Weight
from holdall.models.family import Family
from holdall.models.names import FEATURES
from holdall.models.net import weight_dtype

Fresh: TypeAlias = Callable[[str, tuple[int, ...]], Weight]

# Older releases of Transformers saved these, which follow from the configuration.
_BUFFER = r".*(\.attn\.(masked_)?bias|\.inv_freq|\.position_ids|\.token_type_ids)"
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_MISMATCH = "they are not of one model, so fetch or copy it again"
_SHOWN_NAMES = 3


class Binding:
    """The weights of a family's graph, among the tensors of a folder. `fresh` makes those that a new head lacks."""

    def __init__(
        self, family: Family, task: str, tensors: Mapping[str, Weight], place: str, fresh: Fresh | None
    ) -> None:
        self._tensors, self._place, self._fresh = tensors, place, fresh
        self._body, self._base = family.body_prefix(task), family.base
        self._outer = family.base.partition(".")[0] + "." if task == FEATURES else ""
        self._stored = {_modern(name, family): name for name in tensors}
        self.weights: dict[str, Weight] = {}
        self.file_names: dict[str, str] = {}  # Of the weights that are not fresh.
        self.tied: dict[str, str] = {}  # For each further name of a weight, its first.
        self._untied: set[str] = set()

    def _found(self, name: str) -> str | None:
        """The name in the files, which may be those of a model with a head, or of its body alone."""
        full = self._outer + name
        bare = full.partition(".")[2] if name.startswith(self._body) else full
        return self._stored.get(full) or self._stored.get(bare)

    def place_of(self, name: str) -> str | None:
        """A weight's name in the files. Of the two names of a tied table, they may have kept either."""
        is_table = name.endswith(("embed_tokens.weight", "wte.weight"))
        return self._found(name) or (self._found("lm_head.weight") if is_table else None)

    def has(self, name: str) -> bool:
        return self._found(name) is not None

    def require(self, name: str, shape: tuple[int, ...], is_for_classes: bool) -> None:
        if name in self.weights:
            return
        found = self.place_of(name)
        is_in_head = not name.startswith(self._body) or name.startswith(f"{self._body}pooler.")
        if self._fresh and is_in_head and (is_for_classes or not found):
            self.weights[name] = self._fresh(name, shape)
            return
        if not found:
            raise ModelError(
                f"the weights of {self._place} lack {name!r}, which its configuration calls for; {_MISMATCH}"
            )
        weight = self._tensors[found]
        if weight.type.dtype != weight_dtype(name):
            kind = weight.type.dtype
            raise ModelError(f"{self._place} stores {found!r} as {kind}; name a copy in float32, float16 or bfloat16")
        if weight.type.shape != shape:
            raise ModelError(
                f"{found!r} in {self._place} is {show_shape(weight.type.shape)}, but its configuration calls for "
                f"{show_shape(shape)}; {_MISMATCH}"
            )
        self.weights[name], self.file_names[name] = weight, found

    def ties(self, name: str, first: str) -> bool:
        if name not in self.tied and name not in self._untied:
            found = self._found(name)
            if found in (None, self.file_names[first]) or _are_equal(self._tensors[str(found)], self.weights[first]):
                self.tied[name] = first
            else:
                self._untied.add(name)  # As in Transformers, numbers that differ win over the configuration.
        return name in self.tied

    def unread(self) -> dict[str, Weight]:
        """The tensors that are neither a weight nor a copy of one. One inside the body shows a mismatch."""
        used = {*self.file_names.values(), *map(self._found, self.tied)}
        others = {name: stored for name, stored in self._stored.items() if stored not in used}
        others = {name: stored for name, stored in others.items() if not re.fullmatch(_BUFFER, name)}
        parts = {
            name.removeprefix(self._body).partition(".")[0] for name in self.weights if name.startswith(self._body)
        }
        starts = tuple(f"{base}{part}." for part in parts for base in self._spellings())
        if inside := [stored[:200] for name, stored in others.items() if name.startswith(starts)]:
            raise ModelError(
                f"{self._place} has {len(inside)} weights that its configuration has no place for "
                f"({abridged(inside, _SHOWN_NAMES)}); {_MISMATCH}"
            )
        return {stored: self._tensors[stored] for stored in others.values()}

    def _spellings(self) -> tuple[str, str]:
        return f"{self._base}.", f"{self._base}.".partition(".")[2]


def _modern(name: str, family: Family) -> str:
    name = family.own_name(name)
    return next((name.removesuffix(old) + new for old, new in _OLD_ENDINGS.items() if name.endswith(old)), name)


def _are_equal(first: Weight, second: Weight) -> bool:
    if stored_form(first).type == stored_form(second).type:
        first, second = stored_form(first), stored_form(second)
    return Payload(first).matches(second)

"""Fluid's two limits on which values may share memory: `skip_opt_set`, and `level=0`."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from holdall.compiler.compiler import Compiler
from holdall.compiler.lowered import Lowered
from holdall.ir.types import ValueType
from holdall.plan.problem import Home


class LimitedReuse(Compiler):
    """A compiler that never shares the `skipped` values' memory, and with `by_type` shares only between like types."""

    def __init__(self, *arguments: Any, skipped: Collection[str], by_type: bool) -> None:
        self._skipped, self._by_type = skipped, by_type
        super().__init__(*arguments)

    def _prepare(self, lowered: Lowered) -> None:
        """Makes each skipped temporary an output, as raw bytes, since nothing shares an output's memory."""
        for slot in lowered.slots:
            if slot.home == Home.TEMPORARY and slot.name in self._skipped:
                slot.name, slot.home = f"{slot.name}@{slot.index}", Home.OUTPUT
                lowered.outputs[slot.name] = ValueType(np.dtype("uint8"), (slot.nbytes,))

    def _pools(self) -> dict[int, Hashable] | None:
        return {slot.index: slot.type for slot in self.lowered.slots} if self._by_type else None

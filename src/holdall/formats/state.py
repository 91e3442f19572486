"""A model's weights alone, in a safetensors file, as PyTorch's `load_state_dict` wants them."""

from __future__ import annotations

import json
from collections.abc import Mapping

from holdall.errors import ModelError
from holdall.formats import safetensors
from holdall.formats.atomic import atomic_write, require_room
from holdall.ir.sizes import typical
from holdall.ir.weights import Weights

TIES_KEY = "holdall.ties"  # In a model's metadata: a JSON object from each further name of a weight to its first.
UNSAVED = "constant/"  # Starts the name of a tensor that a module has, but not its `state_dict`.


class StateWriter:
    def __init__(self, weights: Weights, metadata: Mapping[str, str]) -> None:
        named = {name: weight for name, weight in weights.items() if not name.startswith(UNSAVED)}
        try:
            ties = json.loads(metadata.get(TIES_KEY, "{}"))
            named = {**{alias: named[name] for alias, name in ties.items() if name in named}, **named}
        except (ValueError, TypeError, AttributeError):
            raise ModelError(f"the model's metadata {TIES_KEY!r} is no JSON object of names") from None
        # The widest elements go first, so that each tensor is aligned, with no gaps.
        self._weights = dict(sorted(named.items(), key=lambda pair: -pair[1].type.dtype.itemsize))
        types = {name: (x.type.dtype, tuple(map(typical, x.type.shape))) for name, x in self._weights.items()}
        self._header = safetensors.header_bytes(types, {"format": "pt"})

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused."""
        require_room(path, len(self._header) + sum(weight.nbytes for weight in self._weights.values()))

    def write(self, path: str) -> None:
        self.check(path)
        with atomic_write(path) as file:
            file.write(self._header)
            for weight in self._weights.values():
                for chunk in weight.chunks():
                    file.write(chunk)

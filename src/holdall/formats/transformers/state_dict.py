"""A model's weights alone, in a safetensors file, as PyTorch's `load_state_dict` wants them."""

from __future__ import annotations

import json
from collections.abc import Mapping

from holdall.base.errors import ModelError
from holdall.io.safetensors import WeightWriter, widest_first
from holdall.ir.weights import Weights

TIES_KEY = "holdall.ties"  # In a model's metadata: a JSON object from each further name of a weight to its first.
UNSAVED = "constant/"  # Starts the name of a tensor that a module has, but not its `state_dict`.


def state_writer(weights: Weights, metadata: Mapping[str, str]) -> WeightWriter:
    named = {name: weight for name, weight in weights.items() if not name.startswith(UNSAVED)}
    try:
        ties = json.loads(metadata.get(TIES_KEY, "{}"))
        named = {**{alias: named[name] for alias, name in ties.items() if name in named}, **named}
    except (ValueError, TypeError, AttributeError):
        raise ModelError(f"the model's metadata {TIES_KEY!r} is no JSON object of names") from None
    return WeightWriter(widest_first(named), {"format": "pt"})

"""Model architectures of Holdall's own: a family for each `model_type`, and the blocks that families are made of."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from holdall.models.family import Family

_registered: dict[str, Family] = {}


def register(family: Family) -> None:
    """Makes `load` open the models of a further family, in this process."""
    _registered[family.name] = family


def own_names() -> list[str]:
    """The names of the modules in `families`. Each is a `model_type`, with underscores for any hyphens."""
    files = os.listdir(os.path.join(os.path.dirname(__file__), "families"))
    return sorted(name.removesuffix(".py") for name in files if name.endswith(".py") and not name.startswith("_"))


def family_named(model_type: str) -> Family | None:
    module = model_type.replace("-", "_")
    if model_type in _registered or module not in own_names():
        return _registered.get(model_type)
    family: Family = importlib.import_module(f"{__name__}.families.{module}").FAMILY
    return family

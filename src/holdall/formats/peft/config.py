"""What an adapter_config.json declares. A setting that would change the arithmetic is honoured, or refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from holdall.base.errors import ModelError
from holdall.formats.metadata import Metadata
from holdall.formats.peft import ADAPTER_CONFIG, TASK_TYPES

_WAY_OUT = "merge it with PEFT's `merge_and_unload`, and name the merged model"
_LAYER_KEYS = ("layers_to_transform", "layers_pattern")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights, or the formula.
# These describe the training, or matter only with a setting that is refused. PEFT itself corrects `fan_in_fan_out` to
# what each layer is, and the tensors in the file show what `bias` and `ensure_weight_tying` did.
_WITHOUT_EFFECT = (
    *("inference_mode", "peft_version", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights"),
    *("eva_config", "corda_config", "loftq_config", "fan_in_fan_out", "ensure_weight_tying"),
)


def _is_number(found: object) -> bool:
    return isinstance(found, int | float) and not isinstance(found, bool) and abs(found) < 1e30


def _is_rank(found: object) -> bool:
    return type(found) is int and 0 < found < 1 << 31


def _is_text(found: object) -> bool:
    return isinstance(found, str)


def _one_or_list(is_right: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda found: all(map(is_right, found if isinstance(found, list) else [found]))


def _by_pattern(is_right: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda found: isinstance(found, dict) and all(map(is_right, found.values()))


# For each setting: PEFT's default, a check, and what that asks for.
_SETTINGS: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "r": (8, _is_rank, "a whole number from 1 on"),
    "lora_alpha": (8, _is_number, "a number"),
    "lora_dropout": (0, lambda found: _is_number(found) and 0 <= found < 1, "a number from 0 to below 1"),
    "use_rslora": (False, lambda found: isinstance(found, bool), "true or false"),
    "rank_pattern": ({}, _by_pattern(_is_rank), "an object of ranks"),
    "alpha_pattern": ({}, _by_pattern(_is_number), "an object of numbers"),
    "target_modules": (None, _one_or_list(_is_text), "a pattern or a list of names"),
    "target_parameters": ([], lambda found: isinstance(found, list) and all(map(_is_text, found)), "a list of names"),
    "exclude_modules": ([], _one_or_list(_is_text), "a pattern or a list of names"),
    "modules_to_save": ([], lambda found: isinstance(found, list) and all(map(_is_text, found)), "a list of names"),
    "layers_to_transform": ([], _one_or_list(lambda found: type(found) is int), "a list of numbers"),
    "layers_pattern": ([], _one_or_list(_is_text), "a list of names"),
    "bias": ("none", ("none", "all", "lora_only").__contains__, "none, all or lora_only"),
    "base_model_name_or_path": (None, _is_text, "a name"),
    "revision": (None, _is_text, "a branch, a tag or a commit"),
    "task_type": (None, tuple(TASK_TYPES).__contains__, f"one of {', '.join(TASK_TYPES)}"),
    "auto_mapping": ({}, lambda found: isinstance(found, dict), "an object"),
}


class AdapterConfig:
    """The settings of a LoRA adapter, by PEFT's rules. A module is named as in PyTorch's `named_modules`."""

    def __init__(self, folder: str) -> None:
        self.path = str(Path(folder, ADAPTER_CONFIG))
        declared = Metadata({ADAPTER_CONFIG: Path(self.path)}).settings(ADAPTER_CONFIG)
        if (kind := declared.pop("peft_type", None)) != "LORA":
            raise ModelError(f"{self.path!r} has the peft_type {kind!r}, and Holdall reads only 'LORA'; {_WAY_OUT}")
        if (start := declared.pop("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise ModelError(f"{self.path!r} sets init_lora_weights to {start!r}, which Holdall lacks; {_WAY_OUT}")
        if lacking := [key for key, found in declared.items() if found and key not in (*_SETTINGS, *_WITHOUT_EFFECT)]:
            raise ModelError(f"{self.path!r} sets {lacking[0]}, which Holdall lacks; {_WAY_OUT}")
        self._settings = {}
        for key, (default, is_right, wanted) in _SETTINGS.items():
            if (found := declared.get(key)) is not None and not is_right(found):
                raise ModelError(f"{self.path!r} has {found!r:.60} for {key}, where Holdall needs {wanted}")
            self._settings[key] = default if found is None else found

    def __getitem__(self, key: str) -> Any:
        return self._settings[key]

    def _matched(self, pattern: str, module: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, module)
        except (re.error, RecursionError, OverflowError) as error:
            raise ModelError(f"{self.path!r} has a pattern that is no regular expression ({error})") from None

    def _for_module(self, patterns: str, general: str, module: str) -> Any:
        module += ".weight" * self._wraps_weight(module)
        own = (each for key, each in self[patterns].items() if self._matched(rf"(.*\.)?({key})", module))
        return next(own, self[general])

    def _wraps_weight(self, module: str) -> bool:
        """Whether the adapter is on the module's weight, as for a router, which is no linear layer to PEFT."""
        return self._names("target_parameters", f"{module}.weight")

    def rank(self, module: str) -> int:
        return int(self._for_module("rank_pattern", "r", module))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self._for_module("alpha_pattern", "lora_alpha", module)
        return float(alpha / (math.sqrt(rank) if self["use_rslora"] else rank))

    def _names(self, key: str, module: str) -> bool:
        if isinstance(self[key], str):
            return bool(self._matched(self[key], module))
        return any(f".{module}".endswith(f".{each}") for each in self[key])

    def saves(self, module: str) -> bool:
        """Whether the adapter has its own copy of this module, or of one that it is in."""
        return any(f".{each}." in f".{module}." for each in self["modules_to_save"])

    def targets(self, module: str) -> bool | None:
        """Whether the module should have factors, or None if the config leaves that to PEFT."""
        if self._wraps_weight(module):
            return True
        if self["target_modules"] in (None, "all-linear"):
            return None
        if self._names("exclude_modules", module) or self.saves(module) or not self._names("target_modules", module):
            return False
        layers, stacks = (x if isinstance(x, list) else [x] for x in map(self.__getitem__, _LAYER_KEYS))
        if not layers or isinstance(self["target_modules"], str) or module in self["target_modules"]:
            return True
        starts = [rf"(?:|.*?\.){each}" for each in stacks if each] or [r".*?\.[^.]*"]
        found = (self._matched(rf"{each}\.(?P<layer>\d+)\..*", module) for each in starts)
        return next((int(each["layer"]) in layers for each in found if each), False)

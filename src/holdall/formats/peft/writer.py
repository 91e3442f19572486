"""Writes a model's adapter as PEFT's `save_pretrained` does, with whatever else differs from the base's files."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from holdall.formats.layouts import transposed
from holdall.formats.merging import Adapted, Adapter, adapted_among
from holdall.formats.metadata import Metadata
from holdall.formats.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, SETTINGS_KEY, TASK_TYPES, TUNED_SETTINGS
from holdall.formats.peft.base_check import BASE_KEY, base_checksum
from holdall.formats.peft.experts import stack_tensors
from holdall.formats.source import Origin
from holdall.formats.transformers.companions import CONFIG, TOKENIZER_NAMES, is_of_pipeline
from holdall.formats.transformers.writer import companion_files, json_file, weight_files
from holdall.io.folders import FolderWriter
from holdall.ir.stacks import reshaped
from holdall.ir.weights import OpenFile, Weight, Weights
from holdall.models.names import ANSWERS, GENERATION, SEQUENCES, TAGS
from holdall.rewrite.adapters import Rows

if TYPE_CHECKING:
    from holdall.formats.transformers.reader import TransformersModel

_HEADS = ("classifier", "score", "pre_classifier", "qa_outputs")  # PEFT expects these whole in any adapter with a head.
_EXPERTS = ".experts.down_proj"
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj")  # PEFT takes these for the experts too, where there are any.


def adapter_writer(
    model: TransformersModel,
    store: Weights,
    metadata: Metadata,
    adapter: Adapter,
    base: Origin,
    inputs: Sequence[OpenFile],
) -> FolderWriter:
    """Prepares the folder of a model's adapter, which names `base` as the model that it is for."""
    weights, (family, task, _) = {name: store[name] for name in model.weights}, model.architecture
    if family.text_base and task == GENERATION:  # PEFT would pass over names that are not those of the user's class.
        weights |= {name.replace(family.base, family.text_base, 1): each for name, each in weights.items()}
    by_name = adapted_among(weights)
    stacks = {name: each for name, each in by_name.items() if each.rows == Rows.EXPERTS}
    adapted = {name.removesuffix(".weight"): each for name, each in by_name.items() if name not in stacks}
    weights |= {name: each.base for name, each in by_name.items()}
    tensors = {key: factor for module, each in adapted.items() for key, factor in _factors(module, each)}
    tensors.update(stack_tensors(stacks))
    # PEFT reaches by their names the weights of what is no linear layer to it: experts, and a router beside them.
    routers = {name.replace("experts.down_proj", "gate.weight") for name in weights if name.endswith(_EXPERTS)}
    parameters = {name: each for name, each in by_name.items() if name in stacks or name in routers}
    layers = {module: each for module, each in adapted.items() if f"{module}.weight" not in parameters}
    in_files, saved = {*model.stored.tensors.values()}, dict[str, None]()
    for name, weight in weights.items():
        (module, _, part), top = name.rpartition("."), name.partition(".")[0]
        is_head = top in _HEADS and task in (SEQUENCES, TAGS, ANSWERS)
        if module in adapted and weight not in in_files:
            tensors[f"{module}.base_layer.{part}"] = weight
        elif module not in adapted and (is_head or weight not in in_files):
            saved[top if is_head else module] = None
    for module in saved:
        tensors |= {name: each for name, each in weights.items() if name.startswith(f"{module}.")}
    for further, first in model.tied.items():  # PEFT gives a saved module a copy of its own, and so undoes the tie.
        if first in tensors:
            saved[further.rpartition(".")[0]], tensors[further] = None, tensors[first]
    task_type = next((name for name, each in TASK_TYPES.items() if each == task), None)
    own_class = {"base_model_class": family.class_name(task), "parent_library": "transformers"}
    config = {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": None if task_type else own_class,
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        **_ranks_and_alphas(layers | parameters),
        "lora_dropout": 0.0 if parameters else adapter.dropout,  # PEFT opens no adapter that has both.
        "target_modules": _targets(layers, model),
        **({"target_parameters": [*parameters]} if parameters else {}),
        "modules_to_save": [*saved] or None,
        "fan_in_fan_out": any(each.rows == Rows.INPUTS for each in adapted.values()),
        "bias": "lora_only" if any(name.endswith(".base_layer.bias") for name in tensors) else "none",
        "inference_mode": True,
    }
    settings = metadata.settings(CONFIG)
    notes = {SETTINGS_KEY: json.dumps({key: settings[key] for key in TUNED_SETTINGS if key in settings})}
    if base.revision is None:  # A commit of the hub never changes.
        notes[BASE_KEY] = base_checksum(model.files)
    files = companion_files(metadata, [name for name in metadata if name in TOKENIZER_NAMES or is_of_pipeline(name)])
    files[ADAPTER_CONFIG] = json_file(config)
    named = {PREFIX + name: each for name, each in tensors.items()}
    return FolderWriter(files | weight_files({ADAPTER_WEIGHTS: named}, files, metadata, notes), inputs)


def _factors(module: str, weight: Adapted) -> Iterator[tuple[str, Weight]]:
    pair = (weight.right, weight.left) if weight.rows == Rows.OUTPUTS else map(transposed, (weight.left, weight.right))
    if (axes := weight.type.rank) > 2:  # PEFT's factors of a convolution are convolutions too.
        shapes = (weight.rank, *weight.type.shape[1:]), (*weight.left.type.shape, *[1] * (axes - 2))
        pair = map(reshaped, pair, shapes)
    for letter, factor in zip("AB", pair, strict=True):
        yield f"{module}.lora_{f'embedding_{letter}' if weight.rows == Rows.TOKENS else f'{letter}.weight'}", factor


def _ranks_and_alphas(adapted: Mapping[str, Adapted]) -> dict[str, Any]:
    """The commonest rank and alpha, and a pattern for each module that has others. An alpha holds any rsLoRA."""
    ranks = {module: each.rank for module, each in adapted.items()}
    alphas = {module: int(each.alpha) if each.alpha.is_integer() else each.alpha for module, each in adapted.items()}
    settings: dict[str, Any] = {}
    for key, pattern, numbers in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        [(usual, _)] = Counter(numbers.values()).most_common(1)
        settings |= {key: usual, pattern: {module: each for module, each in numbers.items() if each != usual}}
    return settings


def _targets(adapted: Mapping[str, Adapted], model: TransformersModel) -> list[str]:
    """Names the modules by their last parts, as other programs expect, unless those would match more of them."""
    others = {name.rpartition(".")[0] for name in (*model.weights, *model.tied, *model.unread)} - adapted.keys()
    short = {module.rpartition(".")[2] for module in adapted}
    is_ambiguous = any(not short.isdisjoint(each.split(".")) for each in others)
    is_ambiguous |= any(name.endswith(_EXPERTS) for name in model.weights) and not short.isdisjoint(_OF_EXPERTS)
    has_hidden_pooler = "dense" in short  # Transformers gives a BERT one, even if the files have none.
    return list(adapted) if is_ambiguous or has_hidden_pooler else sorted(short)

"""The modules that sentence-transformers runs after an encoder, as its `modules.json` lists them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from holdall import ops
from holdall.base.errors import InputError, ModelError, abridged
from holdall.formats.metadata import Metadata
from holdall.formats.transformers.companions import CONFIG, ENCODER_CONFIG, MODULE_WEIGHTS, MODULES, PIPELINE_CONFIG
from holdall.io import safetensors
from holdall.ir.types import Array
from holdall.ops.tensor import Tensor

# Under the flag that older files have for each, in the order in which their vectors are joined.
POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
SENTENCE_EMBEDDING = "sentence_embedding"
# The names of the prompts that sentence-transformers looks for, in `encode_query` and `encode_document`.
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")
_LEAST_NORM = 1e-12
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": ops.tanh,
    "ReLU": ops.relu,
    "Sigmoid": ops.sigmoid,
    "GELU": ops.gelu,
}
_WAY_OUT = "give --pool to use the encoder alone"


def normalized(vectors: Tensor) -> Tensor:
    return vectors / ops.sqrt(ops.maximum(ops.sum(ops.square(vectors), -1, keepdims=True), _LEAST_NORM**2))


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array
    bias: Array | float
    activation: str

    def __call__(self, vectors: Tensor) -> Tensor:
        if (width := vectors.shape[-1]) != self.weight.shape[1]:
            raise ModelError(f"a Dense module takes {self.weight.shape[1]} numbers, but gets {width}; {_WAY_OUT}")
        return _ACTIVATIONS[self.activation](ops.linear(vectors, self.weight) + self.bias)


class Pipeline(NamedTuple):
    """How a vector for each token becomes one for the text: poolings, which are joined, and then some steps."""

    poolings: tuple[str, ...] = ("mean",)
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()


class TextSettings(NamedTuple):
    """What sentence-transformers does to a text before it is tokenized."""

    prompt: str = ""
    is_lowered: bool = False
    max_length: int | None = None


def declared_prompts(files: Metadata) -> dict[str, str]:
    prompts = files.settings(PIPELINE_CONFIG).get("prompts")
    return {name: x for name, x in prompts.items() if isinstance(x, str)} if isinstance(prompts, dict) else {}


def named_prompt(files: Metadata, names: Sequence[str]) -> str | None:
    """The first of these prompts that is not empty. It is None only if the model declares none of them."""
    declared = [prompt for prompt in map(declared_prompts(files).get, names) if prompt is not None]
    prompt = next(filter(None, declared), "" if declared else None)
    for key in (key for key in files if prompt and key.endswith(f"_Pooling/{CONFIG}")):
        if files.settings(key).get("include_prompt") is False:
            raise ModelError(f"{files.where(key)} sets include_prompt to False, which Holdall does not run")
    return prompt


def required_prompt(files: Metadata, name: str) -> str:
    if name not in (prompts := declared_prompts(files)):
        known = f"it has {abridged([*map(repr, prompts)], 8)}" if prompts else "it has none, so put yours in the texts"
        raise InputError(f"--prompt-name is {name!r}, but the model declares no such prompt; {known}")
    return named_prompt(files, [name]) or ""


def text_settings(files: Metadata) -> TextSettings:
    encoder, name = files.settings(ENCODER_CONFIG), files.settings(PIPELINE_CONFIG).get("default_prompt_name")
    prompt, length = "" if name is None else declared_prompts(files).get(str(name)), encoder.get("max_seq_length")
    if prompt is None:
        raise ModelError(f"{files.where(PIPELINE_CONFIG)} has no text for its default_prompt_name, {name!r}; add one")
    is_length = isinstance(length, int) and length > 0
    return TextSettings(prompt, bool(encoder.get("do_lower_case")), length if is_length else None)


def reranker_activation(files: Metadata) -> str | None:
    """The class of what a CrossEncoder does to its logit, such as "Sigmoid", if the files declare the model one."""
    config, whole = files.settings(CONFIG), files.settings(PIPELINE_CONFIG)
    own = config.get("sentence_transformers")
    is_declared = whole.get("model_type") == "CrossEncoder"
    paths = (
        is_declared and whole.get("activation_fn"),
        isinstance(own, dict) and own.get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
        is_declared and "Sigmoid",
    )
    return next((str(path).rpartition(".")[2] for path in paths if path), None)


def declared_pipeline(files: Metadata) -> Pipeline | None:
    if MODULES not in files:
        return None
    try:
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in json.loads(files[MODULES])]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelError(f"{files.where(MODULES)} is no list of modules; make or copy it again") from None
    kinds = [kind for kind, _ in modules if kind != "Dropout"]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise ModelError(
            f"{files.where(MODULES)} lists {', '.join(kinds) or 'nothing'}, but Holdall runs a Transformer and a "
            f"Pooling, and then only Dense and Normalize; {_WAY_OUT}"
        )
    steps: list[Callable[[Tensor], Tensor]] = [
        _dense(files, path) if kind == "Dense" else _normalize(files, path)
        for kind, path in modules
        if kind in ("Dense", "Normalize")
    ]
    return Pipeline(_poolings(files, dict(modules)["Pooling"]), tuple(steps))


def _module_file(files: Metadata, folder: str, name: str) -> str:
    if (key := f"{folder}/{name}") not in files:
        raise ModelError(f"{files.where(MODULES)} needs {key}, which is not there; fetch that too, or {_WAY_OUT}")
    return key


def _require(files: Metadata, key: str, supported: Mapping[str, Any]) -> None:
    """Refuses settings that differ from the one supported value of each."""
    for name, given in files.settings(key).items():
        if name in supported and given not in (None, supported[name]):
            raise ModelError(f"{files.where(key)} sets {name} to {given!r}, which Holdall does not run; {_WAY_OUT}")


def _poolings(files: Metadata, folder: str) -> tuple[str, ...]:
    settings = files.settings(key := _module_file(files, folder, CONFIG))
    _require(files, key, {"include_prompt": True} if text_settings(files).prompt else {})
    given = settings.get("pooling_mode") or [mode for flag, mode in POOLINGS.items() if settings.get(flag)] or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if any(mode not in POOLINGS.values() for mode in modes):
        raise ModelError(f"{files.where(key)} sets pooling_mode to {given!r}, which Holdall does not run; {_WAY_OUT}")
    return modes


_ON_THE_TEXT = dict.fromkeys(("module_input_name", "module_output_name"), SENTENCE_EMBEDDING)


def _normalize(files: Metadata, folder: str) -> Callable[[Tensor], Tensor]:
    _require(files, f"{folder}/{CONFIG}", _ON_THE_TEXT)
    return normalized


def _dense(files: Metadata, folder: str) -> Dense:
    key = _module_file(files, folder, CONFIG)
    _require(files, key, _ON_THE_TEXT | {"use_residual": False})
    activation = str(files.settings(key).get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ModelError(f"{files.where(key)} has the activation_function {activation}, which is unknown; {_WAY_OUT}")
    key = _module_file(files, folder, MODULE_WEIGHTS)
    try:
        arrays = safetensors.floats_in(files.binary(key))
        weight = arrays["linear.weight"]
        rows, _ = weight.shape
        return Dense(weight, arrays["linear.bias"].reshape(rows) if "linear.bias" in arrays else 0.0, activation)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelError(f"{files.where(key)} holds no linear layer; fetch or copy it again") from None

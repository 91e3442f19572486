"""Adapters as llama.cpp keeps them: a GGUF file with two factors for each adapted tensor, in that tensor's layout."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from holdall.base.errors import InputError, ModelError
from holdall.formats.dispatch import family_of
from holdall.formats.expert_factors import stacked_factors
from holdall.formats.gguf import MIXES
from holdall.formats.gguf.container import open_container
from holdall.formats.gguf.declaration import architecture_name
from holdall.formats.gguf.experts import band_names, in_bands
from holdall.formats.gguf.names import ARCHITECTURES
from holdall.formats.gguf.output import WIDE, Output, Tensor, value_of
from holdall.formats.gguf.reader import GgufModel
from holdall.formats.gguf.writer import tensor_names
from holdall.formats.layouts import Relayout, transposed
from holdall.formats.merging import Adapted, Adapter
from holdall.formats.metadata import TUNING_KEY, Metadata
from holdall.formats.source import Source
from holdall.formats.transformers.reader import TransformersModel
from holdall.io.atomic import require_room
from holdall.io.finite import first_not_finite
from holdall.io.payloads import elements
from holdall.ir.encodings import ENCODINGS
from holdall.ir.sizes import typical
from holdall.ir.stacks import Pieced, split
from holdall.ir.types import Array, show_shape
from holdall.ir.weights import OpenFile, Weight, Weights, ZeroWeight
from holdall.rewrite.adapters import Rows

_ALPHA, _TABLE, _OUTPUT = "adapter.lora.alpha", "token_embd.weight", "output.weight"
_UNADAPTED = ("position_embd.weight", "per_layer_model_proj.weight", "per_layer_token_embd.weight")
_WAY_OUT = "add --merge for the whole model, or name a folder for a PEFT adapter"


class _Scaled(Pieced):
    """A factor times a number. It is worked out as it is read, since those of experts are too large to hold."""

    def __init__(self, factor: Weight, gain: float) -> None:
        self.type, self._factor, self._gain = factor.type, factor, gain

    def read_into(self, target: Array, start: int = 0) -> None:
        first, skipped = divmod(start, itemsize := self.type.dtype.itemsize)
        numbers = elements(self._factor, first, len(target) // itemsize + 2) * self._gain
        target[:] = numbers.view(target.dtype)[skipped:][: len(target)]


def _is_stack(tensor: str) -> bool:
    return tensor.endswith("_exps.weight")


def _is_layer(tensor: str, weight: Weight) -> bool:
    """Whether llama.cpp would apply factors for this tensor."""
    return weight.type.rank == 2 + _is_stack(tensor) and tensor not in _UNADAPTED


class GgufAdapterWriter:
    """Writes a model's adapter, for llama.cpp's `--lora`."""

    def __init__(self, model: TransformersModel, store: Weights, files: Metadata, mix: str | None) -> None:
        name, config = architecture_name(model.architecture), model.architecture.config
        if (encoding := MIXES[mix] if mix else WIDE) not in (WIDE, *ENCODINGS):
            raise InputError(f"--quantize {mix} is for a whole model, and not an adapter; add --merge, or leave it out")
        relaid, in_files = Relayout(config, config.layout, ARCHITECTURES[name].layout), {*model.stored.tensors.values()}
        adapted, bases = dict[str, Adapted](), dict[str, Weight]()
        for own, tensor in tensor_names(model).items():
            bases[tensor] = weight.base if isinstance(weight := store[own], Adapted) else weight
            if bases[tensor] not in in_files:
                raise InputError(f"an adapter for llama.cpp holds only factors, but {own!r} has changed; {_WAY_OUT}")
            if isinstance(weight := relaid(own, weight), Adapted):
                adapted[tensor] = weight
        is_tied = bases.get(_OUTPUT, bases[_TABLE]) is bases[_TABLE]
        for tensor, weight in adapted.items():
            if not _is_layer(tensor, weight) or (is_tied and tensor in (_TABLE, _OUTPUT)):
                raise InputError(f"llama.cpp cannot put an adapter on this model's {tensor}; {_WAY_OUT}")
        alpha = next(iter(adapted.values())).alpha or 1.0
        values: dict[str, str | float] = {"general.architecture": name, "general.type": "adapter"}
        values |= {"adapter.type": "lora", _ALPHA: alpha}
        values |= {key: files[key] for key in files if key == TUNING_KEY}
        tensors, in_file = dict[str, Tensor](), model.container.tensors if isinstance(model, GgufModel) else {}
        for tensor, weight in adapted.items():
            a, b = (weight.left, transposed(weight.right)) if tensor == _TABLE else (weight.right, weight.left)
            if weight.alpha != alpha:  # The file has one for all its tensors.
                b = _Scaled(b, weight.alpha / alpha)
            names = [tensor] if tensor in in_file else band_names(tensor)
            for own, band in zip(names, in_bands(b, len(names)), strict=True):
                tensors |= {f"{own}.lora_a": Tensor(a, encoding), f"{own}.lora_b": Tensor(band, encoding)}
        self._output = Output({key: value_of(each) for key, each in values.items()}, tensors)
        self.nbytes, self.held_bytes = self._output.nbytes, 0

    def check(self, path: str) -> None:
        require_room(path, self.nbytes)

    def write(self, path: str) -> None:
        self._output.write(path)


class GgufAdapter:
    """An adapter's file, opened. Its tensors stay on disk."""

    def __init__(self, file: OpenFile) -> None:
        self._container = container = open_container(file)
        self._path, values = file.path, container.values
        if values.get("general.type") != "adapter" or values.get("adapter.type") != "lora":
            raise ModelError(f"{file.path!r} is no LoRA adapter; name one that Holdall or llama.cpp's converter wrote")
        if "adapter.alora.invocation_tokens" in values:
            raise ModelError(f"{file.path!r} applies only after certain tokens (aLoRA), which Holdall lacks")
        self._alpha = values.get(_ALPHA, 0)
        if not isinstance(self._alpha, int | float) or not math.isfinite(self._alpha):
            self._damaged(f"has {self._alpha!r:.60} for {_ALPHA}")
        self._factors: dict[str, dict[str, Weight]] = {}
        for key, weight in container.tensors.items():
            tensor, found, letter = key.rpartition(".lora_")
            if not found or letter not in ("a", "b") or weight.type.rank != 2 + _is_stack(tensor):
                self._damaged(f"has {key[:200]!r}, which is no factor")
            self._factors.setdefault(tensor, {})[letter] = weight
        if not self._factors or any(len(pair) < 2 for pair in self._factors.values()):
            self._damaged("lacks a lora_a or a lora_b")
        if spoilt := first_not_finite(container.tensors, {}):
            self._damaged(f"has NaN or infinite numbers in {spoilt[:200]!r}")

    def _damaged(self, problem: str) -> NoReturn:
        raise ModelError(f"{self._path!r} {problem}; fetch, copy or train the adapter again")

    def _misfit(self, problem: str) -> NoReturn:
        raise ModelError(f"the adapter {self._path!r} does not fit this model: {problem}; name the one that it is for")

    def added_to(self, source: Source, store: Weights, files: Metadata) -> tuple[Source, Weights, Metadata, Adapter]:
        """A model's parts with this adapter."""
        values, model = self._container.values, family_of(source)
        try:
            name = model and architecture_name(model.architecture)
        except InputError:
            name = None
        if not model or not name:
            self._misfit("that is no language model in GGUF or safetensors")
        if name != values.get("general.architecture"):
            self._misfit(f"it is for a {str(values.get('general.architecture'))[:80]}, and the model is a {name}")
        config, layout = model.architecture.config, ARCHITECTURES[name].layout
        there, back = Relayout(config, config.layout, layout), Relayout(config, layout, config.layout)
        names, adapted = {tensor: own for own, tensor in tensor_names(model).items()}, {}
        factors = dict(self._factors)
        for tensor, stack in names.items():
            bands = [tensor] if tensor in factors else band_names(tensor)
            if _is_stack(tensor) and factors.keys() & bands:
                adapted[stack] = self._on_experts(store[stack], {band: factors.pop(band, None) for band in bands})
        for tensor, pair in factors.items():
            own = names.get(tensor)
            if not own or not _is_layer(tensor, store[own]) or own in model.tied.values():
                self._misfit(f"the model has no linear layer or untied embedding {tensor[:200]!r}")
            moved = back(own, self._with_factors(tensor, there(own, store[own]), pair["a"], pair["b"]))
            assert isinstance(moved, Adapted)
            adapted[own] = Adapted(store[own], moved.left, moved.right, moved.scale, moved.rows)
        files = files.changed({TUNING_KEY: values[TUNING_KEY]} if isinstance(values.get(TUNING_KEY), str) else {})
        return replace(source, files=(*source.files, *self._container.files)), {**store, **adapted}, files, Adapter()

    def _on_experts(self, stack: Weight, bands: Mapping[str, Mapping[str, Weight] | None]) -> Adapted:
        """A stack with the factors of its bands. One that has none adds nothing."""
        (count, outputs, inputs), given = map(typical, stack.type.shape), next(filter(None, bands.values()))
        rank, pairs = typical(given["a"].type.shape[1]), []
        for tensor, pair in bands.items():
            a, b = (pair["a"], pair["b"]) if pair else (given["a"], ZeroWeight(given["b"].type))
            if (a.type.shape, b.type.shape) != ((count, rank, inputs), (count, outputs // len(bands), rank)):
                found = " and ".join(show_shape(each.type.shape) for each in (a, b))
                self._misfit(f"its factors for {tensor!r} are {found}, unsuited to {show_shape(stack.type.shape)}")
            pairs.append(zip(split(a, count), split(b, count), strict=True))
        right, left = stacked_factors([pair for expert in zip(*pairs, strict=True) for pair in expert], count)
        return Adapted(stack, left, right, self._alpha / rank if self._alpha else 1, Rows.EXPERTS)

    def _with_factors(self, tensor: str, base: Weight, a: Weight, b: Weight) -> Adapted:
        left, right, rows = (a, transposed(b), Rows.TOKENS) if tensor == _TABLE else (b, a, Rows.OUTPUTS)
        (height, rank), (other_rank, width) = left.type.shape, right.type.shape
        if (height, width) != base.type.shape or rank != other_rank:
            found = " and ".join(show_shape(each.type.shape) for each in (a, b))
            self._misfit(f"its factors for {tensor!r} are {found}, but that is {show_shape(base.type.shape)}")
        return Adapted(base, left, right, self._alpha / typical(rank) if self._alpha else 1, rows)

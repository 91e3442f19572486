"""Puts a PEFT adapter on a model. Its tensors stay on disk, and one that does not fit is refused before any work."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from holdall.base.errors import ModelError
from holdall.formats.dispatch import family_of
from holdall.formats.layouts import Relayout, transposed
from holdall.formats.merging import Adapted, Adapter
from holdall.formats.metadata import TUNING_KEY, Metadata
from holdall.formats.peft import ADAPTER_WEIGHTS, PREFIX, SETTINGS_KEY, TASK_TYPES, TUNED_SETTINGS
from holdall.formats.peft.base_check import BASE_KEY, base_checksum
from holdall.formats.peft.config import AdapterConfig
from holdall.formats.peft.experts import adapted_stacks, is_of_experts
from holdall.formats.source import Source
from holdall.formats.transformers import companions
from holdall.formats.transformers.companions import CONFIG
from holdall.formats.transformers.shards import notes_of, tensors_of
from holdall.io.finite import first_not_finite
from holdall.io.payloads import is_filled_with
from holdall.ir.sizes import product, typical
from holdall.ir.stacks import reshaped
from holdall.ir.types import show_shape
from holdall.ir.weights import Weight, Weights, open_model_file
from holdall.models.config import Config
from holdall.models.names import FEATURES, SEQUENCES, TAGS
from holdall.models.net import weight_dtype
from holdall.rewrite.adapters import Rows, adaptable

if TYPE_CHECKING:
    from holdall.formats.transformers.reader import TransformersModel

_FACTOR = r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))"
_CLASS_LAYERS = ("classifier.out_proj.weight", "classifier.weight", "classifier.1.weight", "score.weight")
_TABLES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "tok_embeddings.weight")


class PeftAdapter:
    """An adapter's folder, opened.

    Attributes:
        factors: For each adapted module, its tensors "A" and "B".
        whole: The weights that take the place of the base's own, by their names in its `state_dict`.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.config = folder, AdapterConfig(folder)
        path = os.path.join(folder, ADAPTER_WEIGHTS)
        if not os.path.lexists(path) and os.path.exists(os.path.join(folder, "adapter_model.bin")):
            raise ModelError(
                f"{folder!r} has its weights in a .bin file, which is pickled and never read; "
                f"write {ADAPTER_WEIGHTS} with PEFT's `save_pretrained`"
            )
        self.files = open_model_file(self.config.path), open_model_file(path)
        tensors, self._notes = tensors_of(self.files[1]), Metadata(notes_of(self.files[1]))
        self.factors: dict[str, dict[str, Weight]] = {}
        self.whole: dict[str, Weight] = {}
        self._own_starts: dict[str, str] = {}  # How the config's names start, where the model's start otherwise.
        self._stored_name: Callable[[str], str] = str  # For a config that has the names of the base's files.
        for key, weight in tensors.items():
            name = key.removeprefix(PREFIX)
            if weight.type.dtype != weight_dtype(name):
                self._damaged(f"stores {key[:200]!r} as {weight.type.dtype}")
            if factor := re.fullmatch(_FACTOR, name):
                self.factors.setdefault(factor[1], {})[factor[2] or factor[3]] = weight
            else:
                self.whole[name.replace(".base_layer.", ".")] = weight
        if not self.factors:
            self._damaged("has no lora_A or lora_B tensors")
        if halved := next((module for module, pair in self.factors.items() if len(pair) < 2), None):
            self._damaged(f"has only one of the two factors of {halved[:200]!r}")
        if spoilt := first_not_finite(tensors, {}):
            self._damaged(f"has NaN or infinite numbers in {spoilt[:200]!r}")

    def _damaged(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.files[1].path!r} {problem}; fetch, copy or train the adapter again")

    def _misfit(self, problem: str) -> NoReturn:
        base = self.config["base_model_name_or_path"]
        way_out = f"it was made for {base[:200]!r}" if base else "name the model that it was made for"
        raise ModelError(f"the adapter {self.folder!r} does not fit this model: {problem}; {way_out}")

    def require_own_base(self, source: Source) -> None:
        """Refuses a model that has replaced the one that the adapter was made on, under the same name."""
        own, recorded = family_of(source), self._notes.get(BASE_KEY)
        if recorded and not (own and base_checksum(own.files) == recorded):
            base = self.config["base_model_name_or_path"]
            raise ModelError(
                f"{base[:200]!r} has changed since the adapter {self.folder!r} was made on it; "
                f"name the model that you mean, and add --adapter {self.folder}"
            )

    def added_to(self, source: Source, store: Weights, files: Metadata) -> tuple[Source, Weights, Metadata, Adapter]:
        """A model's parts with this adapter. A family's model gets the head, and the tables, that it was made for."""
        before, settings = files.settings(CONFIG), self._settings(files)
        if own := family_of(source):
            self._take_layout(own.architecture.config)
            fitted = self._fitted(own, settings)
            if fitted.architecture.task != own.architecture.task:
                settings = json.loads(fitted.declared_in(settings))
                has_no_head = fitted.architecture.task == FEATURES
                stale = [x for x in files if x == TUNING_KEY or (companions.is_of_pipeline(x) and not has_no_head)]
                files = files.changed({}, stale)
            source, store = replace(fitted.loaded().source, revision=source.revision), fitted.weights
        for name, weight in self.whole.items():
            self._require_shape(name, weight, store)
        store = {**store, **self.whole}
        store |= self._adapted(source, store)
        if tokenizer := companions.tokenizer_in(self.folder):
            files = files.changed(tokenizer, dropped=companions.TOKENIZER_NAMES)
        if pipeline := companions.pipeline_in(self.folder):
            files = files.changed(pipeline, dropped=[*filter(companions.is_of_pipeline, files)])
        files = files.changed({key: self._notes[key] for key in self._notes if key == TUNING_KEY})
        files = files if settings == before else files.changed({CONFIG: json.dumps(settings, indent=2)})
        trained = (x for x in self.whole if self.config.saves(x.rpartition(".")[0]) or x.endswith(".bias"))
        adapter = Adapter(tuple(trained), float(self.config["lora_dropout"]))
        return replace(source, files=(*source.files, *self.files)), store, files, adapter

    def _take_layout(self, config: Config) -> None:
        """Lays out the tensors as a model that came as GGUF has its own. Factors go as their layer's weight does."""
        relaid = Relayout(config, (), config.layout)
        self.whole = {name: relaid(name, each) for name, each in self.whole.items()}
        for module, pair in self.factors.items():
            pair["B"], pair["A"] = relaid.factors(f"{module}.weight", pair["B"], pair["A"])

    def _settings(self, files: Metadata) -> dict[str, Any]:
        """The base's config.json, with the classes that the adapter's folder or its tensors tell of."""
        told = companions.with_companions({}, self.folder).settings(CONFIG) | self._notes.settings(SETTINGS_KEY)
        settings = files.settings(CONFIG) | {key: told[key] for key in TUNED_SETTINGS if key in told}
        layer = next((self.whole[name] for name in _CLASS_LAYERS if name in self.whole), None)
        if layer and layer.type.rank == 2:
            count, names = typical(layer.type.shape[0]), settings.get("id2label")
            if not isinstance(names, dict) or len(names) != count:
                settings["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
                settings["label2id"] = {f"LABEL_{number}": number for number in range(count)}
            settings.pop("num_labels", None)
        return settings

    def _fitted(self, own: TransformersModel, settings: dict[str, Any]) -> TransformersModel:
        """A family's model as PEFT had it: for the adapter's task, and with tied weights apart if it treats them so."""
        family, task, _ = own.architecture
        for old, new in family.renamed.items():
            if any(x.startswith(old) for x in self.factors) and not any(x.startswith(new) for x in self.factors):
                self._own_starts[new] = old
        if all(family.stored_name(family.own_name(module)) == module for module in self.factors):
            self._stored_name = family.stored_name
        self.factors = {family.own_name(module): pair for module, pair in self.factors.items()}
        self.whole = {family.own_name(name): each for name, each in self.whole.items()}
        by_class = {family.class_name(each): each for each in family.heads}
        declared = str(self.config["auto_mapping"].get("base_model_class"))
        task = TASK_TYPES.get(self.config["task_type"]) or by_class.get(declared, task)
        if task not in family.heads:
            self._misfit(f"it is for {task}, and a {family.name} has no head for that")
        apart = {}
        for further, first in own.tied.items() if task == own.architecture.task else ():
            modules = {name: name.rpartition(".")[0] for name in (further, first)}
            shared = (self.whole[x] for x in modules if x in self.whole and not self.config.saves(modules[x]))
            weight = next(shared, own.weights[first])  # PEFT loads those into the one tensor that the two share.
            if any(x in self.factors or self.config.saves(x) for x in modules.values()):
                settings["tie_word_embeddings"], apart[further] = False, weight
            else:
                self.whole.pop(further, None)
                del modules[further]
            if weight is not own.weights[first]:
                self.whole = {**dict.fromkeys(modules, weight), **self.whole}
        self._take_vocabulary(own, settings)
        for name in self.whole.keys() & own.weights.keys():
            if name not in own.head and not name.endswith(_TABLES):
                self._require_shape(name, self.whole[name], own.weights)
        if task in (SEQUENCES, TAGS) and task != own.architecture.task and not self.whole.keys() & _CLASS_LAYERS:
            self._misfit(f"it is for {task}, but neither it nor the model has a head for that")
        try:
            return own.with_weights(task, settings, apart | self.whole)
        except ModelError as error:
            self._misfit(str(error).rpartition(";")[0])

    def _take_vocabulary(self, own: TransformersModel, settings: dict[str, Any]) -> None:
        """Follows an adapter that brings a table with more tokens, as those for a new chat template do."""
        section = own.architecture.family.section
        for name, weight in self.whole.items():
            if name.endswith(_TABLES) and weight.type.rank == 2:
                rows = {"vocab_size": weight.type.shape[0]}
                settings |= {section: {**settings[section], **rows}} if section else rows

    def _require_shape(self, name: str, weight: Weight, store: Weights) -> None:
        if name not in store:
            self._misfit(f"the model has no {name[:200]!r}")
        if weight.type != store[name].type:
            self._misfit(f"{name!r} is {weight.type} in the adapter, and {store[name].type} in the model")

    def _adapted(self, source: Source, store: Weights) -> dict[str, Weight]:
        layers, own = adaptable(source.graph), family_of(source)
        tied = source.original.tied_names() if source.original else {}
        stacks = {name: store[name] for name, rows in layers.items() if Rows.EXPERTS in rows}
        of_experts = {module: pair for module, pair in self.factors.items() if stacks and is_of_experts(module)}
        adapted = adapted_stacks(of_experts, stacks, self._rank_and_scale, self._misfit)
        for module, pair in (each for each in self.factors.items() if each[0] not in of_experts):
            name = f"{module}.weight"
            if name not in source.graph.parameters and own and own.unread and is_filled_with(pair["B"], 0):
                continue  # It is on a part that text does not reach, such as a vision tower, and learned nothing.
            if any(name in (first, *others) for first, others in tied.items() if others):
                self._misfit(f"{name!r} is tied to another weight, which only a model in safetensors can undo")
            if len({*layers.get(name, ())}) != 1:
                self._misfit(f"the model has no linear layer, convolution or embedding {module[:200]!r}")
            if self.config.targets(self._in_config(module)) is False:
                self._damaged(f"has factors for {module!r}, which its config does not target")
            adapted[name] = self._with_factors(module, store[name], layers[name][0])
        for name in layers:
            module = name.removesuffix(".weight")
            if name not in adapted and name != module and self.config.targets(self._in_config(module)):
                self._misfit(f"its config targets {module!r}, but it has no factors for that")
        return adapted

    def _in_config(self, module: str) -> str:
        starts, module = self._own_starts.items(), self._stored_name(module)
        return next((old + module.removeprefix(new) for new, old in starts if module.startswith(new)), module)

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        return self.config.rank(own := self._in_config(module)), self.config.scale(own)

    def _with_factors(self, module: str, base: Weight, rows: Rows) -> Adapted:
        (a, b), (rank, scale) = map(self.factors[module].__getitem__, "AB"), self._rank_and_scale(module)
        shape = base.type.shape[0], product(base.type.shape[1:])
        outputs, inputs = shape if rows == Rows.OUTPUTS else shape[::-1]
        found = " and ".join(show_shape(each.type.shape) for each in (a, b))
        if base.type.rank > 2 and a.type.shape[1:] == base.type.shape[1:]:  # A convolution's are convolutions too.
            a, b = (reshaped(x, (*x.type.shape[:1], product(x.type.shape[1:]))) for x in (a, b))
        if a.type.shape[1:] != (inputs,) or b.type.shape[:-1] != (outputs,):
            self._misfit(f"its factors for {module!r} are {found}, but that layer maps {inputs} numbers to {outputs}")
        if (a.type.shape[0], b.type.shape[1]) != (rank, rank):
            self._damaged(f"has factors of {found} for {module!r}, but its config gives that a rank of {rank}")
        left, right = (b, a) if rows == Rows.OUTPUTS else (transposed(a), transposed(b))
        return Adapted(base, left, right, scale, rows)

"""Writes a family's whole model as a GGUF file that llama.cpp runs."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from holdall.base.errors import InputError, ModelError
from holdall.formats.gguf import MIXES
from holdall.formats.gguf.container import USUAL_ALIGNMENT, Container
from holdall.formats.gguf.declaration import Declaration, architecture_name
from holdall.formats.gguf.experts import band_names, in_bands
from holdall.formats.gguf.mixes import FILE_TYPES, encoding_in, is_always_wide
from holdall.formats.gguf.names import ARCHITECTURES
from holdall.formats.gguf.output import WIDE, Output, Tensor, encoding_of, value_of
from holdall.formats.gguf.reader import GgufModel
from holdall.formats.gguf.recurrent import as_written
from holdall.formats.gguf.tokenizer_export import TEMPLATE_KEY, ExportedTokenizer, template_values
from holdall.formats.layouts import Relayout
from holdall.formats.merging import Merged
from holdall.formats.metadata import TUNING_KEY, Metadata
from holdall.formats.transformers import companions
from holdall.formats.transformers.reader import TransformersModel
from holdall.formats.transformers.rounding import MOST_LOST, lost_share
from holdall.io.atomic import require_room
from holdall.io.folders import Content
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import ENCODINGS, FLOAT16
from holdall.ir.weights import CHUNK_BYTES, HeldWeight, OpenFile, Weight, Weights

_QUANTIZATION_VERSION = 2
_CHUNKS_BYTES, _TOKEN_BYTES = 4 * CHUNK_BYTES, 64  # The second is for the arrays that hold a vocabulary.
_STRIPPING_NAME = "(?i)phi-?3"  # In a model that is so named, llama.cpp drops the spaces after special tokens.


def tensor_names(model: TransformersModel) -> dict[str, str]:
    """GGUF's name for each of a model's weights."""
    spelling, body = ARCHITECTURES[architecture_name(model.architecture)], model.architecture.family.base
    plain = {name: name.replace(body, body.partition(".")[0], 1) for name in model.weights}
    return {name: str(spelling.tensor_name(each)) for name, each in plain.items()}


class GgufWriter:
    """Writes a GGUF model. The encodings of trained weights are settled only in `write`, which has to read those.

    Attributes:
        notes: After `write`, what the user should hear of it.
        held_bytes: The memory that preparing and writing it take.
    """

    def __init__(self, model: TransformersModel, store: Weights, files: Metadata, name: str, mix: str | None) -> None:
        self._model, self._mix, self._architecture = model, mix, architecture_name(model.architecture)
        self._container = model.container if isinstance(model, GgufModel) else None
        self._values: dict[str, Content] = {}
        self._weights: dict[str, Weight] = {}
        self._before: dict[str, Weight] = {}  # Of those that have changed.
        self._own: dict[str, str] = {}  # The encodings in the model's files.
        self._remarks, self.notes, self.held_bytes = list[str](), list[str](), _CHUNKS_BYTES
        if isinstance(model, GgufModel):
            self._copy(model, files)
            self._take_weights(store, query_gain=1)
        else:
            self._take_weights(store, self._declare(files, name).query_gain)
        self._values |= {key: value_of(files[key]) for key in files if key == TUNING_KEY}

    def _declare(self, files: Metadata, name: str) -> Declaration:
        declared, architecture = Declaration(self._model.architecture), self._architecture
        general = {"architecture": architecture, "type": "model"}
        self._values |= {f"general.{key}": value_of(each) for key, each in general.items()}
        self._values |= {f"{architecture}.{key}": value_of(each) for key, each in declared.values.items()}
        self._weights |= declared.tensors
        self._remarks += declared.notes + ["it has the text part alone"] * bool(self._model.architecture.family.section)
        self._add_tokenizer(files, name)
        return declared

    def _add_tokenizer(self, files: Metadata, name: str) -> None:
        beside = os.path.join(os.path.dirname(self._model.files[0].path), companions.SENTENCEPIECE)
        if companions.TOKENIZER not in files and (companions.has_tokenizer(files) or os.path.isfile(beside)):
            raise InputError("GGUF needs the tokenizer as a tokenizer.json; write one with `save_pretrained`")
        tokenizer = ExportedTokenizer(files, rows := self._model.architecture.config.count("vocab_size"))
        self.held_bytes += rows * _TOKEN_BYTES
        if tokenizer.strips_as_phi3 != bool(re.search(_STRIPPING_NAME, name)):
            name = f"{name} (Phi-3)" if tokenizer.strips_as_phi3 else re.sub("(?i)(phi)-?3", r"\1 3", name)
        self._values |= {"general.name": value_of(name.encode(errors="replace").decode()), **tokenizer.values}
        self._remarks += tokenizer.notes

    def _copy(self, model: GgufModel, files: Metadata) -> None:
        """Takes all the values and tensors of the model's own file, but for a tokenizer that has been replaced."""
        container, own, config = model.container, model.metadata_in_file, model.architecture.config
        self._weights |= container.tensors
        self._values |= {key: _copied(container, key) for key in container.values if not key.startswith("split.")}
        has_grown = config.count("vocab_size") != container.tensors["token_embd.weight"].type.shape[0]
        if has_grown or not _are_same(files, own, companions.TOKENIZER):
            self._values = {key: each for key, each in self._values.items() if not key.startswith("tokenizer.")}
            self._values[f"{self._architecture}.vocab_size"] = value_of(config.count("vocab_size"))
            self._add_tokenizer(files, str(container.values.get("general.name", self._architecture)))
        elif not all(_are_same(files, own, key) for key in (companions.CHAT_TEMPLATE, companions.TOOL_TEMPLATE)):
            kept = {key: each for key, each in self._values.items() if not key.startswith(TEMPLATE_KEY)}
            self._values = kept | template_values(files)

    def _take_weights(self, store: Weights, query_gain: float) -> None:
        model, spelling = self._model, ARCHITECTURES[self._architecture]
        relaid = Relayout(model.architecture.config, model.architecture.config.layout, spelling.layout)
        places = model.places_in_files()
        for name, tensor in tensor_names(model).items():
            weight = store[name]
            base = weight.base if isinstance(weight, Merged) else weight
            before = model.stored.tensors[places[name]] if name in places else base
            tensors = [tensor] if tensor in self._weights else band_names(tensor)
            if weight is before and tensors[0] in self._weights:
                continue
            olds = in_bands(relaid(name, before), len(tensors))
            news = in_bands(as_written(name, relaid(name, weight)), len(tensors))
            for own, old, new, had in zip(tensors, olds, news, in_bands(before, len(tensors)), strict=True):
                self._weights[own], self._own[own] = new, WIDE if is_always_wide(own, new) else encoding_of(had)
                if weight is not before and not spelling.offset_of(name):
                    self._before[own] = old if before.type == weight.type else new
            if spelling.offset_of(name):
                gain = query_gain if tensor.endswith("q_norm.weight") else 1
                self._weights[tensor] = HeldWeight((weight.array() + spelling.norm_offset) * gain)

    def _learned(self) -> list[str]:
        """The tensors that have changed, and whose own encodings would round them."""
        return [name for name in self._before if self._own[name] not in (WIDE, encoding_of(self._weights[name]))]

    def _output(self, for_learned: str = WIDE) -> Output:
        encodings = {name: self._own.get(name, encoding_of(each)) for name, each in self._weights.items()}
        encodings |= dict.fromkeys(self._learned(), for_learned)
        if self._mix:
            depth = sum(name.endswith(".attn_norm.weight") for name in encodings)
            last = "output.weight" if "output.weight" in encodings else "token_embd.weight"
            encodings = {x: encoding_in(self._mix, x, each, depth, last) for x, each in self._weights.items()}
        tensors = {x: Tensor(each, encodings[x], self._key(x, encodings[x])) for x, each in self._weights.items()}
        sizes = Counter[str]()
        for each in tensors.values():
            sizes[each.encoding] += each.weight.nbytes
        usual, values = MIXES[self._mix] if self._mix else max(sizes, key=sizes.__getitem__), dict(self._values)
        if self._mix or not self._container or (self._learned() and usual not in BLOCKS):
            values["general.file_type"] = value_of(FILE_TYPES[usual])
        if usual in BLOCKS and self._mix:
            values["general.quantization_version"] = value_of(_QUANTIZATION_VERSION)
        alignment = self._container.values.get("general.alignment") if self._container else None
        return Output(values, tensors, alignment or USUAL_ALIGNMENT)

    def _key(self, name: str, encoding: str) -> int | None:
        """A key for rounding at random, where a grid with at least as many bits would find the old values again."""
        had = self._own[name] if name in self._before else WIDE
        is_on_a_grid = had in BLOCKS and encoding in BLOCKS and int(had[1]) <= int(encoding[1])
        return zlib.crc32(name.encode()) << 31 if is_on_a_grid else None

    def _lost_in(self, encoding: str) -> float:
        return lost_share((self._before[name], self._weights[name], encoding) for name in self._learned())

    @property
    def nbytes(self) -> int:
        """The most that the file may take."""
        return self._output().nbytes

    def check(self, path: str) -> None:
        require_room(path, self.nbytes)

    def write(self, path: str) -> None:
        remarks, encoding = [*self._remarks], WIDE
        had = [*dict.fromkeys(self._own[name] for name in self._learned())]
        if had and not self._mix:
            choices = dict.fromkeys([had[0] if had[0] in ENCODINGS else FLOAT16, FLOAT16])
            encoding = next((each for each in choices if self._lost_in(each) <= MOST_LOST), WIDE)
            if [encoding] != had:
                remarks.append(
                    f"its trained weights are in {encoding}, since rounding to their own {had[0]} would lose too much "
                    "of what they learned; --quantize makes it smaller"
                )
        elif had and (asked := MIXES[str(self._mix)]) in ENCODINGS and (lost := self._lost_in(asked)) > MOST_LOST:
            remarks.append(f"rounding to {asked} adds errors of {lost:.0%} of what the training changed")
        self._output(encoding).write(path)
        self.notes = [f"{path}: {each}" for each in remarks]


def _copied(container: Container, key: str) -> Content:
    start, end = container.spans[key]
    return Content(end - start, partial(_stretch, container.files[0], start, end))


def _stretch(file: OpenFile, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, CHUNK_BYTES):
        raw = np.empty(min(CHUNK_BYTES, end - offset), np.uint8)
        file.read_into(raw, offset)
        yield raw.tobytes()


def _are_same(files: Metadata, own: Metadata, key: str) -> bool:
    """Whether an entry is the file's own, or the copy of that which an adapter's folder brings back."""
    if files.entries().get(key) is own.entries().get(key):
        return True
    try:
        return key in files and key in own and files.encoded(key) == own[key].encode()
    except ModelError:
        return False

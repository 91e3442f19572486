"""The small files that go with a model: its tokenizer, its preprocessor and its configuration.

They are found in a model's folder, and a saved model holds them in its metadata. Either way they are looked up in
`Model.metadata`, under the names that Transformers and sentence-transformers give them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from holdall.formats.metadata import Metadata

CONFIG, GENERATION_CONFIG, PREPROCESSOR = "config.json", "generation_config.json", "preprocessor_config.json"
TOKENIZER, WORD_LIST, VOCABULARY, MERGES = "tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
CHAT_TEMPLATE, PROCESSOR = "chat_template.jinja", "processor_config.json"
ADDED_TOKENS, TOOL_TEMPLATE = "added_tokens.json", "additional_chat_templates/tool_use.jinja"
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
MODULES, MODULE_WEIGHTS = "modules.json", WEIGHTS
ENCODER_CONFIG, PIPELINE_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"

_TOKENIZER_FORMS = ((TOKENIZER,), (WORD_LIST,), (VOCABULARY, MERGES))  # The best first.
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, ADDED_TOKENS, TOOL_TEMPLATE)
TOKENIZER_NAMES = (TOKENIZER, WORD_LIST, VOCABULARY, MERGES, *TOKENIZER_SETTINGS)
SENTENCEPIECE = "tokenizer.model"  # Holdall never reads it, but passes it on to the programs that need it.
_OTHER_FORMS = (WORD_LIST, VOCABULARY, MERGES, SENTENCEPIECE)
_PIPELINE_NAMES = (MODULES, ENCODER_CONFIG, PIPELINE_CONFIG)
NAMES = (CONFIG, GENERATION_CONFIG, PREPROCESSOR, PROCESSOR, *TOKENIZER_NAMES, *_PIPELINE_NAMES)
_MODULE_FILE = r"[0-9]+_(?:(?:Pooling|Dense|Normalize)/config\.json|Dense/model\.safetensors)"

_CONFIG_MARKS = ("model_type", "architectures", "id2label")
_MOST_CONFIG_BYTES = 8 << 20


def is_companion(path: str) -> bool:
    """Whether the file at this path, from a model's folder, says something about the model."""
    return path in (*NAMES, SENTENCEPIECE) or is_of_pipeline(path)


def is_of_pipeline(path: str) -> bool:
    """Whether a file is one of those by which sentence-transformers makes an encoder's vectors into a text's."""
    return path in _PIPELINE_NAMES or bool(re.fullmatch(_MODULE_FILE, path))


def pipeline_in(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """The files of sentence-transformers in a folder, or none."""
    root = Path(folder).absolute()
    if not _holds(root / MODULES, lambda found: "sentence_transformers" in json.dumps(found)):
        return {}
    paths = (*(root / name for name in _PIPELINE_NAMES), *sorted(root.glob("[0-9]*_*/*")))
    return {key: path for path in paths if is_of_pipeline(key := path.relative_to(root).as_posix()) and path.is_file()}


def has_tokenizer(entries: Iterable[str]) -> bool:
    return any(set(form) <= set(entries) for form in _TOKENIZER_FORMS)


def tokenizer_in(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """The files of one tokenizer, or none. Those of two places are never mixed."""
    present = {name: Path(folder, name).absolute() for name in TOKENIZER_NAMES if os.path.isfile(Path(folder, name))}
    form = next((each for each in _TOKENIZER_FORMS if set(each) <= set(present)), ())
    return {name: present[name] for name in (*form, *TOKENIZER_SETTINGS) if form and name in present}


def other_tokenizer_forms(files: Metadata) -> dict[str, Path]:
    """The further forms of a model's tokenizer that lie beside its tokenizer.json, which is the one that is read."""
    beside = (path.with_name(name) for path in files.paths if path.name == TOKENIZER for name in _OTHER_FORMS)
    return {path.name: path for path in beside if path.is_file()}


def with_companions(own: Mapping[str, str], *folders: str | os.PathLike[str]) -> Metadata:
    """A model's own metadata, and what it lacks from the first of the folders that has it."""
    entries = Metadata(own).entries()
    for folder in folders:
        if not has_tokenizer(entries):
            entries.update(tokenizer_in(folder))
        if MODULES not in entries:
            entries.update(pipeline_in(folder))
        for name in (CONFIG, GENERATION_CONFIG, PREPROCESSOR, PROCESSOR):
            path = Path(folder, name).absolute()
            if name == PROCESSOR and PREPROCESSOR in own:  # Its settings for pictures would win over the model's own.
                continue
            if name not in entries and os.path.isfile(path) and (name != CONFIG or _describes_a_model(path)):
                entries[name] = path
    return Metadata(entries)


def _describes_a_model(path: Path) -> bool:
    return _holds(path, lambda found: isinstance(found, dict) and any(mark in found for mark in _CONFIG_MARKS))


def _holds(path: Path, is_expected: Callable[[Any], bool]) -> bool:
    """Whether a JSON file is a model's. Any program may have a config.json, and its passwords must not be copied."""
    try:
        return path.stat().st_size <= _MOST_CONFIG_BYTES and is_expected(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError):
        return False

"""The small files that go with a model: its tokenizer, its preprocessor and its configuration.

They are found beside a model or one folder above it, and a saved model holds them in its metadata. Either way they
are looked up in `Model.metadata`, under the names that Transformers gives them.
"""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from holdall.errors import ModelError

CONFIG, GENERATION_CONFIG, PREPROCESSOR = "config.json", "generation_config.json", "preprocessor_config.json"
TOKENIZER, WORD_LIST, VOCABULARY, MERGES = "tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
CHAT_TEMPLATE, PROCESSOR = "chat_template.jinja", "processor_config.json"

_TOKENIZER_FORMS = ((TOKENIZER,), (WORD_LIST,), (VOCABULARY, MERGES))  # The best first.
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE)
TOKENIZER_NAMES = (TOKENIZER, WORD_LIST, VOCABULARY, MERGES, *TOKENIZER_SETTINGS)
NAMES = (CONFIG, GENERATION_CONFIG, PREPROCESSOR, PROCESSOR, *TOKENIZER_NAMES)

_CONFIG_MARKS = ("model_type", "architectures", "id2label")
_MOST_CONFIG_BYTES = 8 << 20


class Metadata(Mapping[str, str]):
    """Texts, and files that are read only when they are asked for, since a tokenizer's takes megabytes."""

    def __init__(self, entries: Mapping[str, str | Path]) -> None:
        self._entries: dict[str, str | Path] = dict(entries._entries if isinstance(entries, Metadata) else entries)

    def __getitem__(self, key: str) -> str:
        entry = self._entries[key]
        try:
            return entry if isinstance(entry, str) else self.encoded(key).decode()
        except UnicodeError:
            raise ModelError(f"{self.where(key)} is not UTF-8 text; make or copy it again") from None

    def encoded(self, key: str) -> bytes:
        """As UTF-8, which may take a quarter of the memory of the text."""
        entry = self._entries[key]
        try:
            raw = entry.encode() if isinstance(entry, str) else entry.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {self.where(key)}: {error.strerror}") from None
        return raw.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def where(self, key: str) -> str:
        entry = self._entries[key]
        return f"the model's own {key}" if isinstance(entry, str) else repr(str(entry))

    def settings(self, key: str) -> dict[str, Any]:
        """The JSON object under a key, which is empty if there is no such key."""
        try:
            found = json.loads(self.get(key, "{}"))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.where(key)} is damaged ({error}); make or copy it again") from None
        if not isinstance(found, dict):
            raise ModelError(f"{self.where(key)} holds no JSON object; make or copy it again")
        return found

    def changed(self, entries: Mapping[str, str | Path], dropped: Iterable[str] = ()) -> Metadata:
        kept = {key: self._entries[key] for key in self._entries if key not in dropped}
        return Metadata(kept | Metadata(entries)._entries)


def is_companion(path: str) -> bool:
    """Whether the file at this path, from a model's folder, says something about the model."""
    return path in NAMES


def has_tokenizer(entries: Iterable[str]) -> bool:
    return any(set(form) <= set(entries) for form in _TOKENIZER_FORMS)


def tokenizer_in(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """The files of one tokenizer, or none. Those of two places are never mixed."""
    present = {name: Path(folder, name).absolute() for name in TOKENIZER_NAMES if os.path.isfile(Path(folder, name))}
    form = next((each for each in _TOKENIZER_FORMS if set(each) <= set(present)), ())
    return {name: present[name] for name in (*form, *TOKENIZER_SETTINGS) if form and name in present}


def with_companions(own: Mapping[str, str], *folders: str | os.PathLike[str]) -> Metadata:
    """A model's own metadata, and what it lacks from the first of the folders that has it."""
    entries: dict[str, str | Path] = dict(own)
    for folder in folders:
        if not has_tokenizer(entries):
            entries.update(tokenizer_in(folder))
        for name in (CONFIG, GENERATION_CONFIG, PREPROCESSOR, PROCESSOR):
            path = Path(folder, name).absolute()
            if name == PROCESSOR and PREPROCESSOR in own:  # Its settings for pictures would win over the model's own.
                continue
            if name not in entries and os.path.isfile(path) and (name != CONFIG or _describes_a_model(path)):
                entries[name] = path
    return Metadata(entries)


def _describes_a_model(path: Path) -> bool:
    """Any program may have a config.json, and one with its passwords must not be copied into a model."""
    try:
        found = path.stat().st_size <= _MOST_CONFIG_BYTES and Metadata({CONFIG: path}).settings(CONFIG)
    except ModelError:
        return False
    return any(mark in (found or ()) for mark in _CONFIG_MARKS)

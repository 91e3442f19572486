"""A model's metadata: its own texts, and the small files that go with it."""

from __future__ import annotations

import binascii
import codecs
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from holdall.base.errors import ModelError

TUNING_KEY = "holdall.tuning"  # The record of how a model was tuned.
_CHUNK_BYTES = 1 << 20

# A text, a file, or a function that makes the text when it is needed.
Entry: TypeAlias = str | Path | Callable[[], str]


class Metadata(Mapping[str, str]):
    """Texts, and files that are read only when they are asked for, since a tokenizer's takes megabytes."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries: dict[str, Entry] = dict(entries._entries if isinstance(entries, Metadata) else entries)

    def __getitem__(self, key: str) -> str:
        entry = self._entries[key]
        try:
            if not isinstance(entry, Path):
                return entry if isinstance(entry, str) else entry()
            if key.endswith(".safetensors"):  # Metadata is text.
                return binascii.b2a_base64(self.binary(key), newline=False).decode()
            return self.encoded(key).decode()
        except UnicodeError:
            raise ModelError(f"{self.where(key)} is not UTF-8 text; make or copy it again") from None

    def encoded(self, key: str) -> bytes:
        """An entry as UTF-8, which may take a quarter of the memory of the text."""
        entry = self._entries[key]
        raw = self.binary(key) if isinstance(entry, Path) else self[key].encode()
        return raw.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")

    def binary(self, key: str) -> bytes:
        """The bytes of a file that is no text, which a saved model holds in Base64."""
        entry = self._entries[key]
        try:
            return entry.read_bytes() if isinstance(entry, Path) else binascii.a2b_base64(self[key])
        except OSError as error:
            raise ModelError(f"cannot read {self.where(key)}: {error.strerror}") from None

    def file_size(self, key: str) -> int:
        return sum(map(len, self.file_chunks(key)))

    def file_chunks(self, key: str) -> Iterator[bytes]:
        """The bytes of an entry as a file of its own. One that is a file already is read a piece at a time."""
        entry = self._entries[key]
        if not isinstance(entry, Path):
            yield self.binary(key) if key.endswith(".safetensors") else self[key].encode()
            return
        try:
            with entry.open("rb") as file:
                yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
        except OSError as error:
            raise ModelError(f"cannot read {self.where(key)}: {error.strerror}") from None

    @property
    def paths(self) -> list[Path]:
        """The files that lie outside the model, and that saving it copies in."""
        return [entry for entry in self._entries.values() if isinstance(entry, Path)]

    def path(self, key: str) -> Path | None:
        """The file of an entry that is one."""
        entry = self._entries[key]
        return entry if isinstance(entry, Path) else None

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def where(self, key: str) -> str:
        entry = self._entries[key]
        return repr(str(entry)) if isinstance(entry, Path) else f"the model's own {key}"

    def settings(self, key: str) -> dict[str, Any]:
        """The JSON object under a key, which is empty if there is no such key."""
        try:
            found = json.loads(self.get(key, "{}"))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.where(key)} is damaged ({error}); make or copy it again") from None
        if not isinstance(found, dict):
            raise ModelError(f"{self.where(key)} holds no JSON object; make or copy it again")
        return found

    def entries(self) -> dict[str, Entry]:
        """A copy of the entries, of which none is read or made."""
        return dict(self._entries)

    def changed(self, entries: Mapping[str, Entry], dropped: Iterable[str] = ()) -> Metadata:
        kept = {key: self._entries[key] for key in self._entries if key not in dropped}
        return Metadata(kept | Metadata(entries)._entries)

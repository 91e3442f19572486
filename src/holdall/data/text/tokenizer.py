"""A model's tokenizer, with its special tokens and its chat template."""

from __future__ import annotations

import os
import re
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from holdall.base.errors import InputError
from holdall.data.text.tokenizer_files import built_tokenizer
from holdall.formats.transformers import companions
from holdall.formats.transformers.tokenizer_settings import chat_templates, declared_settings, special_tokens

if TYPE_CHECKING:
    from holdall.api.model import Model
    from holdall.data.text.templates import ChatTemplates
    from holdall.formats.metadata import Metadata

_CACHE_BYTES = 4 << 20
_STRETCH = re.compile(r".{1,4096}(?:(?<=\S)(?=\s)|\Z)|.{1,4096}", re.DOTALL)  # If it can, it ends with a word.
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
# The files that a checkpoint's fingerprint of its data covers. Another one here would disown every checkpoint.
_FINGERPRINTED = [x for x in companions.TOKENIZER_NAMES if x not in (companions.ADDED_TOKENS, companions.TOOL_TEMPLATE)]


class Encoded(NamedTuple):
    tokens: list[int]
    types: Sequence[int] = ()
    is_cut: bool = False


class Frame(NamedTuple):
    """The tokens that go before and after a text, with their token types on either side of the text's own."""

    before: list[int]
    after: list[int]
    types: tuple[list[int], int, list[int]]

    def around(self, tokens: list[int]) -> Encoded:
        first, own, last = self.types
        return Encoded([*self.before, *tokens, *self.after], [*first, *[own] * len(tokens), *last])


class Piece(NamedTuple):
    """A token, with its first character in a text and the one after its last."""

    token: int
    start: int
    end: int
    spelling: str


class ScoredText(NamedTuple):
    """A text that holds its own special tokens, with the spans of characters that the loss counts."""

    text: str
    scored: Sequence[tuple[int, int]]
    literals: Sequence[int]  # The place after the first character of each control token that is to stay plain text.


class HasFiles(Protocol):
    """A model, as far as its tokenizer needs it."""

    @property
    def metadata(self) -> Metadata: ...


def with_tokenizer(model: Model, name: str | None) -> Model:
    """The same model with the tokenizer of a file, a folder or a hub name. It will be saved with that one."""
    from holdall.api.model import with_metadata  # Late, so that a tokenizer's own process needs no NumPy.
    from holdall.formats.locations import hub_name

    if name is None:
        return model
    path, is_file = Path(name).absolute(), os.path.isfile(name)
    if on_hub := hub_name(name):
        from holdall.formats.downloads import fetch_companions

        files = companions.tokenizer_in(fetch_companions(on_hub))
    elif is_file and path.name not in (companions.VOCABULARY, companions.MERGES):
        files = {key: path.parent / key for key in companions.TOKENIZER_SETTINGS if (path.parent / key).is_file()}
        files[companions.WORD_LIST if path.suffix.lower() == ".txt" else companions.TOKENIZER] = path
    else:
        files = companions.tokenizer_in(path.parent if is_file else name)
    if not files:
        raise InputError(f"there is no tokenizer at {name!r}; name a tokenizer.json or a vocab.txt, or its folder")
    return with_metadata(model, files, dropped=companions.TOKENIZER_NAMES)


class Tokenizer:
    """Takes 20 MiB or much more, so make it before the process is measured. It pads and truncates nothing unasked."""

    def __init__(self, model: HasFiles) -> None:
        self._files = files = model.metadata
        if not companions.has_tokenizer(files):
            raise InputError(
                "text needs a tokenizer, and there is no tokenizer.json or vocab.txt in the model or its folder; "
                "name one with --tokenizer"
            )
        key = next(each for each in companions.TOKENIZER_NAMES if each in files)
        self.where = files.where(key)
        self.checksums = [zlib.crc32(files.encoded(each)) for each in _FINGERPRINTED if each in files]
        self._settings = declared_settings(files)
        self._special = special_tokens(self._settings, key)
        self._build(key)

    def _build(self, key: str) -> None:
        self._backend = built_tokenizer(self._files, key, self._settings)
        self._file_padding, file_truncation = self._backend.padding or {}, self._backend.truncation or {}
        self.is_preset = bool(self._file_padding or file_truncation)  # Its file pads or cuts of its own accord.
        self.cuts_left = self._settings.get("truncation_side", file_truncation.get("direction")) == "left"
        self._backend.no_padding()
        self._backend.no_truncation()

    @property
    def process_ids(self) -> list[int]:
        """The children that work for it now."""
        return []

    def close(self) -> None:
        """Ends those children."""

    def as_json(self, max_length: int | None, padded_length: int | None, pads_left: bool) -> str:
        """A tokenizer.json that makes batches as Holdall does. Without a `max_length` it neither cuts nor pads."""
        backend = self._backend
        if max_length:
            backend.enable_truncation(max_length, direction="left" if self.cuts_left else "right")
            side, token = "left" if pads_left else "right", backend.id_to_token(self.pad_id)
            backend.enable_padding(direction=side, pad_id=self.pad_id, pad_token=token, length=padded_length)
        try:
            return str(backend.to_str())
        finally:
            backend.no_padding()
            backend.no_truncation()

    @cached_property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def cache_bytes(self) -> int:
        """What it may grow by: most kinds remember ten thousand words."""
        return 0 if type(self._backend.model).__name__ in ("WordPiece", "WordLevel") else _CACHE_BYTES

    def _encoding(self, texts: Sequence[str], special: bool) -> Any:
        try:
            return self._backend.encode(*texts, add_special_tokens=special)
        except Exception as error:
            raise InputError(f"{self.where} cannot encode {texts[0][:40]!r}: {error}") from None

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """A text's tokens, and with `special` those expected around it. It takes about 200 bytes for each byte."""
        return self.encode_example([text], None, special=special).tokens

    def encode_example(self, texts: Sequence[str], max_length: int | None, *, special: bool = True) -> Encoded:
        """The tokens and the token types of a text or a pair of texts, of which the longer is cut first."""
        encoding = self._encoding(texts, special)
        tokens, types = encoding.ids, encoding.type_ids
        if max_length is None or len(tokens) <= max_length:
            return Encoded(tokens, types)
        # The library's own truncation keeps every pairing of the pieces that it cuts off, which can take gigabytes.
        kept = _kept_places(encoding.sequence_ids, max_length, self.cuts_left)
        return Encoded([tokens[place] for place in kept], [types[place] for place in kept], is_cut=True)

    def encode_examples(self, examples: Sequence[Sequence[str]], length: int | None, special: bool) -> list[Encoded]:
        return [self.encode_example(texts, length, special=special) for texts in examples]

    def encode_scored(self, texts: Sequence[ScoredText], length: int) -> list[tuple[list[int], list[int], int]]:
        """For each text: up to `length` tokens that end with a scored one, 1 for each that is, and where they end."""
        found = []
        for text, spans, literals in texts:
            located = self._located(text, literals)[:length]
            scored, ends = [0] * len(located), [end for _, _, end in located]
            for start, stop in spans:
                for place in range(bisect_right(ends, start) if start else 0, len(located)):
                    token, first, end = located[place]
                    if first >= stop and end > stop:
                        break
                    # A control token before an answer may have swallowed the space that this begins with.
                    scored[place] |= token not in self._special_ids or not start or bool(text[start:end].strip())
            count = len(scored) - scored[::-1].index(1) if any(scored) else 0
            found.append(([each[0] for each in located[:count]], scored[:count], ends[count - 1] if count else 0))
        return found

    def encode_written(self, text: str, literals: Sequence[int]) -> list[int]:
        """The tokens of a text that holds its own special tokens, with `literals` as in `ScoredText`."""
        return [each[0] for each in self._located(text, literals)] if literals else self.encode(text, special=False)

    def _located(self, text: str, literals: Sequence[int], offset: int = 0) -> list[tuple[int, int, int]]:
        """Each token with its first character and the one after its last."""
        encoding = self._encoding([text], special=False)
        located = [
            (x, start + offset, end + offset) for x, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]
        if not literals:
            return located
        kept, stretch, begun = [], [], 0
        for token, start, end in [*located, (-1, len(text), len(text))]:
            if token >= 0 and (token not in self._special_ids or any(start < each <= end for each in literals)):
                stretch.append((token, start, end))
                continue
            has_literal = any(each[0] in self._special_ids for each in stretch)
            kept += [*(self._as_plain_text(text[begun:start], begun) if has_literal else stretch), (token, start, end)]
            stretch, begun = [], end
        return kept[:-1]

    def _as_plain_text(self, text: str, offset: int) -> list[tuple[int, int, int]]:
        self._backend.encode_special_tokens = True
        try:
            plain = []
            for token, start, end in self._located(text, (), offset):
                if token in self._special_ids:  # The vocabulary also has it as a word.
                    plain += [x for at in range(start, end) for x in self._located(text[at - offset], (), at)]
                else:
                    plain.append((token, start, end))
            return plain
        finally:
            self._backend.encode_special_tokens = False

    @property
    def control_spellings(self) -> tuple[list[str], list[str]]:
        """How the special tokens are spelt, and how those that end a text or a turn are."""
        spelt = self._backend.id_to_token
        return [*map(spelt, sorted(self._special_ids))], [*map(spelt, self.end_ids)]

    def control_ids(self, spellings: Sequence[str]) -> list[int]:
        """The special tokens among those that are spelt so."""
        found = (self._backend.token_to_id(each.encode(errors="replace").decode()) for each in spellings)
        return [each for each in found if each in self._special_ids]

    def spell_example(self, texts: Sequence[str], max_length: int) -> list[str | None]:
        """How each token of `encode_example` is spelt, with None for those that were added around the texts."""
        encoding = self._encoding(texts, special=True)
        spellings, owners = encoding.tokens, encoding.sequence_ids
        places = _kept_places(owners, max_length, self.cuts_left) if len(owners) > max_length else range(len(owners))
        return [None if owners[place] is None else spellings[place] for place in places]

    def pieces(self, text: str) -> list[Piece]:
        """A text's own tokens. A long one is encoded a stretch at a time, which takes far less memory."""
        found = []
        for stretch in _STRETCH.finditer(text):
            encoding, at = self._encoding([stretch[0]], special=False), stretch.start()
            parts = zip(encoding.ids, encoding.offsets, encoding.tokens, strict=True)
            found += [Piece(token, at + start, at + end, spelling) for token, (start, end), spelling in parts]
        return found

    def locate(self, text: str, from_end: int) -> tuple[list[int], int]:
        """A text's own tokens, and the character at which the last `from_end` of them begin."""
        encoding = self._encoding([text], special=False)
        tokens = encoding.ids
        return tokens, encoding.token_to_chars(len(tokens) - from_end)[0] if len(tokens) > from_end else 0

    @property
    def frame(self) -> Frame:
        encoding = self._encoding(["a"], special=True)
        owners, types = encoding.sequence_ids, encoding.type_ids
        start = owners.index(0) if 0 in owners else 0
        stop, own = start + owners.count(0), types[start] if 0 in owners else 0
        return Frame(encoding.ids[:start], encoding.ids[stop:], (types[:start], own, types[stop:]))

    @property
    def opening_ids(self) -> list[int]:
        """The tokens that it puts before every text, such as BOS."""
        return self.frame.before

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=not special))

    def may_join_bytes(self, token: int) -> bool:
        """Whether a run of byte tokens, which is decoded as one, goes on past this: it is a byte, or is left out."""
        spelling = self._backend.id_to_token(token)
        return spelling is None or token in self._special_ids or bool(_BYTE_TOKEN.fullmatch(spelling))

    @cached_property
    def _special_ids(self) -> set[int]:
        return {number for number, token in self._backend.get_added_tokens_decoder().items() if token.special}

    def _numbers(self, role: str) -> list[int]:
        """What the tokenizer and then the configurations give for a role."""
        token = self._special.get(f"{role}_token")
        found = [token and self._backend.token_to_id(token)]
        for key in (companions.GENERATION_CONFIG, companions.CONFIG):
            given = self._files.settings(key).get(f"{role}_token_id")
            found += given if isinstance(given, list) else [given]
        return list(dict.fromkeys(each for each in found if isinstance(each, int) and 0 <= each < self.size))

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end a text or a turn. There may be none."""
        usual = (self._backend.token_to_id(token) for token in ("<|endoftext|>", "</s>"))
        return tuple(self._numbers("eos") or [each for each in usual if each is not None])

    @cached_property
    def begin_id(self) -> int | None:
        return next(iter(self._numbers("bos")), None)

    @cached_property
    def pad_id(self) -> int:
        """The padding token. The model's own comes first, since its graph may look for that one."""
        own = self._files.settings(companions.CONFIG).get("pad_token_id")
        usual = [self._file_padding.get("pad_id"), *map(self._backend.token_to_id, ("[PAD]", "<pad>"))]
        found = (own, *self._numbers("pad"), *usual, *self.end_ids, 0)
        return next(each for each in found if isinstance(each, int) and 0 <= each < self.size)

    @property
    def has_chat_template(self) -> bool:
        return "default" in chat_templates(self._files, self._settings)

    def chat_templates(self) -> ChatTemplates:
        """Opens the tokenizer's chat templates, to be used in a `with` block."""
        from holdall.data.text.templates import ChatTemplates

        return ChatTemplates(self._files, self._settings, self._special)


def _kept_places(owners: list[int | None], max_length: int, cuts_left: bool) -> list[int]:
    """The places of the tokens that survive a cut. `owners` has each one's text, or None for an added token."""
    added, *texts = ([place for place, each in enumerate(owners) if each == owner] for owner in (None, 0, 1))
    shorter, longer = (each[::-1] if cuts_left else each for each in sorted(texts, key=len))
    room = max_length - len(added)
    shorter = shorter[: room // 2]
    return sorted([*added, *shorter, *longer[: room - len(shorter)]])

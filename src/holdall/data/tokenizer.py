"""A model's tokenizer, with its special tokens and its chat template."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from holdall.errors import InputError, ModelError
from holdall.extras import require
from holdall.formats import companions
from holdall.formats.companions import Metadata
from holdall.formats.locations import hub_name
from holdall.model import Model

if TYPE_CHECKING:
    from holdall.data.templates import ChatTemplate

_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "sep", "cls", "mask")}
_LENGTH_KEYS = ("model_max_length", "max_position_embeddings", "n_positions")
_CACHE_BYTES = 4 << 20
_NO_LIMIT = 1 << 30  # Transformers writes 1e30 where it knows none.


def with_tokenizer(model: Model, name: str | None) -> Model:
    """The same model with the tokenizer of a file, a folder or a hub name. It will be saved with that one."""
    if name is None:
        return model
    path, is_file = Path(name).absolute(), os.path.isfile(name)
    if on_hub := hub_name(name):
        from holdall.formats.hub import fetch_companions

        files = companions.tokenizer_in(fetch_companions(on_hub))
    elif is_file and path.name not in (companions.VOCABULARY, companions.MERGES):
        files = {key: path.with_name(key) for key in companions.TOKENIZER_SETTINGS if path.with_name(key).is_file()}
        files[companions.WORD_LIST if path.suffix.lower() == ".txt" else companions.TOKENIZER] = path
    else:
        files = companions.tokenizer_in(path.parent if is_file else name)
    if not files:
        raise InputError(f"there is no tokenizer at {name!r}; name a tokenizer.json or a vocab.txt, or its folder")
    return model._with_metadata(model._metadata.changed(files, dropped=companions.TOKENIZER_NAMES))


class Tokenizer:
    """Takes 20 MiB or much more, so make it before the process is measured. It pads and truncates nothing unasked."""

    def __init__(self, model: Model) -> None:
        self._files = files = model._metadata
        self._template: ChatTemplate | None = None
        if not companions.has_tokenizer(files):
            raise InputError(
                "text needs a tokenizer, and there is no tokenizer.json or vocab.txt in, beside or above the model; "
                "name one with --tokenizer"
            )
        key = next(each for each in companions.TOKENIZER_NAMES if each in files)
        self.where = files.where(key)
        self.checksums = [zlib.crc32(files.encoded(each)) for each in companions.TOKENIZER_NAMES if each in files]
        self._settings = files.settings(companions.SPECIAL_TOKENS) | files.settings(companions.TOKENIZER_CONFIG)
        self._special = {
            f"{role}_token": token for role in _ROLES if (token := _content(self._settings.get(f"{role}_token")))
        }
        library = require("tokenizers", "text", "reading text")
        try:
            self._backend = self._built(library, key)
        except ModelError:
            raise
        except Exception as error:  # The library raises nothing more particular.
            raise ModelError(f"{self.where} is no tokenizer ({str(error)[:200]}); make or copy it again") from None
        self._file_padding = self._backend.padding or {}
        self._backend.no_padding()
        self._backend.no_truncation()

    def _built(self, library: Any, key: str) -> Any:
        files, settings = self._files, self._settings
        if key == companions.TOKENIZER:
            return library.Tokenizer.from_buffer(files.encoded(key))
        if key == companions.WORD_LIST:
            words = {word: number for number, word in enumerate(files[key].removesuffix("\n").split("\n"))}
            self._special = _BERT_TOKENS | self._special
            is_cased = any(word.istitle() and word.isalpha() and word.isascii() for word in words)
            return library.BertWordPieceTokenizer(
                words,
                **{name: self._special[name] for name in _BERT_TOKENS},
                lowercase=settings.get("do_lower_case", not is_cased),
                strip_accents=settings.get("strip_accents"),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            )
        merges = [tuple(line.split(" ")) for line in files[companions.MERGES].split("\n") if line]
        merges = merges[bool(merges) and merges[0][0].startswith("#version") :]
        words = files.settings(key)
        backend = library.ByteLevelBPETokenizer(words, merges, settings.get("add_prefix_space", False))
        marked = [word for word in words if word.startswith("<|") and word.endswith("|>")]
        backend.add_special_tokens([*self._special.values(), *marked])
        if "<s>" in words and "</s>" in words:  # As RoBERTa and BART have them.
            backend.post_processor = library.processors.RobertaProcessing(*((x, words[x]) for x in ("</s>", "<s>")))
        return backend

    @cached_property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def cache_bytes(self) -> int:
        """What it may grow by: most kinds remember ten thousand words."""
        return 0 if type(self._backend.model).__name__ in ("WordPiece", "WordLevel") else _CACHE_BYTES

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """`special` adds what the model expects around a text. This takes about 200 bytes for each byte of text."""
        return self.encode_example([text], None, special=special)[0]

    def encode_example(
        self, texts: Sequence[str], max_length: int | None, *, special: bool = True
    ) -> tuple[list[int], list[int]]:
        """The tokens and the token types of a text or a pair of texts, of which the longer is cut first."""
        try:
            encoding = self._backend.encode(*texts, add_special_tokens=special)
        except Exception as error:
            raise InputError(f"{self.where} cannot encode {texts[0][:40]!r}: {error}") from None
        tokens, types = encoding.ids, encoding.type_ids
        if max_length is None or len(tokens) <= max_length:
            return tokens, types
        # The library's own truncation keeps every pairing of the pieces that it cuts off, which can take gigabytes.
        kept = _kept_places(encoding.sequence_ids, max_length)
        return [tokens[place] for place in kept], [types[place] for place in kept]

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=not special))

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
        usual = [self._file_padding.get("pad_id"), *map(self._backend.token_to_id, ("[PAD]", "<pad>"))]
        return next(each for each in (*self._numbers("pad"), *usual, *self.end_ids, 0) if each is not None)

    @cached_property
    def max_length(self) -> int | None:
        """The most tokens that the model was made for, if its files say."""
        settings = self._files.settings(companions.CONFIG) | self._settings
        stated = (settings.get(key) for key in _LENGTH_KEYS)
        return min((each for each in stated if isinstance(each, int) and 0 < each < _NO_LIMIT), default=None)

    def require_chat_template(self) -> ChatTemplate:
        if self._template is None:
            from holdall.data.templates import ChatTemplate

            self._template = ChatTemplate(_template_text(self._files, self._settings))
        return self._template

    def render_chat(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = False) -> str:
        """The text holds its own special tokens, so encode it with `special=False`."""
        template = self.require_chat_template()
        return template.render(messages=messages, add_generation_prompt=add_generation_prompt, **self._special)


def _kept_places(owners: list[int | None], max_length: int) -> list[int]:
    """`owners` says which text each token is of: 0, 1, or None for one that was added around them."""
    added, *texts = ([place for place, each in enumerate(owners) if each == owner] for owner in (None, 0, 1))
    shorter, longer = sorted(texts, key=len)
    room = max_length - len(added)
    shorter = shorter[: room // 2]
    return sorted([*added, *shorter, *longer[: room - len(shorter)]])


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _template_text(files: Metadata, settings: Mapping[str, Any]) -> str:
    text = files.get(companions.CHAT_TEMPLATE) or settings.get("chat_template")
    if isinstance(text, list):
        text = next((x.get("template") for x in text if isinstance(x, dict) and x.get("name") == "default"), None)
    if not isinstance(text, str):
        raise InputError(
            "the model's tokenizer has no chat template; use plain text, or a model that was made for chat, "
            f"or put a {companions.CHAT_TEMPLATE} beside the tokenizer"
        )
    return text

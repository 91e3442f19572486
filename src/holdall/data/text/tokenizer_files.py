"""Builds a tokenizer of the `tokenizers` library from a model's files, with the settings that those declare."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from holdall.base.errors import ModelError
from holdall.base.extras import require
from holdall.formats.metadata import Metadata
from holdall.formats.transformers import companions
from holdall.formats.transformers.tokenizer_settings import (
    TAKEN_AS_SAVED,
    added_tokens,
    class_of,
    marked_tokens,
    space_scheme,
    special_tokens,
)

_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_SETTINGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Transformers' classes that a bare vocabulary describes in full. Others split words in ways of their own.
_CLASSES = {
    companions.WORD_LIST: (
        *("Bert", "ConvBert", "DistilBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "MPNet", "SqueezeBert"),
        *("DPRContextEncoder", "DPRQuestionEncoder", "DPRReader"),
    ),
    companions.VOCABULARY: ("GPT2", "GPTNeoX", "CodeGen", "Roberta", "Bart", "LED", "Longformer", "Mvp"),
}
_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_HALF = rb'"((?:[^"\\ ]|\\(?!u0020).)*+)"'  # A token without a space.
_PAIR = re.compile(rb'\s*\[\s*(?!"#version)%s\s*,\s*%s\s*\]\s*([,\]])' % (_HALF, _HALF))


def with_joined_merges(text: bytes) -> bytes:
    """A tokenizer.json with each merge as one text, if it can be. The library reads a pair in twice the memory."""
    if not (found := _MERGES.search(text)):
        return text
    joined = bytearray(memoryview(text)[: found.end()])
    while found := _PAIR.match(text, found.end()):
        joined += b'"%s %s"%s' % found.groups()
        if found[3] == b"]":
            joined += memoryview(text)[found.end() :]
            return bytes(joined)
    return text


def built_tokenizer(files: Metadata, key: str, settings: Mapping[str, Any]) -> Any:
    """The tokenizer of the file `key`, which gives the tokens that Transformers' does."""
    library = require("tokenizers", "text", "reading text")
    family = class_of(settings)
    if family and key in _CLASSES and family not in _CLASSES[key]:
        raise ModelError(
            f"{files.where(companions.TOKENIZER_CONFIG)} has the tokenizer_class {settings['tokenizer_class']}, which "
            f"{key} alone does not describe; write its tokenizer.json with Transformers' `save_pretrained`"
        )
    special = special_tokens(settings, key)
    try:
        if key == companions.TOKENIZER:
            backend = library.Tokenizer.from_buffer(with_joined_merges(files.encoded(key)))
        else:
            backend = (_word_pieces if key == companions.WORD_LIST else _byte_pairs)(library, files, special, family)
        if family not in TAKEN_AS_SAVED:
            _apply_settings(library, backend, settings, family)
        _add_tokens(library, backend, files, settings, special)
        if key == companions.VOCABULARY and (settings.get("add_bos_token") or settings.get("add_eos_token")):
            backend.post_processor = _around_a_text(library, backend, settings, special)
    except ModelError:
        raise
    except Exception as error:  # The library raises nothing more particular.
        raise ModelError(f"{files.where(key)} is no tokenizer ({str(error)[:200]}); make or copy it again") from None
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return backend


def _word_pieces(library: Any, files: Metadata, special: Mapping[str, str], family: str) -> Any:
    lines = files[companions.WORD_LIST].removesuffix("\n").split("\n")
    words = {word: number for number, word in enumerate(lines)}
    backend = library.Tokenizer(library.models.WordPiece(words, unk_token=special["unk_token"]))
    # With no settings at all, the vocabulary shows whether the model knows capitals.
    is_cased = companions.TOKENIZER_CONFIG not in files and any(
        x.istitle() and x.isalpha() and x.isascii() for x in words
    )
    backend.normalizer = library.normalizers.BertNormalizer(lowercase=not is_cased)
    backend.pre_tokenizer, backend.decoder = library.pre_tokenizers.BertPreTokenizer(), library.decoders.WordPiece()
    processor = library.processors.RobertaProcessing if family == "MPNet" else library.processors.BertProcessing
    backend.post_processor = processor(*((special[role], words[special[role]]) for role in ("sep_token", "cls_token")))
    return backend


def _byte_pairs(library: Any, files: Metadata, special: Mapping[str, str], family: str) -> Any:
    merges = [tuple(line.split(" ")) for line in files[companions.MERGES].split("\n") if line]
    merges = merges[bool(merges) and merges[0][0].startswith("#version") :]
    words = files.settings(companions.VOCABULARY)
    backend = library.Tokenizer(library.models.BPE(words, merges))
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = library.decoders.ByteLevel()
    backend.add_special_tokens([word for word in words if word.startswith("<|") and word.endswith("|>")])
    if "<s>" in words and "</s>" in words and not family.startswith(("GPT", "CodeGen")):
        backend.add_special_tokens([word for word in ("<s>", "</s>", "<pad>", "<unk>", "<mask>") if word in words])
        backend.post_processor = library.processors.RobertaProcessing(*((x, words[x]) for x in ("</s>", "<s>")))
    return backend


def _apply_settings(library: Any, backend: Any, settings: Mapping[str, Any], family: str) -> None:
    """Applies tokenizer_config.json, which for Transformers outranks tokenizer.json."""
    if isinstance(backend.normalizer, library.normalizers.BertNormalizer):
        for name in _BERT_SETTINGS.keys() & settings.keys():
            setattr(backend.normalizer, _BERT_SETTINGS[name], settings[name])
    adds_space = settings.get("add_prefix_space")
    if isinstance(backend.pre_tokenizer, library.pre_tokenizers.ByteLevel) and adds_space is not None:
        backend.pre_tokenizer.add_prefix_space = bool(adds_space)
    if family == "Llama" and getattr(backend.model, "byte_fallback", False):
        backend.normalizer = None
        backend.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme=space_scheme(settings), split=False)


def _add_tokens(
    library: Any, backend: Any, files: Metadata, settings: Mapping[str, Any], special: Mapping[str, str]
) -> None:
    marked, listed = marked_tokens(settings, special), added_tokens(files, settings, special)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, token in sorted(listed.items(), key=lambda pair: int(pair[0])):
        if (text := token["content"]) not in known or "added_tokens_decoder" in settings:
            backend.add_tokens([library.AddedToken(text, **{x: token[x] for x in _TOKEN_SETTINGS if x in token})])
        if text not in known and backend.token_to_id(text) != int(number):
            raise ModelError(
                f"the tokenizer's settings make {text!r} token {number}, but in its vocabulary that would be token "
                f"{backend.token_to_id(text)}; take all the tokenizer's files from one model"
            )
    known.update(token["content"] for token in listed.values())
    backend.add_special_tokens([text for text in marked if text not in known and backend.token_to_id(text) is not None])


def _around_a_text(library: Any, backend: Any, settings: Mapping[str, Any], special: Mapping[str, str]) -> Any:
    before, after = (
        [special.get(f"{role}_token", "<|endoftext|>")] * bool(settings.get(f"add_{role}_token"))
        for role in ("bos", "eos")
    )
    single = [*before, "$A", *after]
    return library.processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{each}:1" for each in (*before, "$B", *after))],
        special_tokens=[(text, backend.token_to_id(text)) for text in {*before, *after}],
    )

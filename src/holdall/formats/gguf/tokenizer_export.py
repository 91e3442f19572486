"""A model's tokenizer as the values of a GGUF file. One that llama.cpp would give other tokens for is refused."""

from __future__ import annotations

import itertools
import json
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from holdall.base.errors import HoldallError, InputError, ModelError
from holdall.formats.gguf import tokenizer as known
from holdall.formats.gguf.container import Kind
from holdall.formats.gguf.declaration import WAY_OUT
from holdall.formats.gguf.output import list_start, text_bytes, value_of
from holdall.formats.gguf.tokenizer import ENDINGS, GPT2, KEY, SPACE, splitter_named
from holdall.formats.metadata import Metadata
from holdall.formats.transformers import companions, tokenizer_settings
from holdall.io.folders import Content
from holdall.io.json_stream import JsonStream
from holdall.ir.types import FLOAT32, Array

TEMPLATE_KEY = "tokenizer.chat_template"
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
_UNMERGED_SCORE = -1e9
_AT_ONCE = 4096


def template_values(files: Metadata) -> dict[str, Content]:
    texts = tokenizer_settings.chat_templates(files, tokenizer_settings.declared_settings(files))
    others = [name for name in texts if name != "default"]
    values = {TEMPLATE_KEY + f".{name}" * (name in others): value_of(text) for name, text in texts.items()}
    return values | ({f"{TEMPLATE_KEY}s": value_of(others)} if others else {})


class _Tokens:
    """The texts of the tokens by their numbers, in arrays: as objects, a large vocabulary would take 30 MiB."""

    def __init__(self, rows: int) -> None:
        self._raw, self._starts, self._ends = bytearray(), array("q", [0]) * rows, array("q", [0]) * rows
        self.hashes = array("q", [0]) * rows

    def __setitem__(self, number: int, text: str) -> None:
        self._starts[number], self.hashes[number] = len(self._raw), _hash(text)
        self._raw += text_bytes(text)
        self._ends[number] = len(self._raw)

    def __getitem__(self, number: int) -> str:
        return self._raw[self._starts[number] + 8 : self._ends[number]].decode()

    def __contains__(self, number: int) -> bool:
        return bool(self._ends[number])

    def number_of(self, text: str | None) -> int | None:
        return self.hashes.index(_hash(text)) if text and _hash(text) in self.hashes else None

    def value(self) -> Content:
        start = list_start(Kind.STRING, len(self._starts))

        def chunks() -> Iterator[bytes]:
            spans = zip(self._starts, self._ends, strict=True)
            return itertools.chain([start], _joined(self._raw[first:last] for first, last in spans))

        return Content(len(start) + sum(self._ends) - sum(self._starts), chunks)


class ExportedTokenizer:
    """The tokenizer of a model with so many `rows` in its embedding.

    Attributes:
        strips_as_phi3: Whether its special tokens take in the spaces after them, as those of Phi-3 do.
        notes: What the user should hear.
    """

    def __init__(self, files: Metadata, rows: int) -> None:
        self._files, self._rows, self.notes, self.strips_as_phi3 = files, rows, list[str](), False
        self.values = {f"{KEY}model": value_of("none")}
        if companions.TOKENIZER not in files:
            self.notes.append("the model has no tokenizer, so llama.cpp can give it only the numbers of tokens")
            return
        self._settings = tokenizer_settings.declared_settings(files)
        self._special = tokenizer_settings.special_tokens(self._settings, companions.TOKENIZER)
        self._tokens, self._kinds = _Tokens(rows), np.full(rows, known.NORMAL, np.int32)
        self._parts: dict[str, Any] = {}
        self._model: dict[str, Any] = {}
        try:
            self.values = {KEY + key: x if isinstance(x, Content) else value_of(x) for key, x in self._read().items()}
        except HoldallError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
            where = files.where(companions.TOKENIZER)
            raise ModelError(f"{where} is no tokenizer ({str(error)[:200]}); make or copy it again") from None
        self.values |= template_values(files)

    def _refuse(self, problem: str) -> NoReturn:
        where = self._files.where(companions.TOKENIZER)
        raise InputError(f"llama.cpp would give other tokens than {where}, which {problem}; {WAY_OUT}")

    def _walk(self) -> Iterator[tuple[str, JsonStream]]:
        """Keeps the small parts of tokenizer.json, and stops at the two long ones."""
        stream = JsonStream(self._files.file_chunks(companions.TOKENIZER))
        for part in stream.keys():  # noqa: SIM118
            if part != "model":
                self._parts[part] = stream.value()
            for key in stream.keys() if part == "model" else ():
                if key not in ("vocab", "merges"):
                    self._model[key] = stream.value()
                elif key == "vocab" and stream.peek() == "[":
                    self._refuse("is of the kind Unigram")
                else:
                    yield key, stream

    def _merges(self) -> Iterator[list[str]]:
        for key, stream in self._walk():
            if key == "merges":
                yield from map(_pair, stream.items())
                return
            for _ in stream.keys():  # noqa: SIM118
                stream.value()

    def _read(self) -> dict[str, Any]:
        count, nbytes, beyond = 0, 0, set[str]()
        for key, stream in self._walk():
            for pair in map(_pair, stream.items() if key == "merges" else ()):
                count, nbytes = count + 1, nbytes + len(text_bytes(" ".join(pair)))
            for text in stream.keys() if key == "vocab" else ():
                if 0 <= (number := stream.value()) < self._rows:
                    self._tokens[number] = text
                elif len(beyond) < _AT_ONCE:
                    beyond.add(text)
        if self._model.get("type", "BPE" if count else None) != "BPE":
            self._refuse(f"is of the kind {self._model.get('type')}")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self._model.get(key):
                self._refuse(f"sets {key}")
        added = self._add_tokens()
        if beyond - {token["content"] for token in added.values()}:
            self._refuse(f"has more tokens than the model's {self._rows:,}")
        added = {number: token for number, token in added.items() if number < self._rows}
        self._require_whole()
        self._check_stripping(added)
        if any(step["type"] == "ByteLevel" for step in _steps(self._parts.get("pre_tokenizer"))):
            start = list_start(Kind.STRING, count)
            merges = Content(len(start) + nbytes, lambda: itertools.chain([start], self._merge_chunks()))
            own = {"model": "gpt2", "pre": self._splitter(), "merges": merges}
        else:
            own = self._of_pieces(added)
        return {"model": own["model"], "tokens": self._tokens.value(), "token_type": self._kinds} | own | self._roles()

    def _merge_chunks(self) -> Iterator[bytes]:
        return _joined(text_bytes(" ".join(pair)) for pair in self._merges())

    def _add_tokens(self) -> dict[int, Mapping[str, Any]]:
        added = {int(token["id"]): token for token in self._parts.get("added_tokens") or ()}
        listed = tokenizer_settings.added_tokens(self._files, self._settings, self._special)
        own = {int(number): token for number, token in listed.items()}
        added = added | own if "added_tokens_decoder" in self._settings else own | added
        marked = tokenizer_settings.marked_tokens(self._settings, self._special)
        for text in {*marked} - {token["content"] for token in added.values()}:
            if (number := self._tokens.number_of(text)) is not None:
                added[number] = {"content": text, "special": True}
        for number, token in added.items():
            text, is_special = token["content"], token.get("special")
            if not 0 <= number < self._rows:
                continue
            is_spaces = number in self._tokens and SPACE in text and not is_special  # Merging finds those.
            self._kinds[number] = known.CONTROL if is_special else known.NORMAL if is_spaces else known.USER_DEFINED
            self._tokens[number] = text
        return added

    def _require_whole(self) -> None:
        """Gives each row a token, and refuses a text that two have, which would stop llama.cpp."""
        for number in range(self._rows):
            if number not in self._tokens:
                self._tokens[number], self._kinds[number] = f"[PAD{number}]", known.UNUSED
        hashes = np.sort(self._tokens.hashes)
        for twice in hashes[1:][hashes[1:] == hashes[:-1]]:
            self._refuse(f"has two numbers for {self._tokens[self._tokens.hashes.index(twice)][:80]!r}")

    def _check_stripping(self, added: Mapping[int, Mapping[str, Any]]) -> None:
        texts = {token["content"] for token in added.values()}
        strips = {token["content"] for token in added.values() if token.get("rstrip")}
        self.strips_as_phi3 = bool(strips - {"</s>"}) and {"</s>", *_PHI3_UNSTRIPPED} <= texts
        ignored = {token["content"] for token in added.values() if token.get("lstrip")}
        ignored |= strips & _PHI3_UNSTRIPPED if self.strips_as_phi3 else strips
        template = "".join(tokenizer_settings.chat_templates(self._files, self._settings).values())
        if used := sorted(text for text in ignored if text in template):
            self.notes.append(f"llama.cpp will keep the spaces beside {used[0][:40]}, which its tokenizer drops")

    def _splitter(self) -> str:
        for step in _steps(self._parts.get("normalizer")):
            if step["type"] != "NFC":  # It changes no text that a keyboard types.
                self._refuse(f"has the normalizer {step['type']}")
        patterns, steps = list[str](), _steps(self._parts["pre_tokenizer"])
        for step in steps:
            keeps_matches = (step.get("behavior"), bool(step.get("invert"))) in (("Isolated", False), ("Removed", True))
            if step["type"] == "ByteLevel" and step is steps[-1]:
                declared = self._settings.get("add_prefix_space") if len(steps) == 1 and self._class() else None
                if step.get("add_prefix_space") if declared is None else declared:
                    self._refuse("sets add_prefix_space")
                patterns += [GPT2] * step.get("use_regex", True)
            elif step["type"] == "Digits" and step["individual_digits"]:
                patterns.append(r"\p{N}")
            elif step["type"] == "Split" and "Regex" in step["pattern"] and keeps_matches:
                patterns.append(step["pattern"]["Regex"])
            else:
                self._refuse(f"has the pre_tokenizer {json.dumps(step)[:120]}")
        takes_whole_words = bool(self._model.get("ignore_merges"))
        if not (name := splitter_named(patterns, takes_whole_words)):
            setting = f" and sets ignore_merges to {takes_whole_words}" * bool(
                splitter_named(patterns, not takes_whole_words)
            )
            self._refuse(f"splits words by {' and '.join(map(repr, patterns))[:200] or 'no pattern'}{setting}")
        return name

    def _class(self) -> str | None:
        """The tokenizer's class in Transformers, if its settings outrank tokenizer.json."""
        name = tokenizer_settings.class_of(self._settings)
        return None if name in tokenizer_settings.TAKEN_AS_SAVED else name or "unnamed"

    def _of_pieces(self, added: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
        """The values for a tokenizer like SentencePiece, which merges characters and falls back on bytes."""
        if not self._model.get("byte_fallback") or self._model.get("ignore_merges"):
            self._refuse("sets ignore_merges" if self._model.get("byte_fallback") else "has no token for each byte")
        scheme = self._space_scheme()
        if scheme == "first" and tokenizer_settings.chat_templates(self._files, self._settings):
            self.notes.append("llama.cpp will put a space after each special token, which its tokenizer does not")
        for byte in range(256):
            if (number := self._tokens.number_of(f"<0x{byte:02X}>")) is not None:
                self._kinds[number] = known.BYTE
        own = {"model": "llama", "pre": "default", "scores": self._scores(added), "add_space_prefix": scheme != "never"}
        if (unknown := self._tokens.number_of(self._model.get("unk_token"))) is not None:
            self._kinds[unknown], own["unknown_token_id"] = known.UNKNOWN, unknown
        return own

    def _space_scheme(self) -> str:
        """Before which stretches of a text it puts a space: "always", "first" or "never"."""
        if self._class() == "Llama":
            return tokenizer_settings.space_scheme(self._settings)
        scheme, marks_spaces = "never", False
        for step in (each for part in ("normalizer", "pre_tokenizer") for each in _steps(self._parts.get(part))):
            if step == {"type": "Prepend", "prepend": SPACE}:
                scheme = "always"
            elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
                marks_spaces = True
            elif step["type"] == "Metaspace" and step["replacement"] == SPACE and step.get("split") is False:
                scheme, marks_spaces = step.get("prepend_scheme", "always") if scheme == "never" else scheme, True
            elif not (marks_spaces and step["type"] == "Split" and step["pattern"] == {"String": " "}):
                self._refuse(f"has the step {json.dumps(step, ensure_ascii=False)[:120]}")
        if not marks_spaces:
            self._refuse(f"writes spaces neither as bytes nor as {SPACE}")
        return scheme

    def _scores(self, added: Mapping[int, object]) -> Array:
        """Scores that rank the tokens as the merges do. llama.cpp joins any two tokens that spell a third."""
        order = np.argsort(self._tokens.hashes)
        hashes, scores = np.asarray(self._tokens.hashes)[order], np.full(self._rows, _UNMERGED_SCORE, FLOAT32)
        cuts, rank, merges = np.zeros(self._rows, np.int64), 0, self._merges()

        def numbers_of(texts: list[str]) -> Array:
            wanted = np.fromiter(map(_hash, texts), np.int64, len(texts))
            places = np.searchsorted(hashes, wanted) % self._rows
            return np.where(hashes[places] == wanted, order[places], -1)

        while some := [*itertools.islice(merges, _AT_ONCE)]:
            numbers = numbers_of([left + right for left, right in some])
            places = np.flatnonzero(numbers >= 0)
            np.maximum.at(scores, numbers[places], -rank - places)
            np.add.at(cuts, numbers[places], 1)
            rank += len(some)
        is_plain = np.append(self._kinds == known.NORMAL, False)  # The last is for the number -1.
        plain = ((x, self._tokens[x]) for x in range(self._rows) if is_plain[x] and x not in added)
        parts = ((number, text[:cut], text[cut:]) for number, text in plain for cut in range(1, len(text)))
        while pieces := [*itertools.islice(parts, _AT_ONCE)]:
            wholes, lefts, rights = map(list, zip(*pieces, strict=True))
            np.subtract.at(cuts, wholes, is_plain[numbers_of(lefts)] & is_plain[numbers_of(rights)])
        for number in np.flatnonzero(cuts < 0)[:1].tolist():
            self._refuse(f"has no merge for some way of joining two tokens into {self._tokens[number][:80]!r}")
        return scores

    def _numbers(self, role: str) -> list[int]:
        """What the tokenizer and then the configurations give for a role."""
        found = [self._tokens.number_of(self._special.get(f"{role}_token"))]
        for key in (companions.GENERATION_CONFIG, companions.CONFIG):
            given = self._files.settings(key).get(f"{role}_token_id")
            found += given if isinstance(given, list) else [given]
        return [*dict.fromkeys(each for each in found if type(each) is int and 0 <= each < self._rows)]

    def _around(self) -> tuple[list[int], list[int]]:
        """The tokens that it puts before and after every text."""
        sides: tuple[list[int], list[int]] = [], []
        for step in _steps(self._parts.get("post_processor")):
            if step["type"] not in ("TemplateProcessing", "ByteLevel"):
                self._refuse(f"has the post_processor {step['type']}")
            is_after = False
            for piece in step.get("single", ()):
                is_after |= "Sequence" in piece
                if "SpecialToken" in piece:
                    sides[is_after].extend(map(int, step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]))
        if any(len(side) > 1 or not all(0 <= each < self._rows for each in side) for side in sides):
            self._refuse(f"puts the tokens {sides[0]} before a text and {sides[1]} after it")
        return sides

    def _roles(self) -> dict[str, Any]:
        before, after = self._around()
        usual = [each for each in map(self._tokens.number_of, ("<|endoftext|>", "</s>")) if each is not None]
        if not (ends := [*dict.fromkeys(after + (self._numbers("eos") or usual))]):
            raise InputError("llama.cpp needs a token that ends a text; set eos_token in tokenizer_config.json")
        template = tokenizer_settings.chat_templates(self._files, self._settings).get("default", "")
        turns = [each for each in ends if self._tokens[each] in template][:1]
        # There are two more keys for such tokens, and llama.cpp knows the usual ones by their texts.
        others = turns + [x for x in ends[1:] if x not in turns and self._tokens[x].encode() not in ENDINGS]
        if len(others) > 2:
            self.notes.append(f"llama.cpp will not stop at {self._tokens[others[2]][:40]} unless it is told to")
        ids = {"bos": [*before, *self._numbers("bos"), *ends], "eos": ends, "eot": others, "eom": others[1:]}
        roles = {f"{role}_token_id": x[0] for role, x in (ids | {"padding": self._numbers("pad")}).items() if x}
        return roles | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _hash(text: str) -> int:
    return hash(text.encode())  # That of a str goes by its bytes in memory, so "CS" and U+5343 have the same.


def _pair(merge: str | list[str]) -> list[str]:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return [left, right]


def _steps(part: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """The steps of a normalizer, a pre-tokenizer or a post-processor, which may be a sequence of others."""
    if not part or part["type"] != "Sequence":
        return [part] if part else []
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or ()
    return [step for each in inner for step in _steps(each)]


def _joined(pieces: Iterator[bytes | bytearray]) -> Iterator[bytes]:
    return iter(lambda: b"".join(itertools.islice(pieces, _AT_ONCE)), b"")

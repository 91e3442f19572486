"""A GGUF file's tokenizer, as the files of Transformers that give llama.cpp's tokens."""

from __future__ import annotations

import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from holdall.base.errors import ModelError
from holdall.formats.gguf.container import Container, Kind, Listed
from holdall.formats.metadata import Entry
from holdall.formats.transformers import companions

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # The types of tokens.
KEY = "tokenizer.ggml."
ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}  # GGUF's names, and Transformers'.
SPACE = "\u2581"

_SHORT_FORMS = "'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_BEFORE_A_WORD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp knows the case of ASCII letters only, and takes any other for both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _whole_words(digits: str, marks: str = "") -> str:
    words = rf"{_BEFORE_A_WORD}[\p{{L}}{marks}]+"
    return rf"{_SHORT_FORMS}|{words}|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = (f"{_BEFORE_A_WORD}{cases}{ending}" for cases in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
    return rf"{'|'.join(words)}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitter(NamedTuple):
    """How a text is split before its bytes are merged: by each pattern in turn."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is a token is not merged.
    adds_bos: bool = False  # Unless the file says.


SPLITTERS = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), Splitter((GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "exaone", "minerva-7b"), Splitter((r"\p{N}", GPT2))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), Splitter((_whole_words("{1,3}"),), True, True)
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitter((_whole_words("{1,3}"),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitter((_whole_words(""),))),
    "qwen35": Splitter((_whole_words("", r"\p{M}"),)),
    "tekken": Splitter((_cased_words(""),), True, True),
    **dict.fromkeys(("gpt-4o", "llama4"), Splitter((_cased_words("{1,3}", f"(?:{_SHORT_FORMS})?"),))),
}
# How a tokenizer.json may write parts of those patterns.
_SPELLINGS = {
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)": f"(?:{_SHORT_FORMS})",
    f"(?:{_SHORT_FORMS})|": f"{_SHORT_FORMS}|",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]": _UPPER,
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]": _LOWER,
    r"[\p{L}]": r"\p{L}",
    "\r": r"\r",
    "\n": r"\n",
}
# Many files name only one of the tokens that end a turn or a text, and llama.cpp stops at these too.
ENDINGS = {
    b"<|eot_id|>",
    b"<|eom_id|>",
    b"<|im_end|>",
    b"<|end|>",
    b"<end_of_turn>",
    b"<eos>",
    b"<turn|>",
    b"<|tool_response>",
    b"<|endoftext|>",
    b"<|end_of_text|>",
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_AT_ONCE = 4096


def splitter_named(patterns: Iterable[str], takes_whole_words: bool) -> str | None:
    """The name of the splitter that has the patterns of a tokenizer.json."""
    wanted = [*map(_plainly, patterns)], takes_whole_words
    return next((name for name, x in SPLITTERS.items() if ([*map(_plainly, x.patterns)], x[1]) == wanted), None)


def _plainly(pattern: str) -> str:
    for theirs, own in _SPELLINGS.items():
        pattern = pattern.replace(theirs, own)
    return pattern


class Vocabulary:
    """The tokenizer's keys of a file. Its lists are read only if text is."""

    def __init__(self, container: Container) -> None:
        self._values, self._path = container.values, container.files[0].path
        self._tokens = self._list("tokens", is_text=True)
        self.ids = {role: number for role in (*ROLES, "eot", "eom") if (number := self._id(role)) is not None}

    def files(self) -> dict[str, Entry]:
        """The metadata that a model needs to read and write text."""
        if not self._tokens:
            return {}
        files: dict[str, Entry] = {
            companions.TOKENIZER: _remembered(self._tokenizer),
            companions.TOKENIZER_CONFIG: _remembered(self._settings),
            companions.GENERATION_CONFIG: _remembered(self._generation),
        }
        templates = {companions.CHAT_TEMPLATE: "", companions.TOOL_TEMPLATE: ".tool_use"}
        found = {name: self._values.get(f"tokenizer.chat_template{ending}") for name, ending in templates.items()}
        return files | {name: text for name, text in found.items() if text and isinstance(text, str)}

    def _refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self._path!r} {problem}; name the model's tokenizer.json with --tokenizer")

    def _list(self, key: str, is_text: bool) -> Listed | None:
        value = self._values.get(KEY + key)
        if value is not None and not (isinstance(value, Listed) and (value.kind == Kind.STRING) == is_text):
            raise ModelError(f"{self._path!r} is damaged ({KEY}{key} has the wrong type); fetch or copy it again")
        return value

    def _numbers(self, key: str, usual: int) -> list[Any]:
        listed, count = self._list(key, is_text=False), self._tokens.length if self._tokens else 0
        if listed and listed.length != count:
            self._refuse(f"has {count:,} tokens, but {listed.length:,} in {KEY}{key}")
        return listed.numbers().tolist() if listed else [usual] * count

    def _id(self, role: str) -> int | None:
        number = self._values.get(f"{KEY}{role}_token_id")
        return number if type(number) is int and self._tokens and 0 <= number < self._tokens.length else None

    def _spellings(self) -> Iterator[str]:
        assert self._tokens
        return (text.decode(errors="replace") or f"[EMPTY_{n}]" for n, text in enumerate(self._tokens.texts()))

    def _spelt(self, numbers: Iterable[int]) -> dict[int, str]:
        wanted = set(numbers)
        spellings = itertools.islice(self._spellings(), max(wanted, default=-1) + 1)
        return {number: text for number, text in enumerate(spellings) if number in wanted}

    def _settings(self) -> str:
        texts = self._spelt(self.ids.values())
        named = {f"{name}_token": texts[self.ids[role]] for role, name in ROLES.items() if role in self.ids}
        return json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **named}, indent=2)

    def _generation(self) -> str:
        assert self._tokens
        usual = (number for number, text in enumerate(self._tokens.texts()) if text in ENDINGS)
        ends = [*dict.fromkeys([*(self.ids[x] for x in ("eos", "eot", "eom") if x in self.ids), *usual])]
        return json.dumps({"bos_token_id": self.ids.get("bos"), "eos_token_id": ends or None}, indent=2)

    def _tokenizer(self) -> str:
        """The text of a tokenizer.json. It is written in pieces, since its objects would take ten times as much."""
        model, pre = self._values.get(f"{KEY}model"), self._values.get(f"{KEY}pre")
        has_pieces = model in ("llama", "gemma4")
        if has_pieces:
            parts = self._of_pieces(model == "llama" and bool(self._values.get(f"{KEY}add_space_prefix", True)))
            options, adds_bos = {"byte_fallback": True}, True
        elif model != "gpt2":
            self._refuse(f"has a tokenizer of the kind {str(model)[:80]!r}, which Holdall does not know")
        elif pre in (None, "default"):
            self._refuse(f"does not say how its tokenizer splits words ({KEY}pre), and a guess would give wrong tokens")
        elif not (splitter := SPLITTERS.get(str(pre))):
            self._refuse(f"sets {KEY}pre to {str(pre)[:80]!r}, which Holdall does not know")
        else:
            splits = [
                {"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False}
                for x in splitter.patterns
            ]
            parts = {
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
                "decoder": _BYTE_LEVEL,
            }
            options, adds_bos = {"ignore_merges": splitter.takes_whole_words}, splitter.adds_bos
        parts |= {"added_tokens": self._added(has_pieces), "post_processor": self._around(adds_bos)}
        text = io.StringIO()
        text.write(json.dumps({"version": "1.0", **parts, "model": {"type": "BPE", **options}})[:-2] + ', "vocab": {')
        _write_joined(text, enumerate(self._spellings()), lambda some: {token: number for number, token in some})
        text.write('}, "merges": [')
        _write_joined(text, self._scored_merges() if model == "llama" else self._listed_merges(), list)
        return text.getvalue() + "]}}"

    def _of_pieces(self, has_prefix: bool) -> dict[str, Any]:
        """The parts of a SentencePiece tokenizer. As in llama.cpp, a text's first space follows special tokens too."""
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
        back = [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if not has_prefix:
            return {"normalizer": spaces, "decoder": {"type": "Sequence", "decoders": back}}
        return {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, spaces]},
            "decoder": {
                "type": "Sequence",
                "decoders": [*back, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
            },
        }

    def _listed_merges(self) -> Iterator[str]:
        listed = self._list("merges", is_text=True)
        return (each.decode(errors="replace") for each in (listed.texts() if listed else ()))

    def _scored_merges(self) -> Iterator[str]:
        """Each way to make a token from two others, those of the best score first."""
        tokens, scores = [*self._spellings()], self._numbers("scores", 0)
        known = set(tokens)
        for number in sorted(range(len(tokens)), key=lambda each: -scores[each]):
            if " " not in (token := tokens[number]) and len(token) <= _AT_ONCE:
                cuts = (cut for cut in range(len(token) - 1, 0, -1) if token[:cut] in known and token[cut:] in known)
                yield from (f"{token[:cut]} {token[cut:]}" for cut in cuts)

    def _added(self, has_pieces: bool) -> list[dict[str, Any]]:
        kinds = self._numbers("token_type", NORMAL)
        texts = self._spelt(number for number, kind in enumerate(kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED))
        strips = has_pieces and self._values.get("general.architecture") == "phi3"  # No key says so.
        return [
            {
                "id": number,
                "content": text,
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
                "rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                "special": kinds[number] != USER_DEFINED,
            }
            for number, text in texts.items()
        ]

    def _around(self, adds_bos: bool) -> dict[str, Any] | None:
        usual = {"bos": adds_bos, "eos": False}
        adds = {x: self._values.get(f"{KEY}add_{x}_token", usual[x]) for x in usual}
        adds["bos"] = adds["bos"] or self._values.get(f"{KEY}model") == "gemma4"  # Early files wrongly deny it.
        roles = [x for x in usual if adds[x] and x in self.ids]
        if not roles:
            return None
        texts = self._spelt(self.ids[role] for role in roles)
        before, after = (
            [{"SpecialToken": {"id": texts[self.ids[x]], "type_id": 0}}] if x in roles else [] for x in usual
        )
        first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
        special = {text: {"id": text, "ids": [number], "tokens": [text]} for number, text in texts.items()}
        return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def _write_joined(text: io.StringIO, items: Iterator[Any], gathered: Callable[[list[Any]], object]) -> None:
    """Writes what is inside the brackets of a JSON list or object, some items at a time."""
    separator = ""
    while some := [*itertools.islice(items, _AT_ONCE)]:
        text.write(separator + json.dumps(gathered(some), separators=(",", ":"))[1:-1])
        separator = ","


def _remembered(make: Callable[[], str]) -> Callable[[], str]:
    """Makes a text once, and keeps it compressed: it is asked for a few times, and the budget counts it."""
    kept: list[bytes] = []

    def text() -> str:
        if not kept:
            kept.append(zlib.compress(make().encode(), 1))
        return zlib.decompress(kept[0]).decode()

    return text

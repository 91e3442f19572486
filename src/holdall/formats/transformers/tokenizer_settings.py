"""What the files beside a tokenizer.json declare: its special and added tokens, and its chat templates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from holdall.formats.metadata import Metadata
from holdall.formats.transformers import companions

TAKEN_AS_SAVED = ("PreTrained", "TokenizersBackend")  # The classes for which no setting outranks tokenizer.json.
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "sep", "cls", "mask")}


def declared_settings(files: Metadata) -> dict[str, Any]:
    """The tokenizer's settings. The map of special tokens outranks only a configuration of the older kind."""
    config, special = files.settings(companions.TOKENIZER_CONFIG), files.settings(companions.SPECIAL_TOKENS)
    return special | config if "added_tokens_decoder" in config else config | special


def class_of(settings: Mapping[str, Any]) -> str:
    """How the name of the tokenizer's class in Transformers starts."""
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


def space_scheme(settings: Mapping[str, Any]) -> str:
    """Before which stretches between special tokens Llama's tokenizer puts a space."""
    return "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"


def special_tokens(settings: Mapping[str, Any], key: str) -> dict[str, str]:
    """The text of each token that has a role, such as `eos_token`, for a tokenizer that is read from `key`."""
    extra = settings.get("extra_special_tokens")
    given = {**settings, **(extra if isinstance(extra, dict) else {})}
    named = {role: text for role, each in given.items() if role.endswith("_token") and (text := _content(each))}
    return _BERT_TOKENS | named if key == companions.WORD_LIST else named


def marked_tokens(settings: Mapping[str, Any], special: Mapping[str, str]) -> list[str]:
    """The texts of the special tokens, with or without a role."""
    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens")
    return [*special.values(), *filter(None, map(_content, extra if isinstance(extra, list) else ()))]


def added_tokens(files: Metadata, settings: Mapping[str, Any], special: Mapping[str, str]) -> dict[Any, Any]:
    """The settings of each token that is listed beside tokenizer.json, by its number, which may be a text."""
    marked = marked_tokens(settings, special)
    return settings.get("added_tokens_decoder") or {
        number: {"content": text, "special": text in marked, "normalized": text not in marked}
        for text, number in files.settings(companions.ADDED_TOKENS).items()
    }


def chat_templates(files: Metadata, settings: Mapping[str, Any]) -> dict[str, str]:
    """The templates "default" and "tool_use", as far as there are any."""
    keys = {"default": companions.CHAT_TEMPLATE, "tool_use": companions.TOOL_TEMPLATE}
    given = {name: files[key] for name, key in keys.items() if key in files} or settings.get("chat_template")
    if isinstance(given, list):
        given = {str(each.get("name")): each.get("template") for each in given if isinstance(each, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: text for name in keys if isinstance(text := named.get(name), str)}


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None

"""What a config.json declares: the family, the task and the settings. A key that no family knows is refused."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from holdall.base.errors import ModelError, abridged
from holdall.formats.metadata import Metadata
from holdall.formats.transformers.companions import CONFIG, MODULES
from holdall.models import family_named
from holdall.models.config import Config, UnsupportedModel
from holdall.models.family import Family
from holdall.models.names import FEATURES, FILL_MASK, GENERATION

# These say how a model was made or is to be called, and change nothing that it computes.
_BOOKKEEPING = """
    architectures model_type dtype torch_dtype auto_map name_or_path tokenizer_class transformers.js_config
    id2label label2id num_labels problem_type finetuning_task task_specific_params initializer_range prefix
    gradient_checkpointing use_cache cache_implementation attn_implementation return_dict torchscript use_bfloat16
    tf_legacy_loss chunk_size_feed_forward tie_encoder_decoder model_name sentence_transformers
    sbert_ce_default_activation_function max_sequence_length
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty length_penalty max_length min_length no_repeat_ngram_size num_beam_groups
    num_beams num_return_sequences remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens
    temperature top_k top_p typical_p
"""
_IS_BOOKKEEPING = r"_.*|(output|unsloth)_\w+|\w+_version|\w+_token_(id|ids|index)"
_FIXED_FOR_ALL = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}, "is_decoder": False}
_OUTER_KEYS = ("id2label", "num_labels", "tie_word_embeddings")  # Those of the whole model, and not of its text part.
_SHOWN_KEYS = 4


class Architecture(NamedTuple):
    """A family, with the task that a model does and the settings that it has."""

    family: Family
    task: str
    config: Config


def architecture_of(files: Metadata) -> Architecture:
    """Reads a model's config.json. What no family defines raises UnsupportedModel."""
    settings, where = files.settings(CONFIG), files.where(CONFIG)
    name = settings.get("model_type")
    if not isinstance(name, str):
        raise ModelError(f"{where} has no model_type, so it does not say what the weights are; fetch it again")
    if not (family := family_named(name)):
        raise UnsupportedModel(f"{where} has the model_type {name[:80]!r}, which Holdall does not know")
    config = config_for(family, settings, where)
    task = _task(family, settings.get("architectures"), where)
    # sentence-transformers takes the body alone, whichever class the weights were first saved from.
    is_encoder = task in (GENERATION, FILL_MASK) and MODULES in files and "Pooling" in files[MODULES]
    return Architecture(family, FEATURES if is_encoder else task, config)


def config_for(family: Family, settings: Mapping[str, Any], where: str, layout: Collection[str] = ()) -> Config:
    """The settings as a family reads them."""
    if settings.get("quantization_config"):
        raise ModelError(f"{where} has a quantization_config; name a copy of the model in float32, float16 or bfloat16")
    given = {family.synonyms.get(key, key): value for key, value in settings.items() if key in family.synonyms}
    given = {**{key: value for key, value in settings.items() if key not in family.synonyms}, **given}
    if family.section:
        inner = Config(given, {}, where).section(family.section)
        _require_known(family, {key: value for key, value in given.items() if key != family.section}, where)
        given = {**inner, **{key: given[key] for key in _OUTER_KEYS if key in given}}
    _require_known(family, given, where)
    return Config(given, family.defaults, where, layout)


def _require_known(family: Family, given: Mapping[str, Any], where: str) -> None:
    fixed = {**_FIXED_FOR_ALL, **family.fixed}
    if GENERATION in family.heads:
        del fixed["is_decoder"]  # It tells an encoder to hide later tokens, which a decoder does anyway.
    for key in fixed:
        if given.get(key) not in (None, fixed[key]):
            Config(given, {}, where).lack(key)
    known = {*family.defaults, *family.ignored, *fixed, *_FIXED_FOR_ALL, *_BOOKKEEPING.split()}
    unknown = [x[:80] for x in given if not (given[x] is None or x in known or re.fullmatch(_IS_BOOKKEEPING, x))]
    if unknown:
        listed = abridged(unknown, _SHOWN_KEYS)
        raise UnsupportedModel(f"{where} sets {listed}, which Holdall does not know for a {family.name}")


def _task(family: Family, classes: Any, where: str) -> str:
    if not classes:
        return GENERATION if GENERATION in family.heads else FEATURES
    name = str(classes[0] if isinstance(classes, list) else classes).lower()
    tasks = {family.class_name(task).lower(): task for task in family.heads}
    tasks[f"{family.class_prefix}ForPreTraining".lower()] = FEATURES
    if name not in tasks:
        raise UnsupportedModel(f"{where} has the architectures {str(classes)[:80]}, which Holdall does not know")
    return tasks[name]

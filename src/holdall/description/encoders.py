"""Makes a model into an embedding model or a reranker, with the files by which sentence-transformers knows one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from holdall.api.model import Model, with_metadata
from holdall.base.errors import InputError
from holdall.description import describe
from holdall.description.family import family_model, for_task, with_mask
from holdall.description.pipeline import POOLINGS, RERANKER_SETTINGS, SENTENCE_EMBEDDING, reranker_activation
from holdall.description.signature import prediction_name
from holdall.description.tuning import tuning_of, with_tuning
from holdall.formats.transformers.companions import (
    CONFIG,
    ENCODER_CONFIG,
    MODULES,
    PIPELINE_CONFIG,
    TOKENIZER_CONFIG,
    is_of_pipeline,
)
from holdall.models.names import FEATURES, GENERATION

_POOLING = "1_Pooling"
_SETTINGS = (ENCODER_CONFIG, PIPELINE_CONFIG)  # These hold under another pooling too.
_SIGMOID = "torch.nn.modules.activation.Sigmoid"


def as_embedder(model: Model, pool: str | None = None) -> Model:
    """The model without any head, and declaring its pooling: `pool`, or its own, or else a default.

    As in sentence-transformers, that is the last token for a decoder, and otherwise the mean.
    """
    own, is_declared = family_model(model), describe(model).gives_embeddings and MODULES in model.metadata
    if own and own.architecture.task != FEATURES:
        model = with_tuning(for_task(model, FEATURES, 0), tuning_of(model)._replace(task=None, is_causal=None))
    model = with_mask(model)
    if not describe(model).gives_embeddings:
        raise InputError(
            f"the model gives {prediction_name(model.graph)!r}, and no vectors to compare texts by; "
            "name its folder with safetensors, or export it without its head"
        )
    shape = model.graph.outputs[prediction_name(model.graph)].type.shape
    if SENTENCE_EMBEDDING in model.outputs or len(shape) == 2:
        if pool:
            raise InputError("the model pools its tokens' vectors itself; leave --pool out")
        return model
    if pool or not is_declared:
        stale = [x for x in model.metadata if is_of_pipeline(x) and not (is_declared and x in _SETTINGS)]
        is_decoder = own is not None and GENERATION in own.architecture.family.heads
        model = _with_pooling(
            with_metadata(model, {}, stale), pool or ("lasttoken" if is_decoder else "mean"), shape[-1]
        )
    length = tuning_of(model).max_length
    model = _with_settings(model, ENCODER_CONFIG, {"max_seq_length": length}) if length else model
    if model.metadata.settings(PIPELINE_CONFIG).get("similarity_fn_name") not in (None, "cosine"):
        model = _with_settings(model, PIPELINE_CONFIG, {"similarity_fn_name": "cosine"})
    return model


def _with_pooling(model: Model, mode: str, width: object) -> Model:
    """Declares an encoder and a pooling alone, in the spelling that every release of sentence-transformers reads."""
    kinds = {"": "Transformer", _POOLING: "Pooling"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(kinds.items())
    ]
    flags = {flag: each == mode for flag, each in POOLINGS.items()}
    files = {MODULES: modules, f"{_POOLING}/{CONFIG}": {"word_embedding_dimension": width, **flags}}
    return with_metadata(model, {name: json.dumps(each, indent=2) for name, each in files.items()})


def as_reranker(model: Model) -> Model:
    """A model that is to score pairs, declaring that, and the length that it cuts them to, as a CrossEncoder does."""
    if not reranker_activation(model.metadata):
        model = _with_settings(model, CONFIG, {RERANKER_SETTINGS: {"activation_fn": _SIGMOID}})
    length = tuning_of(model).max_length
    if not length or length == describe(model).declared_length:
        return model
    return _with_settings(model, TOKENIZER_CONFIG, {"model_max_length": length})


def _with_settings(model: Model, name: str, settings: Mapping[str, Any]) -> Model:
    return with_metadata(model, {name: json.dumps(model.metadata.settings(name) | dict(settings), indent=2)})

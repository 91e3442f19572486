"""Makes a model into an embedding model or a reranker, with the files by which sentence-transformers knows one."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from holdall.api.model import Model, with_metadata
from holdall.base.errors import InputError
from holdall.description import describe
from holdall.description.family import for_task, with_mask
from holdall.description.pipeline import POOLINGS, SENTENCE_EMBEDDING
from holdall.description.signature import prediction_name
from holdall.description.tuning import tuning_of, with_tuning
from holdall.formats.dispatch import family_of
from holdall.formats.transformers.companions import CONFIG, ENCODER_CONFIG, MODULES, PIPELINE_CONFIG, is_of_pipeline
from holdall.models.names import FEATURES, GENERATION

_PACKAGE = "sentence_transformers.models"
_SETTINGS = (ENCODER_CONFIG, PIPELINE_CONFIG)  # These hold under another pooling too.


def as_embedder(model: Model, pool: str | None = None) -> Model:
    """The model without any head, and declaring its pooling: `pool`, or its own, or else a default.

    As in sentence-transformers, that is the last token for a decoder, and otherwise the mean.
    """
    own, is_declared = family_of(model.source), describe(model).gives_embeddings and MODULES in model.metadata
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
        is_decoder = own is not None and GENERATION in own.architecture.family.heads
        mode = pool or ("lasttoken" if is_decoder else "mean")
        pooling = {"word_embedding_dimension": shape[-1]} | {flag: each == mode for flag, each in POOLINGS.items()}
        model = _with_modules(model, ["Transformer", "Pooling"], kept=_SETTINGS if is_declared else ())
        model = _with_settings(model, f"1_Pooling/{CONFIG}", pooling)
    if model.metadata.settings(PIPELINE_CONFIG).get("similarity_fn_name") not in (None, "cosine"):
        model = _with_settings(model, PIPELINE_CONFIG, {"similarity_fn_name": "cosine"})
    return _with_length(model)


def as_reranker(model: Model) -> Model:
    """A model that gives one score for a pair of texts, declaring that it is a CrossEncoder."""
    if MODULES not in model.metadata:
        model = _with_modules(model, ["Transformer"], kept=())
        model = _with_settings(model, ENCODER_CONFIG, {"transformer_task": "sequence-classification"})
        model = _with_settings(model, PIPELINE_CONFIG, {"model_type": "CrossEncoder"})
    return _with_length(model)


def _with_modules(model: Model, kinds: Sequence[str], kept: Collection[str]) -> Model:
    """Lists these modules in place of any others, under the names that older releases know too."""
    modules = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" if at else "", "type": f"{_PACKAGE}.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    stale = [name for name in model.metadata if is_of_pipeline(name) and name not in kept]
    return with_metadata(model, {MODULES: json.dumps(modules, indent=2)}, stale)


def _with_length(model: Model) -> Model:
    """Declares the length that the training cut its texts to."""
    length = tuning_of(model).max_length
    return _with_settings(model, ENCODER_CONFIG, {"max_seq_length": length}) if length else model


def _with_settings(model: Model, name: str, settings: Mapping[str, Any]) -> Model:
    return with_metadata(model, {name: json.dumps(model.metadata.settings(name) | dict(settings), indent=2)})

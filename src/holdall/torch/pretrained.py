"""A Transformers model as an ONNX file, with the inputs and outputs that files on the hub have."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from holdall.base.errors import InputError, ModelError, abridged
from holdall.data.images.preprocessor_config import declared_size
from holdall.formats.onnx.writer import ModelWriter
from holdall.models.names import MASK, PAST, POSITIONS, PRESENT, SEGMENTS, TOKENS
from holdall.torch.assembling import Exported, FixedSize, onnx_file
from holdall.torch.calls import BATCH, SEQUENCE, Call, named_tensors
from holdall.torch.checkpoints import GENERATION, TASKS, PretrainedFiles
from holdall.torch.tracing import quietly, summary

_PIXELS = "pixel_values"
_EXAMPLES, _PAST_LENGTH, _LENGTH, _USUAL_SIDE = 2, 3, 11, 224
_SHOWN_NAMES = 4
_CACHE_ERROR = 1e-3  # Of the largest logit.
_OFFSET = 2  # Some models count their positions from there.


def exported(checkpoint: PretrainedFiles, tell: Callable[[str], None]) -> ModelWriter:
    """Exports a model with all that can be traced of its cache and its dropout. `tell` hears of what is given up."""
    with quietly():
        model, fresh = _loaded(checkpoint)
    if fresh:
        listed = abridged(fresh, _SHOWN_NAMES)
        tell(f"{len(fresh)} weights are new and random ({listed}), so train the model before you use it")
    try:
        writer, bounds = _best_file(model, checkpoint, tell)
    except FixedSize as error:
        raise ModelError(
            f"this {type(model).__name__} cannot be converted: {error}, and it would take no other; "
            "if one size is enough, give ha.from_torch an example of it"
        ) from None
    length = bounds.get(TOKENS, {}).get(1)
    if length and length.most and length.most + _OFFSET < getattr(model.config, "max_position_embeddings", math.inf):
        tell(f"the converted model takes at most {length.most} tokens, because PyTorch's trace holds for no more")
    return writer


def _best_file(model: Any, checkpoint: PretrainedFiles, tell: Callable[[str], None]) -> Exported:
    inputs, omissions = _example(model, checkpoint), list[str]()
    result = None
    if checkpoint.task == GENERATION:
        try:
            result = _exported_call(_with_cache(model, inputs), checkpoint, omissions)
        except InputError as error:
            omissions.append(f"a cache, so generating reads the whole text again for each token, because {error}")
    result = result or _exported_call(Call.of(model, inputs), checkpoint, omissions)
    for omission in omissions:
        tell(f"converted without {omission}")
    return result


def _exported_call(call: Call, checkpoint: PretrainedFiles, omissions: list[str]) -> Exported:
    """Exports a call with dropout, or else without it, which is added to `omissions`."""
    call.module.train()
    try:
        return onnx_file(call, checkpoint.metadata, or_fixed=False)
    except InputError as error:
        if isinstance(error, FixedSize) and not error.in_training:
            raise
        call.module.eval()
        result = onnx_file(call, checkpoint.metadata, or_fixed=False)
        omissions.append(f"dropout, because {error}")
        return result


def _loaded(checkpoint: PretrainedFiles) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint lacks."""
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    try:
        model, report = getattr(transformers, f"AutoModel{TASKS[checkpoint.task][0]}").from_pretrained(
            checkpoint.folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except Exception as error:  # The library raises whatever a file's contents lead to.
        raise ModelError(f"Transformers cannot load the model for {checkpoint.task}: {summary(error)}") from None
    if model.main_input_name not in (TOKENS, _PIXELS) or (model.config.is_encoder_decoder and not _has_a_head(model)):
        raise ModelError(f"convert knows no inputs for a {type(model).__name__}; give ha.from_torch an example of them")
    trunk = f"{model.base_model_prefix}." if _has_a_head(model) else ""
    if lost := sorted(name for name in report["missing_keys"] if name.startswith(trunk) and "pooler" not in name):
        raise ModelError(
            f"the checkpoint lacks {len(lost)} of the weights of a {type(model).__name__} that are no head "
            f"({abridged(lost, _SHOWN_NAMES)}), so they would be random; fetch it again, or check its config.json"
        )
    model.config.use_cache = False
    return model, sorted(report["missing_keys"])


def _has_a_head(model: Any) -> bool:
    """Whether a model has a head. An encoder and decoder with one makes the decoder's inputs itself."""
    return model.base_model is not model


def _example(model: Any, checkpoint: PretrainedFiles) -> dict[str, torch.Tensor]:
    config = model.config
    if model.main_input_name == _PIXELS:
        sides = getattr(config, "image_size", None) or _USUAL_SIDE
        usual = sides[::-1] if isinstance(sides, list | tuple) else (sides, sides)
        width, height = declared_size(checkpoint.metadata) or usual
        return {_PIXELS: torch.zeros(_EXAMPLES, getattr(config, "num_channels", 3), height, width)}
    names = [TOKENS, MASK] + [SEGMENTS] * (getattr(config, "type_vocab_size", 0) > 1)
    return {name: torch.ones(_EXAMPLES, _LENGTH, dtype=torch.int64) for name in names if _takes(model, name)}


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _layers(cache: Any) -> list[dict[str, torch.Tensor]]:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


def _with_cache(model: Any, plain: Mapping[str, torch.Tensor]) -> Call:
    """Makes a call that takes and gives keys and values. A model that remembers more raises InputError."""
    tokens = plain[TOKENS]
    try:
        with torch.no_grad(), quietly():
            cache = transformers.DynamicCache()
            model(input_ids=tokens[:, :_PAST_LENGTH], past_key_values=cache, use_cache=True)
            layers = _layers(cache)
    except Exception:  # Each family fails in its own way on a cache that it did not make.
        layers = []
    if not layers or not all(torch.is_tensor(x) for layer in layers for x in layer.values()):
        raise InputError("the model remembers something else than keys and values")
    given = {TOKENS: tokens, MASK: torch.ones(_EXAMPLES, _PAST_LENGTH + _LENGTH, dtype=torch.int64)}
    if _takes(model, POSITIONS):
        given[POSITIONS] = tokens.cumsum(1) + _PAST_LENGTH - 1
    past = named_tensors(layers, PAST)

    def run(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        cache, first = transformers.DynamicCache(), tensors[next(iter(past))]
        for name in past:  # Tracing is quicker with fewer unknown sizes.
            torch._check(tensors[name].shape[0] == tensors[TOKENS].shape[0])
            torch._check(tensors[name].shape[2] == first.shape[2])
        for index in range(len(layers)):
            keys, values = (tensors[f"{PAST}.{index}.{part}"] for part in ("key", "value"))
            cache.update(keys, values, index)
            cache.layers[index].keys, cache.layers[index].values = keys, values  # `update` has copied them.
        logits = model(**{name: tensors[name] for name in given}, past_key_values=cache, use_cache=True).logits
        return {"logits": logits, PRESENT: _layers(cache)}

    axes = {name: {0: BATCH, 1: f"total_{SEQUENCE}" if name == MASK else SEQUENCE} for name in given}
    _require_same_continuation(model, run, given)
    return Call(model, given | past, run, [axes | {name: {0: BATCH, 2: f"past_{SEQUENCE}"} for name in past}])


def _require_same_continuation(
    model: Any, run: Callable[[Mapping[str, torch.Tensor]], Any], given: Mapping[str, torch.Tensor]
) -> None:
    """Refuses a model that has another state beside its keys and values, and would silently forget it."""
    tokens = torch.randint(model.get_input_embeddings().weight.shape[0], (_EXAMPLES, _PAST_LENGTH + _LENGTH))
    try:
        with torch.no_grad(), quietly():
            cache = transformers.DynamicCache()
            model(input_ids=tokens[:, :_PAST_LENGTH], past_key_values=cache, use_cache=True)
            continued = run({**given, TOKENS: tokens[:, _PAST_LENGTH:], **named_tensors(_layers(cache), PAST)})
            whole = model(input_ids=tokens, attention_mask=given[MASK]).logits[:, _PAST_LENGTH:]
    except Exception as error:  # The model's own code runs here.
        raise InputError(f"the model cannot go on from keys and values alone: {summary(error)}") from None
    if (continued["logits"] - whole).abs().max() > _CACHE_ERROR * whole.abs().max():
        raise InputError("the model gives other logits from keys and values than from the whole text")

"""A Transformers model as an ONNX file, with the inputs and outputs that files on the hub have."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

from holdall.data.preprocessor_config import declared_size
from holdall.decoders import MASK, PAST, POSITIONS, PRESENT, SEGMENTS, TOKENS
from holdall.errors import InputError, ModelError, abridged
from holdall.formats.onnx.writer import ModelWriter
from holdall.torch.assembling import onnx_file
from holdall.torch.calls import BATCH, SEQUENCE, Call, named_tensors
from holdall.torch.checkpoints import GENERATION, TASKS, Checkpoint
from holdall.torch.tracing import quietly, summary

_PIXELS = "pixel_values"
_EXAMPLES, _PAST_LENGTH, _LENGTH, _USUAL_SIDE = 2, 3, 11, 224
_SHOWN_NAMES = 4


def exported(checkpoint: Checkpoint, tell: Callable[[str], None]) -> ModelWriter:
    """With all that can be traced of the model's cache and its dropout. `tell` hears of what is given up."""
    with quietly():
        model, fresh = _loaded(checkpoint)
    if fresh:
        listed = abridged(fresh, _SHOWN_NAMES)
        tell(f"{len(fresh)} weights are new and random ({listed}), so train the model before you use it")
    for call, loss in _calls(model, checkpoint):
        try:
            writer = onnx_file(call, checkpoint.metadata, or_fixed=False)
        except InputError as error:
            failure = error
        else:
            if loss:
                tell(f"converted without {loss}, because {failure}")
            return writer
    raise failure


def _loaded(checkpoint: Checkpoint) -> tuple[Any, list[str]]:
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
    model.config.use_cache = False
    return model, sorted(report["missing_keys"])


def _has_a_head(model: Any) -> bool:
    """An encoder and decoder with a head makes the decoder's inputs itself."""
    return model.base_model is not model


def _calls(model: Any, checkpoint: Checkpoint) -> Iterator[tuple[Call, str]]:
    """The best first, each with what it lacks."""
    inputs = _example(model, checkpoint)
    cached = _with_cache(model, inputs) if checkpoint.task == GENERATION else None
    plain = Call.of(model, inputs)
    for call, lost in [(cached, []), (plain, ["a cache"])] if cached else [(plain, [])]:
        for training in (True, False):
            model.train(training)
            yield call, " or ".join(lost + ["dropout"] * (not training))


def _example(model: Any, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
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


def _with_cache(model: Any, plain: Mapping[str, torch.Tensor]) -> Call | None:
    """None for a model that remembers something else than keys and values."""
    tokens = plain[TOKENS]
    try:
        with torch.no_grad(), quietly():
            cache = transformers.DynamicCache()
            model(input_ids=tokens[:, :_PAST_LENGTH], past_key_values=cache, use_cache=True)
            layers = _layers(cache)
    except Exception:
        return None
    if not layers:
        return None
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
    return Call(model, given | past, run, [axes | {name: {0: BATCH, 2: f"past_{SEQUENCE}"} for name in past}])

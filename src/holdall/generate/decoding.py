"""Chooses how a language model is decoded."""

from __future__ import annotations

from holdall.api.model import Model, feeding, unmerged
from holdall.base.errors import InputError
from holdall.description import Kind, describe
from holdall.description.decoder import Decoder, with_cache
from holdall.formats.dispatch import family_of
from holdall.generate.batch import Batch, Turns
from holdall.generate.decoder import TextDecoder, logits_name
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import FLOAT16, EncodedWeight
from holdall.models.names import POSITIONS, STATES
from holdall.runtime import Options

CACHE_DTYPES = ("float32", FLOAT16)


def open_decoder(model: Model, options: Options, cache_dtype: str | None = None) -> TextDecoder:
    """A decoder for a causal language model, with a key-value cache if the model can have one.

    By default the cache is in float16 for a model whose weights are in blocks, and otherwise in float32.
    """
    is_paged = bool(family_of(model.source)) and POSITIONS in model.source.defaults
    states = [name for name in model.source.defaults if name.startswith(STATES)]
    decoder = Decoder(unmerged(feeding(model, [POSITIONS, *states]) if is_paged else with_cache(model)))
    if decoder.unknown or decoder.tokens not in model.inputs:
        taken = ", ".join(f"{name!r} {model.inputs[name]}" for name in decoder.unknown or model.inputs)
        raise InputError(f"generate needs a language model that takes tokens, but this one takes {taken or 'nothing'}")
    describe(model).require_causal(options, "generate", "name a model such as GPT-2 or Llama")
    if is_paged:
        from holdall.generate.paged import PagedDecoder

        has_blocks = any(isinstance(x, EncodedWeight) and x.encoding in BLOCKS for x in decoder.model.store.values())
        return PagedDecoder(decoder, options, is_half=cache_dtype == FLOAT16 if cache_dtype else has_blocks)
    if cache_dtype == FLOAT16:
        raise InputError("--cache-dtype float16 needs a GGUF file or a Transformers folder; name one, or leave it out")
    from holdall.generate.exported import ExportedDecoder
    from holdall.generate.uncached import UncachedDecoder

    return (ExportedDecoder if decoder.cache else UncachedDecoder)(decoder, options)


def open_batch(decoder: TextDecoder, texts: int, room: int) -> Batch:
    """Turns a decoder to writing so many texts at once, of each of which the model reads up to `room` tokens."""
    from holdall.generate.paged import PagedDecoder
    from holdall.generate.paged_batch import PagedBatch

    decoder.close()  # What an earlier text left in memory would be counted twice.
    if isinstance(decoder, PagedDecoder) and decoder.can_batch(room):
        return PagedBatch(decoder, texts, room)
    return Turns(decoder, room)


def vocabulary_size(model: Model) -> int:
    name = logits_name(model.outputs)
    shape = model.outputs[name].shape
    if len(shape) != 3 or not isinstance(shape[2], int) or model.outputs[name].dtype.kind != "f":
        raise InputError(
            f"generate needs logits of [batch, positions, vocabulary], but {name!r} is {model.outputs[name]}; "
            "name a causal language model"
        )
    described = describe(model)
    if described.kind != Kind.LANGUAGE and (described.vocabulary_size or described.class_names):
        raise InputError(
            f"generate needs logits over the model's vocabulary, but {name!r} is {model.outputs[name]}, which holds "
            f"{described.kind}; name a causal language model"
        )
    return shape[2]

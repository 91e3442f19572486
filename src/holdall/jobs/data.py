"""The model and the data that a command's flags name."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Collection, Mapping
from pathlib import Path

from holdall.api.model import Model, feeding, load
from holdall.base.errors import InputError, abridged
from holdall.base.units import MIB, format_size
from holdall.cli.arguments import DEFAULT_BATCH_SIZE
from holdall.data import suffixes
from holdall.data.arrays import ArrayExamples, implied_loss
from holdall.data.batches import Batches
from holdall.data.examples import Examples
from holdall.data.request import Request
from holdall.data.text.tokenizer import with_tokenizer
from holdall.description.decoder import MASK, Decoder, without_cache
from holdall.description.signature import LABELS
from holdall.io.arrays import ArraySource, open_arrays
from holdall.ir.types import TensorType, show_types
from holdall.report.terminal import say
from holdall.runtime.spill import default_folder

_QUICKLY_READ_BYTES = 64 * MIB

# Tokenizers and training sets hold these whether or not a model reads them. Any other stray name is a mistake.
_OFTEN_SPARE = (LABELS, MASK, "token_type_ids")


def open_feed(
    path: str, model: Model, also: Collection[str] = (), scratch_dir: str | None = None
) -> dict[str, ArraySource]:
    """The file's arrays for all the model's inputs, and for any of the names in `also`."""
    arrays, inputs = dict(open_arrays(path, scratch_dir)), model.inputs
    expected = show_types(inputs)
    if "" in arrays:
        if len(inputs) != 1:
            raise InputError(f"{path!r} holds one array, but the model takes {expected}; name each in a .npz file")
        return dict(zip(inputs, arrays.values(), strict=True))
    if missing := [name for name in inputs if name not in arrays]:
        held = abridged([*map(repr, arrays)], 8)
        raise InputError(f"{path!r} has no array {missing[0]!r}: it holds {held}, and the model takes {expected}")
    spare = [name for name in arrays if name not in inputs and name not in also]
    if strays := [name for name in spare if name not in _OFTEN_SPARE]:
        raise InputError(f"{path!r} holds {strays[0]!r}, but the model takes {expected}; rename or remove that array")
    if spare:
        say(f"ignoring {', '.join(spare)}, which the model does not take")
    return {name: source for name, source in arrays.items() if name not in spare}


def refuse_text_flags(arguments: Namespace, model: Model) -> None:
    """Refuses the flags that a run or a plan on arrays has no use for."""
    _request("", model, arguments, is_training=False).refuse("arrays")
    if arguments.batch_size:
        raise InputError("--batch-size does not apply to arrays, which are run as one batch; leave it out")
    if arguments.tokenizer is not None:
        raise InputError("--tokenizer does not apply to arrays, which hold tokens already; leave it out")


def types_of(arrays: Mapping[str, ArraySource]) -> dict[str, TensorType]:
    return {name: TensorType(source.dtype, source.shape) for name, source in arrays.items()}


def open_model(arguments: Namespace) -> Model:
    """With the tokenizer that --tokenizer names, which it keeps when it is saved."""
    return with_tokenizer(load(arguments.model), arguments.tokenizer)


def as_fed(model: Model, path: str | None, names: Collection[str] = ()) -> Model:
    """The model with the inputs that the file or the names hold: initializers to override, and a past or none."""
    if not (cache := Decoder(model).cache) and not model.source.defaults:
        return model
    given = names if path is None or is_raw(path) else open_arrays(path)
    model = feeding(model, given)
    return model if any(name in given for name in cache) else without_cache(model)


def open_examples(path: str, model: Model, arguments: Namespace, like: Examples | None = None) -> Examples:
    """Data to train on. Data to evaluate on is opened `like` that, to get the same loss and class numbers."""
    if is_raw(path):
        return open_raw(path, model, arguments, like=like)
    held_out = getattr(arguments, "eval", None)
    if like is None and not (isinstance(held_out, str) and is_raw(held_out)):  # The flags may be for the other file.
        _request(path, model, arguments, is_training=True).refuse("arrays")
    loss = like.loss if like else arguments.loss
    arrays = open_feed(path, model, (LABELS, MASK), scratch_folder(arguments))
    loss = loss or implied_loss(model, arrays)
    if loss != "causal_lm":
        if LABELS not in arrays:
            raise InputError(f"{path!r} has no array {LABELS!r}, which {loss} needs; add one for each example")
        if MASK not in model.inputs:
            arrays.pop(MASK, None)
    return ArrayExamples(arrays, loss)


def is_raw(path: str) -> bool:
    """Whether it is text or pictures, and not arrays."""
    if path.lower().endswith(suffixes.TO_BE_EXPORTED):
        raise InputError(f"{path!r} is a kind of file that Holdall does not read; save it as CSV or JSON Lines")
    return os.path.isdir(path) or path.lower().endswith(suffixes.TEXT + suffixes.IMAGES)


def open_raw(
    path: str, model: Model, arguments: Namespace, *, is_training: bool = True, like: Examples | None = None
) -> Examples:
    request = _request(path, model, arguments, is_training, like)
    examples: Examples
    if os.path.isdir(path) or path.lower().endswith(suffixes.IMAGES):
        from holdall.data.images.folders import ImageExamples

        request.refuse("pictures", "--skip-bad-rows")
        if arguments.tokenizer is not None:
            raise InputError("--tokenizer does not apply to pictures; leave it out")
        examples = ImageExamples(request)
    else:
        from holdall.data.text.files import open_text

        if os.path.isfile(path) and (nbytes := os.path.getsize(path)) > _QUICKLY_READ_BYTES:
            say(f"reading {path} ({format_size(nbytes)})")
        examples = open_text(request)
    for note in examples.notes:
        say(note)
    return examples


def _request(path: str, model: Model, arguments: Namespace, is_training: bool, like: Examples | None = None) -> Request:
    return Request(
        path,
        model,
        is_training,
        loss=like.loss if like else arguments.loss if is_training else None,
        text_columns=arguments.text_column or (),
        label_column=arguments.label_column,
        max_length=arguments.max_length,
        scratch_dir=scratch_folder(arguments),
        like=like,
        most_examples=None if like else _most_examples(arguments),
        encoding=arguments.encoding,
        header=arguments.header,
        skip_bad_rows=arguments.skip_bad_rows,
    )


def _most_examples(arguments: Namespace) -> int | None:
    """How many examples the command reads, where the flags tell."""
    steps = 1 if arguments.command == "plan" else getattr(arguments, "steps", None)
    return steps * (arguments.batch_size or DEFAULT_BATCH_SIZE) if steps else None


def scratch_folder(arguments: Namespace) -> str | None:
    """For data that must be unpacked. The system's temporary folder is the last choice, since it may be memory."""
    folder = Path(arguments.spill_dir or default_folder())
    return next((str(each) for each in (folder, folder.parent) if each.is_dir() and os.access(each, os.W_OK)), None)


def batches_of(examples: Examples, model: Model, size: int | None, seed: int | None, ranks: int = 1) -> Batches:
    """Of `size` examples over all ranks, or else the default or what the model's first axis is fixed to."""
    fixed = _fixed_batch_size(model)
    if examples.is_unpadded:
        return Batches(examples, 1, seed)
    if fixed is None:
        return Batches(examples, min(size or DEFAULT_BATCH_SIZE, examples.count), seed)
    batches = Batches(examples, fixed * ranks, seed, is_fixed=True)
    if not fixed or size not in (None, batches.size) or not batches.used:
        raise InputError(
            f"the model takes batches of exactly {fixed}, but got {min(size or examples.count, examples.count)}; "
            "export it with a dynamic first axis"
        )
    if left_out := examples.count - batches.used:
        say(f"the model takes batches of exactly {fixed}, so each epoch leaves out {left_out} of the examples")
    return batches


def _fixed_batch_size(model: Model) -> int | None:
    return next((x.shape[0] for x in model.inputs.values() if x.shape and isinstance(x.shape[0], int)), None)

"""Opens the model and the data that a job is given."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from holdall.api.model import Model, feeding, load
from holdall.base.errors import InputError, abridged
from holdall.base.units import MIB, format_size
from holdall.data import suffixes
from holdall.data.arrays import ArrayExamples, implied_loss, require_plain_positions
from holdall.data.batches import Batches
from holdall.data.examples import Examples
from holdall.data.request import Request
from holdall.data.text.tokenizer import with_tokenizer
from holdall.description import describe
from holdall.description.decoder import Decoder, without_cache
from holdall.description.family import with_mask
from holdall.description.signature import CONTINUING, LABELS, PAIRED
from holdall.formats.dispatch import family_of
from holdall.io.arrays import ArraySource, open_arrays
from holdall.ir.types import TensorType, show_types
from holdall.jobs.settings import ModelName, Reading, Resources
from holdall.jobs.tuned_weights import streamable
from holdall.models.names import MASK, POSITIONS, SEGMENTS, TOKENS
from holdall.report.terminal import say
from holdall.runtime.spill import default_folder
from holdall.train.losses import Loss

# A path; or rows, texts, a data frame or arrays in memory.
Data: TypeAlias = str | os.PathLike[str] | Iterable[Any]

_QUICKLY_READ_BYTES = 64 * MIB
# Tokenizers and training sets hold these whether or not a model reads them. Any other stray name is a mistake.
_OFTEN_SPARE = (LABELS, MASK, SEGMENTS, POSITIONS)
_USUAL_NUMBERS = {MASK: 1, SEGMENTS: 0}  # What Transformers takes for an array that is left out.


def open_model(
    model: ModelName,
    tokenizer: str | os.PathLike[str] | None,
    resources: Resources,
    adapter: str | os.PathLike[str] | None = None,
    *,
    trains: bool = False,
) -> Model:
    """Loads a model unless it is one, and gives it another tokenizer if one is named. It keeps that when saved."""
    if isinstance(model, Model) and adapter is not None:
        raise InputError("adapter goes with a model's name; give it to ha.load, which opens the two together")
    loaded = model if isinstance(model, Model) else load(model, adapter=adapter)
    if loaded is model or loaded.adapter:
        loaded = streamable(loaded, resources, scratch_folder(resources), trains=trains)
    return with_tokenizer(loaded, None if tokenizer is None else os.fspath(tokenizer))


def scratch_folder(resources: Resources) -> str | None:
    """The folder for data that must be unpacked. The system's temporary one is the last choice: it may be memory."""
    folder = Path(resources.spill_dir or default_folder())
    return next((str(each) for each in (folder, folder.parent) if each.is_dir() and os.access(each, os.W_OK)), None)


def paths_among(*given: object) -> list[str]:
    return [suffixes.without_sheet(str(os.fspath(each)))[0] for each in given if isinstance(each, str | os.PathLike)]


class Dataset:
    """A job's data, on disk. It holds either arrays, or text or pictures that have to be made into arrays."""

    def __init__(self, data: Data, model: Model, reading: Reading, resources: Resources) -> None:
        self._reading, self._scratch_dir = reading, scratch_folder(resources)
        self._rows = None
        self._stored: Mapping[str, ArraySource] | None = None
        if isinstance(data, str | os.PathLike):
            self.name = os.fspath(data)
            self._is_pictures = os.path.isdir(self.name) or self.name.lower().endswith(suffixes.IMAGES)
            self.is_arrays = not self._is_pictures and not suffixes.is_text(self.name)
            if self.is_arrays and not self.name.lower().endswith(suffixes.ARRAYS):
                self._stored = _arrays_of_any_name(self.name, self._scratch_dir)
            return
        from holdall.data import in_memory

        columns = reading.text_columns or describe(model).text_columns
        found = in_memory.stored(data, model.inputs, columns, reading.skip_bad_rows, self._scratch_dir)
        self.name, self._is_pictures, self.is_arrays = in_memory.NAME, False, isinstance(found, dict)
        self._rows, self._stored = (None, found) if isinstance(found, dict) else (found, None)

    @cached_property
    def arrays(self) -> Mapping[str, ArraySource]:
        return self._stored or open_arrays(self.name, self._scratch_dir)

    def feed(self, model: Model, also: Collection[str] = ()) -> dict[str, ArraySource]:
        """The arrays for all the model's inputs, and for any of the names in `also`."""
        arrays, inputs, expected = self.arrays, model.inputs, show_types(model.inputs)
        if "" in arrays:
            if len(inputs) != 1:
                raise InputError(
                    f"{self.name!r} holds one array, but the model takes {expected}; name each in a .npz file"
                )
            return dict(zip(inputs, arrays.values(), strict=True))
        if family_of(model.source) and TOKENS in arrays:
            if MASK in inputs and MASK not in arrays:
                say(f"{self.name} has no {MASK}, so every token is read, even one of padding")
            absent = [name for name in _USUAL_NUMBERS if name in inputs and name not in arrays]
            arrays = {**arrays, **{name: arrays[TOKENS].full_like(_USUAL_NUMBERS[name]) for name in absent}}
        if missing := [name for name in inputs if name not in arrays]:
            held = abridged([*map(repr, arrays)], 8)
            raise InputError(
                f"{self.name!r} has no array {missing[0]!r}: it holds {held}, and the model takes {expected}"
                + "; add it, with 1 for each token and 0 for padding" * (missing[0] == MASK)
            )
        spare = [name for name in arrays if name not in inputs and name not in also]
        if strays := [name for name in spare if name not in _OFTEN_SPARE]:
            raise InputError(
                f"{self.name!r} holds {strays[0]!r}, but the model takes {expected}; rename or remove that array"
            )
        if POSITIONS in spare:
            require_plain_positions(self.name, arrays[POSITIONS], arrays.get(MASK))
        if spare:
            say(f"ignoring {', '.join(spare)}, which the model does not take")
        return {name: source for name, source in arrays.items() if name not in spare}

    def labelled(self, model: Model, loss: str | None, *, shares_settings: bool = False, **asked: Any) -> Examples:
        """Examples to train or evaluate on.

        Args:
            shares_settings: Settings for text are no mistake with arrays, since they may be for other data.
            asked: More fields of a `Request`.
        """
        if loss in PAIRED and (self.is_arrays or self._is_pictures):
            raise InputError(f"{loss} needs a table with two texts in each row, and {self.name!r} is none")
        if loss == "dpo" and (
            self.is_arrays or self._is_pictures or suffixes.kind_of(self.name) in suffixes.PLAIN_TEXT
        ):
            raise InputError(f"dpo needs a table of 'prompt', 'chosen' and 'rejected', and {self.name!r} is none")
        if not self.is_arrays:
            return self.examples(model, is_training=True, loss=loss, **asked)
        if not shares_settings:
            request_for(self._reading, self.name, model).refuse("arrays")
        arrays = self.feed(with_mask(model) if self._reading.classes else model, (LABELS, MASK))
        loss = loss or implied_loss(model, arrays)
        if loss != "causal_lm":
            if LABELS not in arrays:
                raise InputError(f"{self.name!r} has no array {LABELS!r}, which {loss} needs; add one for each example")
            if MASK not in with_mask(model).inputs:
                arrays.pop(MASK, None)
        return ArrayExamples(arrays, loss)

    def examples(self, model: Model, **asked: Any) -> Examples:
        """The texts or pictures as examples. It says how they were understood."""
        request = request_for(self._reading, self.name, model, scratch_dir=self._scratch_dir, **asked)
        examples: Examples
        if self._is_pictures:
            from holdall.data.images.folders import ImageExamples

            request.refuse("pictures", "--skip-bad-rows")
            if self._reading.tokenizer is not None:
                raise InputError("--tokenizer does not apply to pictures; leave it out")
            examples = ImageExamples(request)
        else:
            from holdall.data.text.files import open_text

            if os.path.isfile(self.name) and (nbytes := os.path.getsize(self.name)) > _QUICKLY_READ_BYTES:
                say(f"reading {self.name} ({format_size(nbytes)})")
            examples = open_text(request, self._rows)
        for note in examples.notes:
            say(note)
        return examples


def _arrays_of_any_name(path: str, scratch_dir: str | None) -> Mapping[str, ArraySource]:
    """The arrays in a file whose name says nothing of them. Any other file is refused with advice that fits it."""
    try:
        return open_arrays(path, scratch_dir)
    except InputError:
        from holdall.data.unknown_files import refuse_unknown

        refuse_unknown(path)
        raise


def request_for(reading: Reading, name: str, model: Model, *, is_training: bool = False, **asked: Any) -> Request:
    return Request(
        name,
        model,
        is_training,
        text_columns=reading.text_columns,
        label_columns=reading.label_columns,
        classes=reading.classes,
        max_length=reading.max_length,
        train_on=reading.train_on,
        prompt_name=reading.prompt_name,
        batch_size=reading.batch_size,
        encoding=reading.encoding,
        header=reading.header,
        skip_bad_rows=reading.skip_bad_rows,
        **asked,
    )


def refuse_for_one_batch(reading: Reading, model: Model) -> None:
    """Refuses the settings that a run or a plan on arrays has no use for."""
    request_for(reading, "", model).refuse("arrays")
    if reading.batch_size:
        raise InputError("--batch-size does not apply to arrays, which are run as one batch; leave it out")
    if reading.tokenizer is not None:
        raise InputError("--tokenizer does not apply to arrays, which hold tokens already; leave it out")


def types_of(arrays: Mapping[str, ArraySource]) -> dict[str, TensorType]:
    return {name: TensorType(source.dtype, source.shape) for name, source in arrays.items()}


def as_fed(model: Model, names: Collection[str]) -> Model:
    """The model with the inputs of these names: any initializers among them, and a past only if they hold one."""
    model = feeding(model, names) if names else model
    return model if any(name in names for name in Decoder(model).cache) else without_cache(model)


def masked_for(model: Model, examples: Examples) -> Model:
    """The model with a mask if the examples have one, unless they are continued, where the loss deals with padding."""
    return with_mask(model) if MASK in examples.types(1)[0] and examples.loss not in CONTINUING else model


def loss_of(examples: Examples) -> Loss:
    """The examples' loss, with the settings that they decide."""
    return Loss(str(examples.loss), texts=len(examples.text_columns), scratch_dir=examples.scratch_dir)


def batches_of(examples: Examples, model: Model, size: int | None, seed: int | None = None, ranks: int = 1) -> Batches:
    """Batches of `size` examples over all ranks, or else of the default, or of what the model's first axis fixes."""
    if examples.is_unpadded:
        return Batches(examples, 1, seed)
    fixed = next((x.shape[0] for x in model.inputs.values() if x.shape and isinstance(x.shape[0], int)), None)
    if fixed is None:
        return Batches(examples, min(size or examples.usual_batch_size, examples.count), seed)
    if examples.loss in ("dpo", *PAIRED):
        raise InputError(
            f"{examples.loss} needs batches of any size, but the model fixes {fixed}; "
            "export it with a dynamic first axis"
        )
    batches = Batches(examples, fixed * ranks, seed, is_fixed=True)
    if not fixed or size not in (None, batches.size) or not batches.used:
        raise InputError(
            f"the model takes batches of exactly {fixed}, but got {min(size or examples.count, examples.count)}; "
            "export it with a dynamic first axis"
        )
    if left_out := examples.count - batches.used:
        say(f"the model takes batches of exactly {fixed}, so each epoch leaves out {left_out} of the examples")
    return batches

"""Plans what `predict` or `finetune` would do on some data or shapes, and runs nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from holdall.api.model import Model, compile_session
from holdall.base.errors import InputError
from holdall.data.arrays import implied_loss
from holdall.data.examples import DEFAULT_BATCH_SIZE
from holdall.description.decoder import without_cache
from holdall.description.signature import LABELS
from holdall.ir.sizes import Dim
from holdall.ir.types import INT64, TensorType, show_types
from holdall.jobs.data import Data, Dataset, as_fed, batches_of, refuse_for_one_batch, types_of
from holdall.jobs.memory import Fit, fit_budget
from holdall.jobs.recipe import Recipe
from holdall.jobs.settings import Reading, Resources
from holdall.models.names import MASK
from holdall.runtime.feeds import Shapes
from holdall.train.training import Training


class PlannedJob(NamedTuple):
    """A job's fit in its budget, with the model as it is fed and any training."""

    fit: Fit
    model: Model
    training: Training | None


def plan_job(
    model: Model, data: Data | None, shapes: Shapes, recipe: Recipe | None, reading: Reading, resources: Resources
) -> PlannedJob:
    """Plans the batches of `data`, or else one batch of `shapes`: a training step if there is a `recipe`, or a run."""
    dataset = None if data is None else Dataset(data, model, reading, resources)
    names = shapes if dataset is None else dataset.arrays if dataset.is_arrays else ()
    fed, training, other_bytes = without_cache(model) if recipe else as_fed(model, names), None, 0
    if dataset and (not dataset.is_arrays or (recipe and reading.batch_size)):
        if recipe:
            examples = dataset.labelled(fed, recipe.loss, most_examples=reading.batch_size or DEFAULT_BATCH_SIZE)
            training = recipe.training_for(examples, model, resources)
        else:
            examples = dataset.examples(fed)
        batches = batches_of(examples, fed, reading.batch_size)
        feeds, other_bytes = batches.types(batches.per_epoch), batches.reading_bytes
    else:
        refuse_for_one_batch(reading, fed)
        arrays = dataset.feed(fed, (LABELS, MASK) if recipe else ()) if dataset else {}
        feeds = [types_of(arrays) if arrays else feed_of_shapes(fed, shapes)]
        if recipe:
            training = recipe.training(model, recipe.loss or implied_loss(fed, arrays), resources)
    fit = fit_budget(resources, training or compile_session(fed, resources.options), feeds, other_bytes)
    return PlannedJob(fit, fed, training)


def feed_of_shapes(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, TensorType]:
    """The types of a batch. An input may be left out if its sizes are fixed, or are those of another."""
    inputs = model.graph.inputs
    feed = {name: TensorType(inputs[name].type.dtype if name in inputs else INT64, s) for name, s in shapes.items()}
    known: dict[Dim, int] = {}
    for name in shapes.keys() & inputs.keys():
        known.update(zip(inputs[name].type.shape, shapes[name], strict=False))
    expected = show_types(model.inputs)
    if strays := [name for name in shapes if name not in (*inputs, LABELS, MASK)]:
        raise InputError(f"--shape names {strays[0]!r}, but the model takes {expected}")
    for name in (name for name in inputs if name not in shapes):
        dtype, declared = inputs[name].type
        if not all(isinstance(size, int) or size in known for size in declared):
            example = "x".join(
                str(size) if isinstance(size, int) else "128" if axis else "1" for axis, size in enumerate(declared)
            )
            raise InputError(f"the model takes {expected}; give a shape, such as --shape {name}={example}")
        feed[name] = TensorType(dtype, tuple(size if isinstance(size, int) else known[size] for size in declared))
    return feed

"""Models that a family of ours defines, and their heads for other tasks."""

from __future__ import annotations

from dataclasses import replace

from holdall.api.model import Model, feeding, with_metadata
from holdall.formats.dispatch import family_of
from holdall.formats.transformers.companions import CONFIG
from holdall.models.names import MASK


def with_mask(model: Model) -> Model:
    """A family's model that takes an attention mask too, as the heads for labels need. Any other stays as it is."""
    return feeding(model, [*model.inputs, MASK]) if family_of(model.source) else model


def for_task(model: Model, task: str, key: int) -> Model:
    """A family's model under Transformers' head for a task, with the classes of its config.json. `key` seeds it."""
    own, settings = family_of(model.source), model.metadata.settings(CONFIG)
    assert own
    if "id2label" in settings:
        settings.pop("num_labels", None)  # It would win in Transformers.
    headed = own.for_task(task, settings, model.store, key)
    source, weights, _ = headed.loaded()
    model = replace(model, source=replace(source, revision=model.source.revision), store=weights)
    return with_metadata(model, {CONFIG: headed.declared_in(settings)})

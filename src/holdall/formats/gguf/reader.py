"""A GGUF file as a model: its family's graph over the file's tensors, which stay as they are stored."""

from __future__ import annotations

import json

from holdall.base.errors import ModelError, abridged
from holdall.formats.gguf import recurrent
from holdall.formats.gguf.container import Container, open_container
from holdall.formats.gguf.experts import with_joined_bands
from holdall.formats.gguf.names import ARCHITECTURES, ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT, Spelling
from holdall.formats.gguf.settings import settings_of
from holdall.formats.gguf.tokenizer import ROLES, Vocabulary
from holdall.formats.metadata import TUNING_KEY, Metadata
from holdall.formats.transformers.architecture import Architecture, config_for
from holdall.formats.transformers.companions import CONFIG
from holdall.formats.transformers.reader import TransformersModel
from holdall.ir.stacks import reshaped
from holdall.ir.weights import CHUNK_BYTES, HeldWeight, OpenFile, Weight, Weights
from holdall.models import family_named
from holdall.models.config import UnsupportedModel
from holdall.models.names import GENERATION

_SHOWN_NAMES = 3


class GgufModel(TransformersModel):
    """The model of a GGUF file. Its weights have Transformers' names, and the layout of its `spelling`."""

    def __init__(self, container: Container) -> None:
        where, name = repr(container.files[0].path), container.values.get("general.architecture")
        if container.values.get("general.type") == "adapter":
            raise ModelError(f"{where} is an adapter; name its model, and give this file with --adapter")
        if not (spelling := ARCHITECTURES.get(str(name))):
            raise UnsupportedModel(
                f"{where} has the architecture {str(name)[:80]!r}, which Holdall does not know; "
                f"it reads {', '.join(sorted(ARCHITECTURES))}"
            )
        container = recurrent.with_projections_apart(container)
        self.container, self.spelling = container, spelling
        family, vocabulary = family_named(spelling.family), Vocabulary(container)
        assert family
        settings = {"architectures": [family.class_name(GENERATION)], **settings_of(container, str(name), spelling)}
        settings |= {f"{theirs}_token_id": vocabulary.ids.get(own) for own, theirs in ROLES.items() if own != "unknown"}
        architecture = Architecture(family, GENERATION, config_for(family, settings, where, spelling.layout))
        tensors = _renamed(recurrent.without_drafting(container, settings), spelling, where)
        super().__init__(architecture, tensors, container.files, where)
        if self.unread:
            raise ModelError(
                f"{where} has weights that a {name} has no place for ({abridged([*self.unread], _SHOWN_NAMES)})"
            )
        record = {key: each for key, each in container.values.items() if key == TUNING_KEY and isinstance(each, str)}
        entries = {CONFIG: json.dumps(settings, indent=2), **vocabulary.files(), **record}
        self.metadata = self.metadata_in_file = Metadata(entries)  # The second outlasts an adapter.


def open_gguf(file: OpenFile) -> GgufModel:
    return GgufModel(open_container(file))


def _renamed(tensors: Weights, spelling: Spelling, where: str) -> dict[str, Weight]:
    weights = {}
    for tensor, weight in with_joined_bands(tensors, where).items():
        if tensor in (ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT):
            continue
        if not (name := spelling.weight_name(tensor)):
            raise UnsupportedModel(
                f"{where} has the tensor {tensor!r}, which Holdall does not know in a {spelling.family}"
            )
        if spelling.offset_of(name) and weight.nbytes <= CHUNK_BYTES:
            weight = HeldWeight(weight.array() - spelling.norm_offset)
        if tensor.endswith("ffn_gate_inp_shexp.weight") and weight.type.rank == 1:  # A matrix of one row.
            weight = reshaped(weight, (1, *weight.type.shape))
        weights[name] = recurrent.as_read(name, weight, where)
    return weights

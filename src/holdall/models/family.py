"""A family of architectures: its settings, its body and its heads, and the graph that they make."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from holdall.ir.graph import Graph
from holdall.ir.types import ValueType
from holdall.models.config import Config
from holdall.models.names import ANSWERS, BATCH_COUNT, FEATURES, FILL_MASK, GENERATION, PICTURES, SEQUENCES, TAGS
from holdall.models.net import Call, Net, Supply, Text
from holdall.ops.builder import GraphBuilder
from holdall.ops.tensor import Tensor

CLASS_ENDINGS = {
    GENERATION: "ForCausalLM",
    FILL_MASK: "ForMaskedLM",
    SEQUENCES: "ForSequenceClassification",
    TAGS: "ForTokenClassification",
    ANSWERS: "ForQuestionAnswering",
    PICTURES: "ForImageClassification",
    FEATURES: "Model",
}

# Each takes the `Call`, which for a model of text is a `Text`.
Body: TypeAlias = Callable[[Net, Any], Tensor]
Head: TypeAlias = Callable[[Net, Tensor, Any], Tensor | Mapping[str, Tensor]]


@dataclass(frozen=True)
class Family:
    """The definition of one `model_type` of Transformers.

    Attributes:
        name: The `model_type`.
        class_prefix: How the names of its classes start, as in `architectures`.
        body: Gives a vector for each token, patch or pixel.
        heads: For each task, what makes the logits or the named outputs from those vectors.
        defaults: The keys of config.json that it reads, with the value of each that a file leaves out.
        fixed: The keys of which it supports one value only.
        ignored: The keys that change nothing that it computes.
        base: The module that holds the body, in a model with a head.
        classes: The class for a task, where the name is not the usual one.
        synonyms: For each further name of a key, the one that it reads.
        section: The key that holds the settings, in a model of which only the text part is read.
        renamed: For each way in which files start a weight's name, how the model's own name starts.
        unadapted: How the names end of the matrices that get no new adapter.
        stored_parts: For a part of a weight's name, what Transformers writes in its place in files.
        picture: The channels, height and width of a picture, for a model that takes those and no tokens.
        text_base: What `base` is in the class that `AutoModelForCausalLM` gives, if that is the text part alone.
    """

    name: str
    class_prefix: str
    body: Body
    heads: Mapping[str, Head]
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    ignored: Collection[str] = ()
    base: str = "model"
    classes: Mapping[str, str] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    section: str | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)
    unadapted: tuple[str, ...] = ()
    stored_parts: Mapping[str, str] = field(default_factory=dict)
    picture: Callable[[Config], tuple[int | str, ...]] | None = None
    text_base: str | None = None

    def class_name(self, task: str) -> str:
        """The class of Transformers that does a task."""
        return self.classes.get(task, self.class_prefix + CLASS_ENDINGS[task])

    def own_name(self, name: str) -> str:
        """The name in the model of a weight or a module that has this one in a file."""
        for old, new in self.renamed.items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        return _with_parts(name, {stored: own for own, stored in self.stored_parts.items()})

    def stored_name(self, name: str) -> str:
        """The name under which Transformers saves a weight, which its older releases need."""
        return _with_parts(name, self.stored_parts)

    def body_prefix(self, task: str) -> str:
        """How the names of the body's weights start. A model with no head is the body itself."""
        outer = self.base.partition(".")[2] if task == FEATURES else self.base
        return f"{outer}." if outer else ""

    def build(
        self, config: Config, task: str, inputs: Mapping[str, ValueType], supply: Supply, is_training: bool
    ) -> tuple[Graph, Call]:
        """Builds the graph for a task, and returns it with its inputs, which know the shapes of the cache."""
        builder = GraphBuilder()
        with builder.active():
            call = (Call if self.picture else Text)({name: builder.input(name, each) for name, each in inputs.items()})
            net = Net(builder, config, supply, is_training, self.body_prefix(task))
            result = self.heads[task](net, self.body(net.body, call), call)
        graph = builder.finish({**({"logits": result} if isinstance(result, Tensor) else result), **call.presents})
        buffers = {name: each for name, each in builder.parameters.items() if name.endswith(BATCH_COUNT)}
        return replace(graph, parameters={**graph.parameters, **buffers}), call  # Only training reads those.


def _with_parts(name: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name

"""What a model is: the one description that every job reads.

Each fact comes from what the model declares, in its tuning record, its config.json or the names of its inputs and
outputs. Where it declares nothing, the fact comes from following its tokens through the graph, or from running it.
"""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from typing import Any

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.description import lookups
from holdall.description.decoder import Decoder, without_cache
from holdall.description.pipeline import SENTENCE_EMBEDDING, TextSettings, reranker_activation, text_settings
from holdall.description.signature import LOGITS, prediction_name, takes_text, token_input
from holdall.description.tuning import tuning_of
from holdall.formats.transformers.companions import CONFIG, MODULES, TOKENIZER_CONFIG
from holdall.ir.sizes import Shape, typical
from holdall.models.names import MASK, PAST
from holdall.ops.normalization import Softmax
from holdall.ops.pointwise import SIGMOID, Cast, Copy
from holdall.ops.views import Reshape, Transpose
from holdall.runtime import Options

_FEATURE_NAMES = (
    *("last_hidden_state", "token_embeddings", "pooler_output"),
    *(SENTENCE_EMBEDDING, "text_embeds", "image_embeds"),
)
_LENGTH_KEYS = ("model_max_length", "max_position_embeddings", "n_positions")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_NO_LIMIT = 1 << 30  # Transformers writes 1e30 where it knows none.


class Kind(StrEnum):
    """What a model's prediction holds."""

    LANGUAGE = "language"  # Logits over its own vocabulary, at each position.
    TAGS = "tags"  # A score for each class, at each position or pixel.
    CLASSES = "classes"  # A score for each class, or a number, for the whole example.
    FEATURES = "features"


class Description:
    """The facts about a model. Each is worked out when it is first asked for, since most jobs need few."""

    def __init__(self, model: Model) -> None:
        self._model, self._files, self.tuning = model, model.metadata, tuning_of(model)

    @cached_property
    def _config(self) -> dict[str, Any]:
        config = self._files.settings(CONFIG)
        text_part = config.get("text_config")
        return (
            text_part | config if isinstance(text_part, dict) and "pixel_values" not in self._model.inputs else config
        )

    def _is_declared(self, ending: str) -> bool:
        """Whether the name of the model's class in Transformers ends so. A new head may have outdated that."""
        classes = self._config.get("architectures")
        return isinstance(classes, list) and any(str(name).endswith(ending) for name in classes)

    @cached_property
    def _prediction(self) -> str | None:
        has_floats = any(each.dtype.kind == "f" for each in self._model.outputs.values())
        return prediction_name(self._model.graph) if has_floats else None

    @property
    def _shape(self) -> Shape:
        return self._model.graph.outputs[self._prediction].type.shape if self._prediction else ()

    @cached_property
    def kind(self) -> Kind:
        shape = self._shape
        if self.tuning.task in tuple(Kind):
            return Kind(self.tuning.task)
        if self._prediction in _FEATURE_NAMES or not shape:
            return Kind.FEATURES
        if len(shape) <= 2:
            return Kind.CLASSES
        is_vocabulary = len(shape) == 3 and shape[2] in (self.vocabulary_size, self._config.get("vocab_size"))
        if is_vocabulary and not self._is_declared("ForTokenClassification"):
            return Kind.LANGUAGE
        return Kind.TAGS if self._prediction == LOGITS or self.class_names else Kind.FEATURES

    @property
    def is_language_model(self) -> bool:
        return self.kind == Kind.LANGUAGE

    @property
    def is_tagger(self) -> bool:
        """Whether it gives a class to each token of a text."""
        return self.kind == Kind.TAGS and len(self._shape) == 3 and not self.gives_embeddings

    @property
    def gives_embeddings(self) -> bool:
        """Whether running it is for vectors: it ends in features, or its files deny that its `logits` are classes."""
        has_no_classes = self._config.get("id2label") == {} or MODULES in self._files
        return len(self._shape) in (2, 3) and (
            self.kind == Kind.FEATURES or (self.kind == Kind.TAGS and has_no_classes)
        )

    @cached_property
    def vocabulary_size(self) -> int | None:
        """How many different tokens the model has embeddings for."""
        tokens = token_input(self._model.graph)
        return lookups.vocabulary_size(self._model.graph, tokens) if tokens else None

    @cached_property
    def class_axis(self) -> int:
        """The prediction's axis of classes: the last, unless it is a picture or a volume with its channels first."""
        shape, labels = self._shape, self._config.get("id2label")
        if len(shape) < 4 or not isinstance(shape[1], int):
            return -1
        if not isinstance(shape[-1], int):
            return 1
        if isinstance(labels, dict) and (shape[1] == len(labels)) != (shape[-1] == len(labels)):
            return 1 if shape[1] == len(labels) else -1
        pictures = (x.type.shape for x in self._model.graph.inputs.values() if x.type.rank == len(shape))
        are_alike = (typical(x[1]) < typical(x[-1]) and x[-1] * shape[-2] == x[-2] * shape[-1] for x in pictures)
        return 1 if any(are_alike) else -1

    @property
    def class_count(self) -> int | None:
        """The size of the prediction's axis of classes, if that is a number."""
        return size if self._shape and isinstance(size := self._shape[self.class_axis], int) else None

    @property
    def example_outputs(self) -> int | None:
        """How many scores the model gives a whole example."""
        return self.class_count if self.kind == Kind.CLASSES and len(self._shape) == 2 else None

    @cached_property
    def class_names(self) -> tuple[str, ...] | None:
        """The names in `id2label`, if there is one for each score."""
        names, numbers = self._config.get("id2label"), range(self.class_count or 0)
        if not numbers or not isinstance(names, dict) or len(names) != len(numbers):
            return None
        return tuple(str(names[str(x)]) for x in numbers) if set(names) == set(map(str, numbers)) else None

    @property
    def is_multi_label(self) -> bool:
        return self._config.get("problem_type") == "multi_label_classification"

    @cached_property
    def activation(self) -> str | None:
        """The "softmax" or "sigmoid" that the prediction ends in, so that it holds probabilities and not logits."""
        node = self._model.graph.outputs[self._prediction].node if self._prediction else None
        while node and isinstance(node.primitive, Reshape | Transpose | Cast | Copy):
            node = node.inputs[0].node
        last = node.primitive if node else None
        return "softmax" if isinstance(last, Softmax) else "sigmoid" if last == SIGMOID else None

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The columns of the table that the model was tuned on."""
        return self.tuning.text_columns

    @property
    def embedding_settings(self) -> TextSettings | None:
        """How texts are prepared, for an embedding model or a reranker that came from sentence-transformers."""
        is_declared = MODULES in self._files and (self.gives_embeddings or self.reranker_activation)
        return text_settings(self._files) if is_declared else None

    @cached_property
    def reranker_activation(self) -> str | None:
        """For a model that is declared to score pairs of texts, what makes a score of its logit, such as "Sigmoid"."""
        return reranker_activation(self._files) if self.example_outputs == 1 else None

    @property
    def pad_token(self) -> int | None:
        """The token that the model itself takes for padding."""
        number = self._config.get("pad_token_id")
        return number if isinstance(number, int) and 0 <= number < 1 << 31 else None

    @property
    def pads_left(self) -> bool:
        """Whether the model may score a text by its last position, so that padding has to go before the text."""
        if self.kind != Kind.CLASSES or MASK in self._model.source.defaults:  # Our own families go by the mask.
            return False
        finds_no_padding = self._is_declared("ForSequenceClassification") and self.pad_token is None
        return finds_no_padding or self._files.settings(TOKENIZER_CONFIG).get("padding_side") == "left"

    @cached_property
    def declared_length(self) -> int | None:
        """The most tokens that the model was made for, if its files say."""
        stated = map((self._config | self._files.settings(TOKENIZER_CONFIG)).get, _LENGTH_KEYS)
        return min((each for each in stated if isinstance(each, int) and 0 < each < _NO_LIMIT), default=None)

    @property
    def short_rotation_length(self) -> int | None:
        """The length beyond which all of a text's positions are rotated otherwise, for a model with longrope."""
        rope, key = self._config.get("rope_scaling") or self._config.get("rope_parameters"), _ORIGINAL_LENGTH
        length = self._config.get(key) or rope.get(key) if isinstance(rope, dict) and "long_factor" in rope else None
        return length if isinstance(length, int) else None

    @cached_property
    def longest_input(self) -> int | None:
        """The most tokens that the model can run on, if its graph sets a limit."""
        model = without_cache(self._model)
        if not takes_text(model):
            return None
        token = next(each for each in (max((self.vocabulary_size or 0) // 2, 1), 0) if each != self.pad_token)
        return lookups.longest_input(model, str(token_input(model.graph)), token)

    def is_causal(self, options: Options) -> bool:
        """Whether no position's logits depend on later tokens. `options` give the threads and disk for a probe.

        A model that takes more than text cannot be probed, and counts as causal unless it is declared masked.
        """
        config, model = self._config, self._model
        if self.tuning.is_causal is not None:
            return self.tuning.is_causal
        # The family of BERT has such a class too, which looks ahead unless it is told that it is a decoder.
        is_decoder = config.get("is_decoder", "type_vocab_size" not in config) and config.get("is_causal", True)
        has_cache = Decoder(model).cache or any(name.startswith(PAST) for name in model.source.defaults)
        is_decoder = is_decoder and not config.get("use_bidirectional_attention")
        if has_cache or (self._is_declared("ForCausalLM") and is_decoder):
            return True
        if self._is_declared("ForMaskedLM") and self.is_language_model:
            return False
        if not takes_text(model) or len(self._shape) != 3:
            return True
        from holdall.description.causality import looks_ahead

        vocabulary = self.vocabulary_size or self.class_count or 2
        return not looks_ahead(model, str(token_input(model.graph)), vocabulary, self.longest_input, options)

    def require_causal(self, options: Options, job: str, way_out: str) -> None:
        if not self.is_causal(options):
            raise InputError(
                f"{job} needs a causal language model, and this one is not causal: like BERT, it sees the tokens that "
                f"it is to predict; {way_out}"
            )


def describe(model: Model) -> Description:
    return Description(model)

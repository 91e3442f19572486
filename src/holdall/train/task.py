"""What is trained: the model's head for the classes, the weights that are not frozen, and any adapters."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from holdall.api.model import Model, transformed, with_metadata
from holdall.base.errors import InputError
from holdall.description import Kind, describe
from holdall.description.decoder import as_trained, without_cache
from holdall.description.encoders import as_reranker
from holdall.description.signature import CONTINUING
from holdall.description.tuning import Tuning, tuning_of, with_tuning
from holdall.formats.dispatch import family_of
from holdall.formats.merging import Adapted, Adapter, adapted_among
from holdall.formats.transformers.companions import CONFIG, is_of_pipeline
from holdall.ir.graph import Graph, Parameter
from holdall.ir.weights import HeldWeight, Weights
from holdall.ops.functional import RANDOM_KEY, key_of_seed
from holdall.optim.base import checked_count
from holdall.rewrite.adapters import Rows, adaptable
from holdall.runtime import Options
from holdall.train.head import NO_POOL, POOLS, head_weights, output_layer, with_head
from holdall.train.lora import Adapters, Lora, matrix_shape, with_new_adapter
from holdall.train.names import Patterns, known_names, matching

MOST_OUTPUTS = 1_000_000
_PROBLEM_TYPES = {  # In Transformers' words.
    "cross_entropy": "single_label_classification",
    "mse": "regression",
    "bce": "multi_label_classification",
}
FRESH_KEYS = 1 << 40  # How far the keys of new weights lie from those of dropout.


class Task:
    """A model prepared for training. `model` is the one that is saved, and `working`, with any adapters, trains."""

    def __init__(
        self,
        model: Model,
        *,
        classes: int | Sequence[str] | None,
        pool: str | None,
        freeze: Patterns,
        train_only: Patterns,
        lora: Lora,
        seed: int | None,
    ) -> None:
        if pool not in (None, *POOLS, NO_POOL):
            raise InputError(f"pool is {' or '.join(map(repr, (*POOLS, NO_POOL)))}, but got {pool!r}")
        if pool and classes is None:
            raise InputError("pool is for a new head, and this model keeps its own; leave it out, or give classes")
        key = key_of_seed(seed or 0) + FRESH_KEYS
        self.original, self._seed, self._pool, lora = model, seed, pool, lora.checked()
        self.model = model if classes is None else _for_classes(model, classes, pool, key)
        self.classes = describe(self.model).class_count or 0
        self.working, self.head = as_trained(self.model), head_weights(self.model)
        self.adapters: Adapters | None = None
        carried = {name: x for name, x in adapted_among(self.model.store).items() if name in self.model.weights}
        if lora.rank is None and not carried:
            lora.require_unused()
            if freeze is None and train_only is None:
                return
        names = known_names(self.model)
        chosen = matching(names, train_only, "train_only") or set(names)
        chosen = chosen.union(() if classes is None else self.head) - matching(names, freeze, "freeze")
        if carried or lora.rank:
            lora.require_like(carried)
            before = model.adapter or Adapter()
            weights = carried or _new_adapters(self.working, chosen.difference(self.head), lora, key + 1)
            self.adapters = Adapters(weights, before.dropout if lora.dropout is None else lora.dropout)
            self.working = self.adapters.added_to(self.working, trains=True)
            factors = [each for name, pair in self.adapters.of.items() if name in chosen for each in pair[:2]]
            chosen = chosen.intersection([*self.head, *before.whole]).difference(weights).union(factors)
        if not chosen:
            raise InputError(f"there is nothing to train: all {len(names)} trainable weights are frozen")
        self.working = transformed(self.working, partial(_training_only, chosen))

    @property
    def judged(self) -> Model:
        """The model to evaluate: `working` as it would be served, with a file's dropout off and statistics fixed."""
        served = without_cache(self.model)
        return self.adapters.added_to(served, trains=False) if self.adapters else served

    @property
    def identity(self) -> dict[str, object]:
        """What a checkpoint must agree on, beside the names and types of its weights."""
        adapters = self.adapters
        return {
            "lora": adapters and adapters.rank,
            "lora_alpha": adapters.scale * adapters.rank if adapters and adapters.scale != 1 else None,
            "lora_dropout": (adapters and adapters.dropout) or None,
            "pool": self._pool,
        }

    @property
    def seeded_key(self) -> Weights:
        """The key for dropout that takes the place of the model's own, if there is a seed."""
        if self._seed is None:
            return {}
        key = HeldWeight(np.array(key_of_seed(self._seed), np.int64))
        return {name: key for name in self.working.weights if name == RANDOM_KEY.name}

    def require_loss(self, loss: str, options: Options) -> None:
        """Refuses a loss that this model would satisfy without learning anything."""
        if loss in CONTINUING:
            way_out = "train it on labels, or name a model such as GPT-2 or Llama"
            describe(self.model).require_causal(options, loss, way_out)

    def tuned(self, weights: Weights, loss: str) -> Model:
        """The model to save: `model` with the trained numbers, and declaring what the loss has made of it."""
        model = replace(self.model, store={name: weights[name] for name in self.model.store})
        if self.adapters:
            model = self._with_adapters(model, self.adapters, weights)
        if loss in CONTINUING:
            return with_tuning(model, tuning_of(model)._replace(is_causal=True))
        if loss == "bce" and describe(model).example_outputs == 1 and len(tuning_of(model).text_columns) == 2:
            model = as_reranker(model)
        config = model.metadata.settings(CONFIG)
        is_implied = loss != "bce" and config.get("problem_type") is None  # By the number of outputs.
        if loss not in _PROBLEM_TYPES or is_implied or config.get("problem_type") == _PROBLEM_TYPES[loss]:
            return model
        config["problem_type"] = _PROBLEM_TYPES[loss]
        return with_metadata(model, {CONFIG: json.dumps(config)})

    def _with_adapters(self, model: Model, adapters: Adapters, weights: Weights) -> Model:
        """Gives a model its trained adapters. They are merged if it came in a format that cannot keep them apart."""
        before = self.original.adapter
        kept_apart = before is not None or model.origin is not None
        whole = tuple(dict.fromkeys([*(before.whole if before else ()), *self.head]))
        store = {**model.store, **adapters.trained(weights, kept_apart=kept_apart)}
        return replace(model, store=store, adapter=Adapter(whole, adapters.dropout, True) if kept_apart else None)


def _for_classes(model: Model, classes: int | Sequence[str], pool: str | None, key: int) -> Model:
    if isinstance(classes, Collection) and not isinstance(classes, str):
        names = [str(name) for name in classes]
    else:
        if (count := checked_count("classes", classes)) > MOST_OUTPUTS:
            raise InputError(f"a new head has at most {MOST_OUTPUTS:,} classes, but got {count:,}")
        names = [str(number) for number in range(count)]
    if not 0 < len(names) == len(set(names)):
        raise InputError(f"classes is a number or a list of different names, but got {classes!r}")
    config = model.metadata.settings(CONFIG)
    config.update(id2label=dict(enumerate(names)), label2id={name: number for number, name in enumerate(names)})
    files = model.metadata.changed({CONFIG: json.dumps(config)}, dropped=[*filter(is_of_pipeline, model.metadata)])
    headed = with_head(without_cache(model), len(names), pool, key, files)
    [logits] = headed.graph.outputs.values()
    before = tuning_of(model)
    kind = Kind.CLASSES if logits.type.rank == 2 else Kind.TAGS
    return with_tuning(headed, Tuning(kind, None, before.text_columns, before.max_length))


def _training_only(names: set[str], graph: Graph) -> Graph:
    parameters = {name: Parameter(each.value, name in names) for name, each in graph.parameters.items()}
    return replace(graph, parameters=parameters)


def _new_adapters(model: Model, chosen: set[str], lora: Lora, key: int) -> dict[str, Adapted]:
    layer = output_layer(model.graph, describe(model).kind)
    passed_over = own.architecture.family.unadapted if (own := family_of(model.source)) else ()
    inner = {name for name in chosen - set(layer.weights if layer else ()) if not name.endswith(passed_over)}
    targets = {name: x[-1] for name, x in adaptable(model.graph).items() if name in inner and Rows.TOKENS not in x}
    if not targets:
        raise InputError(
            f"lora adapts linear layers and convolutions before the output layer, but none of the {len(chosen)} "
            "weights that may train is one; leave lora out, or freeze less"
        )
    rank, widest = lora.rank or 0, max(min(matrix_shape(model.store[name], rows)) for name, rows in targets.items())
    if rank > widest:
        raise InputError(f"lora is {rank}, but no matrix here has a rank above {widest}; 8 is a usual choice")
    scale = (lora.alpha or rank) / rank
    return {
        name: with_new_adapter(model.store[name], rows, rank, scale, key + index)
        for index, (name, rows) in enumerate(targets.items())
    }

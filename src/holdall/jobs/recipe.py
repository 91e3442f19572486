"""What a fine-tuning trains and how, and the `Training` that this comes to for some examples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import Examples
from holdall.description import Kind, describe
from holdall.description.encoders import as_embedder
from holdall.description.family import for_task
from holdall.description.padding import with_pad_token
from holdall.description.signature import LABELS, PAIRED
from holdall.formats.dispatch import family_of
from holdall.jobs.data import loss_of, masked_for
from holdall.jobs.settings import Resources, Settings, checked_seed, require_choice
from holdall.models.names import FEATURES
from holdall.optim import SGD, Adam, AdamW, AdamW8bit, Optimizer
from holdall.optim.base import checked_setting
from holdall.train.class_weights import CLASS_WEIGHTS, balanced_weights
from holdall.train.head import NO_POOL, POOLS
from holdall.train.losses import DPO_BETA, ELEMENTWISE, JOB_LOSSES, Loss
from holdall.train.names import Patterns
from holdall.train.rounding import DTYPES
from holdall.train.trainer import FINE_TUNING_RATE, Trainer
from holdall.train.training import Training

OPTIMIZERS = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "adamw8bit": AdamW8bit}
DEFAULT_OPTIMIZER, DEFAULT_EPOCHS = "adamw", 3
_AS_FOR_TRAINER = (
    *("classes", "pool", "freeze", "train_only", "lora", "lora_alpha", "lora_dropout"),
    *("warmup", "schedule", "clip_norm", "weight_decay", "dtype", "seed"),
)


@dataclass
class Recipe(Settings):
    """The settings that decide what a fine-tuning computes. Most mean what they do for `Trainer`."""

    loss: str | None = None
    class_weights: str | None = None
    dpo_beta: float | None = None
    optimizer: str | Optimizer | None = None
    lr: float | None = None
    classes: int | Sequence[str] | None = None
    pool: str | None = None
    freeze: Patterns = None
    train_only: Patterns = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    warmup: float | str = 0
    schedule: str = "constant"
    clip_norm: float | None = None
    weight_decay: float | None = None
    dtype: str | None = None
    steps: int | None = None
    epochs: int | None = None
    shuffle: bool = True
    augment: bool = True
    seed: int = 0
    eval_every: int | None = None
    keep_best: str | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        self._check_counts("steps", "epochs", "eval_every", "patience")
        if self.keep_best is None and self.patience:
            self.keep_best = "loss"
        self.seed = checked_seed(self.seed)
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("class_weights", self.class_weights, CLASS_WEIGHTS)
        require_choice("loss", self.loss, JOB_LOSSES)
        if self.dpo_beta is not None and not checked_setting("dpo_beta", self.dpo_beta):
            raise InputError(f"a dpo_beta of 0 would stop all learning; leave it out for {DPO_BETA}")
        if self.steps and self.epochs:
            raise InputError("steps and epochs both say how long to train; give one of them")
        if isinstance(self.optimizer, Optimizer):
            if self.lr not in (None, self.optimizer.lr):
                raise InputError(f"lr is {self.lr}, but the optimizer has a rate of {self.optimizer.lr}; leave lr out")
        else:
            self.optimizer = self.optimizer.lower() if isinstance(self.optimizer, str) else self.optimizer
            require_choice("optimizer", self.optimizer, OPTIMIZERS)

    def training(self, model: Model, loss: str | Loss, resources: Resources, **changed: Any) -> Training:
        """Opens it through `Trainer`, so that a setting means what the argument of its name does there."""
        loss = (loss if isinstance(loss, Loss) else Loss(loss))._replace(beta=float(self.dpo_beta or DPO_BETA))
        if self.dpo_beta is not None and loss.name != "dpo":
            raise InputError(f"--dpo-beta is for dpo, but the loss is {loss.name}; leave it out")
        if self.lora_dropout and loss.name == "dpo":
            raise InputError("dpo compares two models without dropout; leave --lora-dropout out")
        if loss.name in PAIRED:
            if self.classes is not None:
                raise InputError(f"--classes is for a new head, and {loss.name} trains embeddings; leave it out")
            require_choice("pool", self.pool, POOLS)
            model, changed = as_embedder(model, self.pool), changed | {"pool": None}
        optimizer, named = self.optimizer, cast(str, loss)
        if not isinstance(optimizer, Optimizer):
            optimizer = OPTIMIZERS[optimizer or DEFAULT_OPTIMIZER](lr=FINE_TUNING_RATE if self.lr is None else self.lr)
        own = {name: getattr(self, name) for name in _AS_FOR_TRAINER}
        return Trainer(model, named, optimizer, **(resources.session_settings | own | changed))._training

    def training_for(self, examples: Examples, model: Model, resources: Resources, **changed: Any) -> Training:
        """A training with the examples' loss, and with a new head if they or the settings call for one."""
        classes, names = self.classes, examples.class_names
        if names and (examples.has_new_classes or classes):
            if classes not in (None, len(names), names, [*names]):
                found = len(names) if isinstance(classes, int) else ", ".join(names)
                raise InputError(f"--classes is {classes}, but the data has {found}; leave the flag out")
            classes = names
        pool, labels = self.pool, examples.types(1)[0].get(LABELS)
        if pool in POOLS and examples.loss == "cross_entropy" and labels is not None and labels.shape[1:] > (1,):
            raise InputError("--pool gives an example one class, but the data has one for each token; leave it out")
        if classes and not pool and labels is not None:
            is_per_example = len(labels.shape) <= 1 + (examples.loss in ELEMENTWISE)
            is_tagger = describe(model).kind == Kind.TAGS
            if not is_per_example:
                pool = None if is_tagger else NO_POOL
            elif not family_of(model.source):
                pool = "mean"
            elif is_tagger:  # With its head, it would get a new one of that kind.
                model = for_task(model, FEATURES, 0)
        model = examples.recorded_in(model)
        model = with_pad_token(model, examples.pad_token) if classes or examples.loss in PAIRED else model
        model = masked_for(model, examples)  # Only now, since Transformers needs the padding token even with a mask.
        weights = balanced_weights(examples) if self.class_weights else None
        loss = loss_of(examples)._replace(is_weighted=examples.is_grouped, class_weights=weights)
        return self.training(model, loss, resources, classes=classes, pool=pool, **changed)

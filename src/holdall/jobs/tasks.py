"""The training that the flags and the data ask for."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.cli.arguments import DEFAULT_OPTIMIZER, OPTIMIZERS, TASK_FLAGS
from holdall.data.examples import Examples
from holdall.description import Kind, describe
from holdall.description.padding import with_pad_token
from holdall.description.signature import LABELS
from holdall.jobs.sessions import session_options
from holdall.optim import Optimizer
from holdall.train.head import NO_POOL
from holdall.train.trainer import Trainer
from holdall.train.training import Training


def new_training(model: Model, loss: str, optimizer: Optimizer, arguments: Namespace, **options: Any) -> Training:
    """Through the library's door, so that a flag means what the argument of its name does."""
    return Trainer(model, loss, optimizer, **{**session_options(arguments), **options})._training


def open_training(model: Model, loss: str, rate: float, arguments: Namespace, **more: Any) -> Training:
    optimizer = OPTIMIZERS[arguments.optimizer or DEFAULT_OPTIMIZER](lr=rate)
    task = {name: getattr(arguments, name) for name in TASK_FLAGS}
    return new_training(model, loss, optimizer, arguments, **{**task, **more})


def open_training_for(examples: Examples, model: Model, rate: float, arguments: Namespace, **more: Any) -> Training:
    """With their loss, and with a new head if they or the flags call for one."""
    classes, names = arguments.classes, examples.class_names
    if names and (examples.has_new_classes or classes):
        if classes not in (None, len(names)):
            raise InputError(f"--classes is {classes}, but the data has {len(names)}; leave the flag out")
        classes = names
    labels = examples.types(1)[0].get(LABELS)
    is_per_example = labels is not None and len(labels.shape) <= 1 + (examples.loss == "mse")
    pool = arguments.pool
    if classes and not pool and labels is not None:
        pool = "mean" if is_per_example else None if describe(model).kind == Kind.TAGS else NO_POOL
    model = examples.recorded_in(model)
    model = with_pad_token(model, examples.pad_token) if classes else model
    return open_training(model, str(examples.loss), rate, arguments, classes=classes, pool=pool, **more)

"""`Trainer`: batches in, losses out."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from holdall.decoders import as_trained
from holdall.errors import HoldallError, InputError
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ir.weights import HeldWeight, Weight
from holdall.model import Model, Shapes
from holdall.ops.functional import RANDOM_KEY, key_of_seed
from holdall.optim import AdamW, Optimizer
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.pipeline import optimized
from holdall.runtime import Options, Plan, Session
from holdall.train.losses import LossFunction
from holdall.train.objectives import CustomObjective, NamedObjective, Objective
from holdall.train.step import LOSS, RATE, Target, TrainingStep, training_step

StepBuilder: TypeAlias = Callable[[Graph, Mapping[str, Target]], TrainingStep]

FINE_TUNING_RATE = 5e-5  # PyTorch's default of 1e-3 ruins a pretrained model.


class Trainer:
    """Trains a copy of a model's weights. The model itself never changes.

    Args:
        loss: "cross_entropy", "causal_lm", "mse", or a function of (outputs, batch) written in ops.
        optimizer: By default, AdamW at 5e-5. Its `lr` may be changed between steps.
        seed: Decides the masks of a captured model's dropout.

    The other options are those of `compile`.
    """

    def __init__(
        self,
        model: Model,
        loss: str | LossFunction = "cross_entropy",
        optimizer: Optimizer | None = None,
        *,
        budget: int | str | None = None,
        threads: int | None = None,
        spill: bool = True,
        spill_dir: str | os.PathLike[str] | None = None,
        rewriter: RewriterConfig | None = None,
        optimize: bool = True,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Trainer takes a Model from ha.load or ha.capture, but got a {type(model).__name__}")
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"optimizer is an object such as ha.optim.AdamW(lr=5e-5), but got {optimizer!r}")
        self._given, model = model, as_trained(model)
        self._model, self._optimizer = model, optimizer or AdamW(FINE_TUNING_RATE)
        self._seeded_key = _seeded_key(model, seed)
        self._options = Options(budget, threads, spill, spill_dir, optimize, rewriter)
        self._objective: Objective = CustomObjective(model, loss) if callable(loss) else NamedObjective(model, loss)
        self._step: StepBuilder = partial(
            training_step,
            loss_function=self._objective.loss,
            optimizer=self._optimizer,
            rewriter=self._options.rewriter,
        )
        self._opened: Session | None = None
        self._targets: Mapping[str, Target] = {}
        self._trained: list[str] = []
        self._has_stepped = self._is_closed = False
        if not callable(loss):
            self._session_for({})

    @property
    def model(self) -> Model:
        """The model with its weights as they stand. Later steps do not change it, and neither does `close`."""
        self._require_open()
        weights = self._opened.weights if self._opened else self._model._store
        return self._given._with_store({name: weights[name] for name in self._given._store})

    @property
    def graph(self) -> Graph:
        """One step: forward, backward and the updates. It is built again when asked for, so as to take no room."""
        return optimized(self._step(self._model.graph, self._targets).graph, self._options.rewriter)

    def plan(self, shapes: Shapes) -> Plan:
        """The plan of a step on a batch of these shapes. It runs nothing."""
        return self._session_for(self._objective.stand_ins(shapes)).plan(self._feed_shapes(shapes))

    def step(self, batch: Mapping[str, ArrayLike]) -> float:
        """Updates the weights once, and returns the loss from before the update.

        Raises:
            InputError, BudgetError, DivergedError: No weight has changed, and the trainer can go on.
        """
        feed = self._objective.completed(_as_arrays(batch))
        session = self._session_for(feed)
        had_stepped, self._has_stepped = self._has_stepped, True
        try:
            return float(session.run({**feed, RATE: np.array(self._optimizer.lr)})[LOSS])
        except HoldallError:
            self._has_stepped = had_stepped
            raise

    def close(self) -> None:
        """Gives back the trainer's memory and spill file. Take `model` first."""
        if self._opened:
            self._opened.close()
        self._opened, self._is_closed = None, True

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("this trainer is closed and its weights are gone; take trainer.model before closing")

    @property
    def _session(self) -> Session:
        return self._opened or self._session_for({})

    def _session_for(self, batch: Mapping[str, Array]) -> Session:
        """A custom loss learns what a batch holds from the first one."""
        self._require_open()
        targets = self._targets if self._has_stepped else self._objective.targets(batch)
        if self._opened is None or targets != self._targets:
            step = self._step(self._model.graph, targets)
            store = {**self._model._store, **step.state, **self._seeded_key}
            self._opened = Session(
                step.graph, store, self._options, partial(_graph_for, self._model, targets, self._step)
            )
            self._targets, self._trained = targets, step.trained
        return self._opened

    def _feed_shapes(self, shapes: Shapes) -> Shapes:
        return {**self._objective.completed_shapes(shapes), RATE: ()}


def _seeded_key(model: Model, seed: int | None) -> dict[str, Weight]:
    if seed is None:
        return {}
    key = HeldWeight(np.array(key_of_seed(seed), np.int64))
    return {name: key for name in model.weights if name == RANDOM_KEY.name}


def _graph_for(model: Model, targets: Mapping[str, Target], step: StepBuilder, shapes: Shapes) -> Graph:
    """Not a method, so that a session does not keep its trainer, and both go with the last reference."""
    bound = model._graph_for({name: shapes[name] for name in model.inputs})
    return step(bound, {name: target.bound(shapes[name]) for name, target in targets.items()}).graph


def _as_arrays(batch: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(batch, Mapping):
        raise InputError(f"a batch is a dictionary from names to arrays, but got a {type(batch).__name__}")
    arrays = {}
    for name, value in batch.items():
        try:
            arrays[name] = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name!r} in the batch is no array of numbers: {error}") from None
    return arrays

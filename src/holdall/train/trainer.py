"""`Trainer`: batches in, losses out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from holdall.errors import HoldallError, InputError
from holdall.formats.payloads import elements
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ir.weights import HeldWeight, Weight, Weights
from holdall.model import Model
from holdall.ops.functional import RANDOM_KEY, key_of_seed
from holdall.optim import AdamW, Optimizer
from holdall.optim.base import checked_setting
from holdall.optim.schedule import Schedule
from holdall.ranks import Ranks, world
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.pipeline import optimized
from holdall.runtime import Options, Plan, Session
from holdall.runtime.feeds import Shapes
from holdall.train import checkpoints
from holdall.train.losses import LossFunction
from holdall.train.names import Patterns
from holdall.train.objectives import CustomObjective, NamedObjective, Objective
from holdall.train.step import LOSS, RATE, SHARE, STEP_COUNT, Target, TrainingStep, graph_for, training_step
from holdall.train.task import Task

if TYPE_CHECKING:
    from holdall.train.evaluation import Evaluator

StepBuilder: TypeAlias = Callable[[Graph, Mapping[str, Target]], TrainingStep]

FINE_TUNING_RATE = 5e-5  # PyTorch's default of 1e-3 ruins a pretrained model.


class Trainer:
    """Trains a copy of a model's weights. The model itself never changes.

    Args:
        loss: "cross_entropy", "causal_lm", "mse", or a function of (outputs, batch) written in ops.
        optimizer: By default, AdamW at 5e-5. Its `lr` may be changed between steps.
        classes: Their number or their names. The model gets a new head for them.
        pool: What that head reads of a vector for each position: their "mean", or "cls" for the first.
        freeze, train_only: Patterns for the names of weights, such as "embeddings" or "layer.[0-3]".
        lora: The rank of adapters, which train in place of the layers' own weights and are merged in `model`.
        warmup: The steps over which the rate rises from 0, or below 1 their share of `steps`.
        schedule: "constant", or "linear" or "cosine", which bring the rate down to 0 after `steps`.
        clip_norm: The most that the norm of all gradients together may be.
        weight_decay: In place of the optimizer's own.
        seed: Decides the first values of a new head and of adapters, and the masks of dropout.

    The other options are those of `compile`. With `rewriter.auto_parallel`, every rank of an MPI job makes the same
    calls, each with its own part of the batch.
    """

    def __init__(
        self,
        model: Model,
        loss: str | LossFunction = "cross_entropy",
        optimizer: Optimizer | None = None,
        *,
        classes: int | Sequence[str] | None = None,
        pool: str | None = None,
        freeze: Patterns = None,
        train_only: Patterns = None,
        lora: int | None = None,
        warmup: float = 0,
        schedule: str = "constant",
        steps: int | None = None,
        clip_norm: float | None = None,
        weight_decay: float | None = None,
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
        if clip_norm is not None and not checked_setting("clip_norm", clip_norm):
            raise InputError("a clip_norm of 0 would stop all learning; leave it out for no clipping")
        self._original, self._optimizer = model, optimizer or AdamW(FINE_TUNING_RATE)
        self._schedule = Schedule(schedule, warmup, steps)
        self._task = Task(
            model, classes=classes, pool=pool, freeze=freeze, train_only=train_only, lora=lora, seed=seed or 0
        )
        self._model = model = self._task.working
        self._seeded_key = _seeded_key(model, seed)
        self._options = Options(budget, threads, spill, spill_dir, optimize, rewriter)
        self._replicas = self._options.rewriter._replicas() if self._options.rewriter else 1
        self._objective: Objective = CustomObjective(model, loss) if callable(loss) else NamedObjective(model, loss)
        self._step: StepBuilder = partial(
            training_step,
            loss_function=self._objective.loss,
            optimizer=self._optimizer if weight_decay is None else self._optimizer._with_weight_decay(weight_decay),
            rewriter=self._options.rewriter,
            clip_norm=clip_norm,
            is_replica=self._replicas > 1,
        )
        self._kind: dict[str, object] = {"loss": self._objective.name, "optimizer": type(self._optimizer).__name__}
        self._kind |= {"lora": lora and int(lora), "pool": pool}
        self._opened: Session | None = None
        self._evaluator: Evaluator | None = None
        self._evaluation_bytes: int | None = None  # In place of the budget.
        self._targets: Mapping[str, Target] = {}
        self._trained: list[str] = []
        self._changing: list[str] = []
        self._restored: Weights = {}  # A checkpoint's, until a step has taken them in.
        self._has_stepped = self._is_closed = False
        if not callable(loss):
            self._session_for({})

    @property
    def model(self) -> Model:
        """The model with its weights as they stand. Later steps do not change it, and neither does `close`."""
        return self._task.tuned(self._weights)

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
        return self._take_step(batch, counts=True)

    def evaluate(self, batches: Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]]) -> dict[str, float]:
        """The `loss` over one batch or many, with `accuracy` or `perplexity` where it has one. No weight changes."""
        self._require_open()
        if self._evaluator is None:
            from holdall.train.evaluation import Evaluator

            weights, options = self._weights, self._options
            if self._opened:
                self._opened.free_arena()
                self._opened.weights.release()
                weights = self._opened.weights.in_place()
                options = replace(options, budget=self._evaluation_bytes or self._opened.budget)
            self._evaluator = Evaluator(self._task.judged, self._objective, weights, options)
        several = batches if isinstance(batches, Iterable) and not isinstance(batches, Mapping) else [batches]
        return self._evaluator.figures(map(_as_arrays, several), self._ranks)

    def save_checkpoint(self, folder: str | os.PathLike[str], *, data: str = "") -> None:
        """Saves all that changes in training. `data` is any text that stands for the data set, such as a checksum."""
        with self._ranks.together():
            checkpoint = self._checkpoint(data)
            if self._ranks.rank == 0:
                with checkpoints.locked(folder):
                    checkpoint.write(folder)

    def load_checkpoint(self, folder: str | os.PathLike[str], *, data: str = "") -> int:
        """Goes back or on to a checkpoint of the same model, options and `data`. Returns the steps that it had done."""
        with self._ranks.together():
            self._restore(checkpoints.read(folder), folder, data)
        return self._steps_done

    def close(self) -> None:
        """Gives back the trainer's memory and spill file. Take `model` first."""
        self._end_evaluation()
        if self._opened:
            self._opened.close()
        self._opened, self._is_closed = None, True

    def _take_step(self, batch: Mapping[str, ArrayLike], *, counts: bool) -> float:
        """A rank that has no example of a short batch runs one that does not count."""
        with self._ranks.together():
            feed = self._objective.completed(_as_arrays(batch))
            session, settings = self._session_for(feed), {RATE: np.array(self._rate)}
            if self._replicas > 1:
                terms = self._ranks.gathered(self._objective.terms(feed) * counts)[:, 0]
                settings[SHARE] = np.array(terms[self._ranks.rank] * len(terms) / max(terms.sum(), 1))
            self._end_evaluation()
            had_stepped, self._has_stepped = self._has_stepped, True
            try:
                loss = float(session.run({**feed, **settings})[LOSS])
            except HoldallError:
                self._has_stepped = had_stepped
                raise
        self._restored = {}
        return loss

    @property
    def _weights(self) -> Weights:
        self._require_open()
        return self._opened.weights if self._opened else {**self._model._store, **self._restored}

    @property
    def _steps_done(self) -> int:
        count = self._weights.get(STEP_COUNT)
        return int(elements(count, 0, 1)[0]) if count else 0

    @property
    def _rate(self) -> float:
        """Of the next step."""
        return self._optimizer.lr * self._schedule.share(self._steps_done)

    @cached_property
    def _ranks(self) -> Ranks:
        """Joined at first need, so that a step for many replicas can be planned without them."""
        if self._replicas == 1:
            return Ranks()
        ranks = world(self._replicas)
        if not ranks.agree_on(self._fingerprint, len(self._model.graph.nodes)):
            raise InputError("the ranks have different models or options; give each the same")
        return ranks

    @cached_property
    def _fingerprint(self) -> int:
        return checkpoints.model_fingerprint(self._original)

    def _identity(self, data: str) -> dict[str, object]:
        return {"model": self._fingerprint, **self._kind, "data": str(data)}

    def _checkpoint(self, data: str) -> checkpoints.Checkpoint:
        weights, names = self._weights, self._changing or self._restored
        if not names:
            raise InputError("a trainer with a custom loss has no state to save until it has taken a step")
        notes = {"lr": self._optimizer.lr}
        return checkpoints.Checkpoint({name: weights[name] for name in names}, self._identity(data), notes)

    def _restore(self, saved: checkpoints.Checkpoint, folder: checkpoints.Folder, data: str) -> None:
        self._require_open()
        saved.require_identity(self._identity(data), folder)
        if self._opened:
            checkpoints.require_same_weights(saved.weights, self._checkpoint(data).weights)
        self._end_evaluation()
        if self._opened:
            self._opened.weights.assign(saved.weights, spill=self._options.spill and self._opened.budget is not None)
        self._restored, self._optimizer.lr = saved.weights, saved.notes.get("lr", self._optimizer.lr)
        if not self._ranks.agree_on(self._steps_done):
            raise InputError(f"the ranks see different checkpoints in {os.fspath(folder)!r}; use a shared folder")

    def _end_evaluation(self) -> None:
        if self._evaluator:
            self._evaluator.close()
        self._evaluator = None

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
            if self._restored:
                checkpoints.require_same_weights(self._restored, {name: store[name] for name in step.graph.updates})
            rebuild = partial(graph_for, self._model, targets, partial(_step_graph, self._step))
            self._opened = Session(step.graph, {**store, **self._restored}, self._options, rebuild)
            self._targets, self._trained, self._changing = targets, step.trained, list(step.graph.updates)
        return self._opened

    def _feed_shapes(self, shapes: Shapes) -> Shapes:
        scalars = (RATE, SHARE) if self._replicas > 1 else (RATE,)
        return {**self._objective.completed_shapes(shapes), **dict.fromkeys(scalars, ())}


def _seeded_key(model: Model, seed: int | None) -> dict[str, Weight]:
    if seed is None:
        return {}
    key = HeldWeight(np.array(key_of_seed(seed), np.int64))
    return {name: key for name in model.weights if name == RANDOM_KEY.name}


def _step_graph(step: StepBuilder, model: Graph, targets: Mapping[str, Target]) -> Graph:
    """Not a method, so that a session does not keep its trainer, and both go with the last reference."""
    return step(model, targets).graph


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

"""A training under way: its session, its count of steps and its ranks. `Trainer` and `holdall train` both drive one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from holdall.api.model import Model, trained_from, unmerged
from holdall.base.errors import DivergedError, HoldallError, InputError
from holdall.compiler.summary import PlanSummary
from holdall.description.signature import PAIRED
from holdall.io.finite import first_not_finite
from holdall.io.payloads import elements
from holdall.ir.encodings import encoded
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ir.weights import Weights, ZeroWeight
from holdall.optim import Optimizer
from holdall.optim.schedule import Schedule
from holdall.rewrite.passes import optimized
from holdall.runtime import Options, Session
from holdall.runtime.feeds import Shapes
from holdall.system.ranks import Ranks, world
from holdall.train import checkpoints
from holdall.train.losses import Loss, LossFunction
from holdall.train.objectives import CustomObjective, NamedObjective, Objective
from holdall.train.preferences import PreferenceObjective, with_reference
from holdall.train.rounding import DEFAULT_DTYPE
from holdall.train.similarity import PairObjective
from holdall.train.step import LOSS, RATE, SHARE, STEP_COUNT, Target, TrainingStep, graph_for, training_step
from holdall.train.task import Task

if TYPE_CHECKING:
    from holdall.train.evaluation import Evaluator, Watcher

StepBuilder: TypeAlias = Callable[[Graph, Mapping[str, Target]], TrainingStep]


class Training:
    """A training under way. Its step is built at once for a named loss, and at the first batch for a custom one."""

    def __init__(
        self,
        task: Task,
        loss: str | Loss | LossFunction,
        optimizer: Optimizer,
        schedule: Schedule,
        options: Options,
        *,
        clip_norm: float | None,
        weight_decay: float | None,
        dtype: str,
        seed: int | None,
    ) -> None:
        self.dtype = dtype
        self.task, self.optimizer, self.schedule, self._options = task, optimizer, schedule, options
        self.model = model = task.working
        self._replicas = options.rewriter._replicas() if options.rewriter else 1
        self.objective = objective_for(model, loss)
        self._weighs_classes = isinstance(loss, Loss) and loss.class_weights is not None
        # An evaluation weighs no class, so that its loss is the one that `holdall eval` gives.
        self._judged_by = objective_for(model, loss._replace(class_weights=None) if isinstance(loss, Loss) else loss)
        task.require_loss(self.objective.name, options)
        self.model = self._for_loss(model)
        self.build_step: StepBuilder = partial(
            training_step,
            loss_function=self.objective.loss,
            optimizer=optimizer if weight_decay is None else optimizer._with_weight_decay(weight_decay),
            rewriter=options.rewriter,
            clip_norm=clip_norm,
            is_replica=self._replicas > 1,
            rounding_seed=None if dtype == DEFAULT_DTYPE else seed or 0,
        )
        self._opened: Session | None = None
        self._evaluator: Evaluator | None = None
        self.evaluation_bytes: int | None = None  # In place of the budget.
        self.targets: Mapping[str, Target] = {}
        self.trained: list[str] = []
        self._changing: list[str] = []
        self._restored: Weights = {}  # A checkpoint's, until a step has taken them in.
        self._has_stepped = self._is_closed = False
        if not callable(loss):
            self._session_for({})

    def _for_loss(self, model: Model) -> Model:
        """The model with any further output that the loss reads."""
        return with_reference(model, self.task) if isinstance(self.objective, PreferenceObjective) else model

    @property
    def tuned(self) -> Model:
        return self.tuned_with({})

    @property
    def model_weights(self) -> Weights:
        """Those of the model's own weights that steps change, as they stand."""
        return {name: self.weights[name] for name in self._changing if name in self.model.store}

    def tuned_with(self, earlier: Weights) -> Model:
        """The tuned model, with any `model_weights` of an earlier step in place of today's."""
        changing = self._changing or self._restored
        adapted = self.task.adapters.of if self.task.adapters else ()
        before = {name: each for name, each in self.task.model.store.items() if name in changing or name in adapted}
        return trained_from(self.task.tuned({**self.weights, **earlier}, self.objective.name), before)

    @property
    def stand_in(self) -> Model:
        """A model like `tuned`, with zeros for all that trains. Unlike that, holding it makes no step copy a weight."""
        store = self.model.store
        return self.task.tuned({**store, **{x: ZeroWeight(store[x].type) for x in self.trained}}, self.objective.name)

    @property
    def graph(self) -> Graph:
        return optimized(self.build_step(self.model.graph, self.targets).graph, self._options.rewriter)

    def plan(self, shapes: Shapes) -> PlanSummary:
        return self._session_for(self.objective.stand_ins(shapes)).plan(self.feed_shapes(shapes))

    def step(self, batch: Mapping[str, ArrayLike], *, counts: bool = True) -> float:
        """Takes a step, and returns its loss. A rank with no example of a short batch runs one that does not count."""
        with self.ranks.together():
            feed = self.objective.completed(_as_arrays(batch))
            session, settings = self._session_for(feed), {RATE: np.array(self.rate)}
            if self._replicas > 1:
                terms = self.ranks.gathered(self.objective.terms(feed) * counts)[:, 0]
                settings[SHARE] = np.array(terms[self.ranks.rank] * len(terms) / (terms.sum() or 1))
            self._end_evaluation()
            had_stepped, self._has_stepped = self._has_stepped, True
            try:
                loss = float(session.run({**feed, **settings})[LOSS])
            except HoldallError as error:
                self._has_stepped = had_stepped
                if isinstance(error, DivergedError):
                    self._require_finite_weights()
                raise
        self._restored = {}
        return loss

    def _require_finite_weights(self) -> None:
        """Blames an earlier step if a weight is not finite, since a gradient can overflow under a finite loss."""
        if name := first_not_finite({each: self.weights[each] for each in self._changing}, self.model.store):
            raise DivergedError(
                f"an earlier step has made {name!r} NaN or infinite; go back to a checkpoint, "
                "and lower the learning rate, clip the gradients or check the data"
            ) from None

    def evaluate(self, batches: Iterable[Mapping[str, ArrayLike]], watcher: Watcher | None = None) -> dict[str, Any]:
        self._require_open()
        if self._evaluator is None:
            from holdall.train.evaluation import Evaluator

            options = self._options
            if self._opened:
                budget = self._opened.release_budget()
                options = replace(options, budget=self.evaluation_bytes or budget)
            self._evaluator = Evaluator(self._for_loss(self.task.judged), self._judged_by, self.weights, options)
        return self._evaluator.figures(map(_as_arrays, batches), self.ranks, watcher)

    def evaluation_budget(self, batches: Sequence[Shapes], wanted_bytes: int) -> int:
        """A budget in which batches of these shapes can be evaluated: `wanted_bytes`, or else more."""
        from holdall.train.evaluation import evaluation_budget

        model, state = self._for_loss(self.task.judged), self.session.weights
        return evaluation_budget(model, self._judged_by, state, self._options, batches, wanted_bytes)

    def close(self) -> None:
        self._end_evaluation()
        if self._opened:
            self._opened.close()
        self._opened, self._is_closed = None, True

    @property
    def weights(self) -> Weights:
        self._require_open()
        return self._opened.weights if self._opened else {**self.model.store, **self._restored}

    @property
    def steps_done(self) -> int:
        count = self.weights.get(STEP_COUNT)
        return int(elements(count, 0, 1)[0]) if count else 0

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return self.optimizer.lr * self.schedule.share(self.steps_done)

    @cached_property
    def ranks(self) -> Ranks:
        """The job's ranks, joined at first need so that a step for many replicas can be planned without them."""
        if self._replicas == 1:
            return Ranks()
        ranks = world(self._replicas)
        if not ranks.agree_on(self._fingerprint, len(self.model.graph.nodes)):
            raise InputError("the ranks have different models or options; give each the same")
        return ranks

    @cached_property
    def _fingerprint(self) -> int:
        return checkpoints.model_fingerprint(unmerged(self.task.original))

    def _identity(self, data: str) -> dict[str, object]:
        loss = {"loss": self.objective.name, "class_weights": "balanced" if self._weighs_classes else None}
        recipe = {**loss, "optimizer": type(self.optimizer).__name__, "dtype": self.dtype}
        beta = {"dpo_beta": self.objective.beta} if isinstance(self.objective, PreferenceObjective) else {}
        pool = {"pool": str(self.objective.embedder)} if isinstance(self.objective, PairObjective) else {}
        return {"model": self._fingerprint, **recipe, **beta, **self.task.identity, **pool, "data": str(data)}

    def checkpoint(self, data: str) -> checkpoints.Checkpoint:
        weights, names = self.weights, self._changing or self._restored
        if not names:
            raise InputError("a trainer with a custom loss has no state to save until it has taken a step")
        notes = {"lr": self.optimizer.lr, "revision": self.task.original.source.revision}
        changed = {name: weights[name] for name in names}
        return checkpoints.Checkpoint(changed, self._identity(data), notes, self.model.store)

    def require_resumable(self, saved: checkpoints.Checkpoint, folder: checkpoints.Folder, data: str) -> None:
        self._require_open()
        saved.require_identity(self._identity(data), folder)
        if self._opened:
            checkpoints.require_same_weights(self._resumed(saved), self.checkpoint(data).weights)

    def restore(self, saved: checkpoints.Checkpoint, folder: checkpoints.Folder, data: str) -> None:
        self.require_resumable(saved, folder, data)
        self._end_evaluation()
        weights = self._resumed(saved)
        if self._opened:
            self._opened.weights.assign(weights, spill=self._options.spill and self._opened.budget is not None)
        self._restored, self.optimizer.lr = weights, saved.notes.get("lr", self.optimizer.lr)
        if not self.ranks.agree_on(self.steps_done):
            raise InputError(f"the ranks see different checkpoints in {os.fspath(folder)!r}; use a shared folder")

    def _resumed(self, saved: checkpoints.Checkpoint) -> Weights:
        """A checkpoint's weights, less any buffers that it took for parameters. Those go back to the file's numbers."""
        source = self.task.original.source.original
        buffers = source.buffers if source else set()
        return {
            name: weight
            for name, weight in saved.weights.items()
            if (name.split("/", 2)[-1] if name.startswith("optimizer/") else name) not in buffers
        }

    def _end_evaluation(self) -> None:
        if self._evaluator:
            self._evaluator.close()
        self._evaluator = None

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("this trainer is closed and its weights are gone; take trainer.model before closing")

    @property
    def session(self) -> Session:
        return self._opened or self._session_for({})

    def _session_for(self, batch: Mapping[str, Array]) -> Session:
        self._require_open()
        targets = self.targets if self._has_stepped else self.objective.targets(batch)
        if self._opened is None or targets != self.targets:
            step = self.build_step(self.model.graph, targets)
            store = {**self.model.store, **step.state, **self.task.seeded_key}
            if self._restored:
                checkpoints.require_same_weights(self._restored, {name: store[name] for name in step.graph.updates})
            rebuild = partial(graph_for, self.model, targets, partial(_step_graph, self.build_step))
            store |= self._restored
            store |= {name: encoded(store[name], encoding) for name, encoding in step.encodings.items()}
            self._opened = Session(step.graph, store, self._options, rebuild)
            self.targets, self.trained, self._changing = targets, step.trained, list(step.graph.updates)
        return self._opened

    def feed_shapes(self, shapes: Shapes) -> Shapes:
        scalars = (RATE, SHARE) if self._replicas > 1 else (RATE,)
        return {**self.objective.completed_shapes(shapes), **dict.fromkeys(scalars, ())}


def objective_for(model: Model, loss: str | Loss | LossFunction) -> Objective:
    if callable(loss):
        return CustomObjective(model, loss)
    if isinstance(loss, Loss) and loss.name == "dpo":
        return PreferenceObjective(model, loss)
    if isinstance(loss, Loss) and loss.name in PAIRED:
        return PairObjective(model, loss)
    return NamedObjective(model, loss)


def _step_graph(step: StepBuilder, model: Graph, targets: Mapping[str, Target]) -> Graph:
    """The graph of a step. It is no method, so that a session does not keep its trainer alive."""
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

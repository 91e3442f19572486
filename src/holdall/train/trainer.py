"""`Trainer`: batches in, losses out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from numpy.typing import ArrayLike

from holdall.api.model import Model
from holdall.api.plan import Plan, public_plan
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.graph import Graph
from holdall.optim import AdamW, Optimizer
from holdall.optim.base import checked_setting
from holdall.optim.schedule import Schedule
from holdall.rewrite.config import RewriterConfig
from holdall.runtime import Options
from holdall.runtime.feeds import Shapes
from holdall.train import checkpoints
from holdall.train.lora import Lora
from holdall.train.losses import LossFunction
from holdall.train.names import Patterns
from holdall.train.rounding import DEFAULT_DTYPE, DTYPES
from holdall.train.task import Task
from holdall.train.training import Training

FINE_TUNING_RATE = 5e-5  # PyTorch's default of 1e-3 ruins a pretrained model.


class Trainer:
    """Trains a copy of a model's weights. The model itself never changes.

    Args:
        loss: "cross_entropy", "causal_lm", "mse", "bce", or a function of (outputs, batch) written in ops.
        optimizer: By default, AdamW at 5e-5. Its `lr` may be changed between steps.
        classes: Their number or their names. The model gets a new head for them.
        pool: What that head reads of a vector for each position: their "mean", "cls" for the first, or "none" for each.
        freeze, train_only: Patterns for the names of weights, such as "embeddings" or "layer.[0-3]".
        lora: The rank of adapters, which train in place of the layers' own weights.
        lora_alpha: Their product is scaled by this over the rank. By default it equals the rank.
        lora_dropout: The rate of dropout on what they read.
        warmup: The steps over which the rate rises from 0, or their share of `steps`, such as 0.1 or "10%".
        schedule: "constant", or "linear" or "cosine", which bring the rate down to 0 after `steps`.
        clip_norm: The most that the norm of all gradients together may be.
        weight_decay: In place of the optimizer's own.
        dtype: How the trained weights are kept: "float32" (the default), or "bfloat16", rounded at random.
        seed: Decides the first values of a new head and of adapters, the masks of dropout, and that rounding.

    The other options are those of `compile`. With `rewriter.auto_parallel`, every rank of an MPI job makes the same
    calls, each with its own part of the batch.
    """

    @plain_settings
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
        lora_alpha: float | None = None,
        lora_dropout: float | None = None,
        warmup: float | str = 0,
        schedule: str = "constant",
        steps: int | None = None,
        clip_norm: float | None = None,
        weight_decay: float | None = None,
        dtype: str | None = None,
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
        if dtype is not None and not (isinstance(dtype, str) and dtype in DTYPES):
            raise InputError(f"dtype is one of {', '.join(map(repr, DTYPES))}, but got {dtype!r}")
        rates = Schedule(schedule, warmup, steps)
        adapters = Lora(lora, lora_alpha, lora_dropout)
        task = Task(model, classes=classes, pool=pool, freeze=freeze, train_only=train_only, lora=adapters, seed=seed)
        options = Options(budget, threads, spill, spill_dir, optimize, rewriter)
        optimizer = optimizer or AdamW(FINE_TUNING_RATE)
        self._training = Training(
            task,
            loss,
            optimizer,
            rates,
            options,
            clip_norm=clip_norm,
            weight_decay=weight_decay,
            dtype=dtype or DEFAULT_DTYPE,
            seed=seed,
        )

    @property
    def model(self) -> Model:
        """The model with its weights as they stand. Later steps do not change it, and neither does `close`."""
        return self._training.tuned

    @property
    def graph(self) -> Graph:
        """The graph of one step: forward, backward and the updates. It is built when asked for, to take no room."""
        return self._training.graph

    def plan(self, shapes: Shapes) -> Plan:
        """The plan of a step on a batch of these shapes. It runs nothing."""
        return public_plan(self._training.plan(shapes))

    def step(self, batch: Mapping[str, ArrayLike]) -> float:
        """Updates the weights once, and returns the loss from before the update.

        Raises:
            InputError, BudgetError, DivergedError: This step has changed no weight. The trainer can go on, unless the
                message says that an earlier step overflowed.
        """
        return self._training.step(batch)

    def evaluate(self, batches: Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]]) -> dict[str, float]:
        """The `loss` over one batch or many, with `accuracy` or `perplexity` where it has one. No weight changes."""
        several = batches if isinstance(batches, Iterable) and not isinstance(batches, Mapping) else [batches]
        figures = self._training.evaluate(several)
        return {name: figures[name] for name in ("loss", "accuracy", "perplexity") if name in figures}

    def save_checkpoint(self, folder: str | os.PathLike[str], *, data: str = "") -> None:
        """Saves all that changes in training. `data` is any text that stands for the data set, such as a checksum.

        Raises:
            DivergedError: A weight or the optimizer's state is not finite. The folder keeps its last checkpoint.
        """
        with self._training.ranks.together():
            checkpoint = self._training.checkpoint(data)
            if self._training.ranks.rank == 0:
                with checkpoints.locked(folder):
                    checkpoint.write(folder)

    def load_checkpoint(self, folder: str | os.PathLike[str], *, data: str = "") -> int:
        """Goes back or on to a checkpoint of the same model, options and `data`. Returns the steps that it had done."""
        with self._training.ranks.together():
            self._training.restore(checkpoints.read(folder), folder, data)
        return self._training.steps_done

    def close(self) -> None:
        """Gives back the trainer's memory and spill file. Take `model` first."""
        self._training.close()

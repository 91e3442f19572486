"""The best of a fine-tuning's evaluations: its weights, which wait on disk, and how long ago it was."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.io.room import Planned, require_joint_room
from holdall.io.spool import spooled
from holdall.ir.encodings import stored_form
from holdall.ir.weights import Weights

LOWER_IS_BETTER = ("loss", "perplexity")


class Best:
    """Keeps the weights that did best by a metric. Of two that do as well, the earlier stay.

    Until the metric beats its first value, the loss settles ties and renews the patience, since an F1 may lie at 0,
    or below that of random guesses, while a new head learns.

    Args:
        metrics: Those that the task has, beside the loss.
        patience: How many evaluations in a row may fail to do better before the training ends.
    """

    def __init__(self, metric: str, metrics: Collection[str], patience: int | None, scratch_dir: str | None) -> None:
        if metric not in (known := ("loss", *metrics)):
            raise InputError(f"--keep-best is {metric!r}, but this task is measured by {', '.join(known)}; name one")
        self.metric, self._patience, self._folder = metric, patience, scratch_dir
        self.evaluation: Mapping[str, Any] | None = None
        self.weights: Weights = {}

    def planned(self, weights: Weights, copies: int) -> list[Planned]:
        """The file that weights like these will take. A disk without room for it is refused."""
        nbytes = sum(stored_form(each).nbytes for each in weights.values())
        files = [Planned(os.path.join(self._folder, "best weights"), nbytes, copies)] if self._folder else []
        try:
            require_joint_room(files)
        except InputError as error:
            raise InputError(f"--keep-best has no room: {error}; give --spill-dir a folder on another disk") from None
        return files

    def is_beaten_by(self, evaluation: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]) -> bool:
        """Whether an evaluation is better. A figure that is missing or not finite never is."""
        if (new := evaluation.get(self.metric)) is None or self.evaluation is None:
            return new is not None
        old = self.evaluation[self.metric]
        if new == old and not self._has_gained(earlier):
            return bool(evaluation["loss"] < self.evaluation["loss"])
        return bool(new < old if self.metric in LOWER_IS_BETTER else new > old)

    def _has_gained(self, evaluations: Sequence[Mapping[str, Any]]) -> bool:
        return not (evaluations and self.evaluation and self.evaluation[self.metric] == evaluations[0].get(self.metric))

    def keep(self, evaluation: Mapping[str, Any], weights: Weights) -> None:
        """Copies the weights to a temporary file. If that fails, the earlier ones are still kept."""
        self.weights, self.evaluation = spooled(weights, "the best weights", self._folder), evaluation

    def has_lost_patience(self, evaluations: Sequence[Mapping[str, Any]]) -> bool:
        if self._patience is None or self.evaluation is None or len(evaluations) < self._patience:
            return False
        step = self.evaluation["step"]
        if not self._has_gained(evaluations):
            step = max(step, min(evaluations, key=lambda each: each["loss"])["step"])
        return bool(evaluations[-self._patience]["step"] > step)

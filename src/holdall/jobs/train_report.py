"""The report of a fine-tuning: what its page says. `report/assets/training.js` draws that."""

from __future__ import annotations

import base64
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError, printable
from holdall.base.units import MIB, format_size
from holdall.data.examples import Examples
from holdall.jobs.best import LOWER_IS_BETTER
from holdall.jobs.findings import Curve, Mistake, as_text
from holdall.jobs.memory import Fit
from holdall.jobs.settings import ModelName
from holdall.jobs.train_summary import choice
from holdall.jobs.training_loop import TrainingLoop
from holdall.report.measures import MOST_LISTED_CLASSES, Confusion, single_figures, weakest_classes
from holdall.report.terminal import counted, format_seconds
from holdall.system.limits import current_resident_bytes, peak_resident_bytes
from holdall.train.evaluation import SCORED

REPORT_BYTES = 4 * MIB  # For the page as values and as text, and the modules that write it.
SCRIPTS = ("basics.js", "charts.js", "training.js")
_NO_HEADLINE = ("step", "epoch", "loss")
_MOST_CLASSES, _MOST_CONFUSIONS, _THUMBNAIL_PIXELS = 500, 20, 64


class TrainingReport:
    """Watches the memory from a job's start, and writes the page at its end. Without a path it does nothing."""

    def __init__(self, path: str | None) -> None:
        self.nbytes = 0 if path is None else REPORT_BYTES
        self._path, self._started, self._memory = path, time.monotonic(), Curve()
        self._before_training = [self._sample()]

    def _sample(self) -> list[float]:
        return [time.monotonic() - self._started, current_resident_bytes(), peak_resident_bytes()]

    def mark(self) -> None:
        """Notes the memory at the end of a stage before step 1."""
        self._before_training.append(self._sample())

    def watch(self) -> None:
        if self._path is not None:
            self._memory.add(*self._sample())

    def save(
        self, model: ModelName, data_paths: Sequence[str], lines: Sequence[str], loop: TrainingLoop, fit: Fit
    ) -> None:
        """Writes the page. `lines` are those that introduced the training: its weights first, its settings last."""
        if self._path is None:
            return
        from holdall.report.page import save_html

        name = "A model" if isinstance(model, Model) else os.fspath(model)
        title = ", tuned on ".join(os.path.join(*PurePath(each).parts[-2:] or [each]) for each in (name, *data_paths))
        data = {
            "title": printable(title),
            "headline": _headline(loop),
            "choice": choice(loop.figures),
            "settings": [printable(lines[0]), printable(lines[-1])],
            "steps": loop.done,
            "losses": loop.curve.points,
            "evaluations": loop.evaluations,
            "lowerIsBetter": LOWER_IS_BETTER,
        }
        if loop.held_out and (findings := loop.findings):
            measures = findings["measures"]
            data["kept"] = {
                name: each for name, each in single_figures(measures).items() if name not in (SCORED, "epoch")
            }
            data |= _classes(measures) | {"mistakes": _mistakes(loop.held_out.examples, **findings["mistakes"])}
        save_html(self._path, data | {"memory": self._memory_part(fit)}, "training.html", SCRIPTS)

    def _memory_part(self, fit: Fit) -> dict[str, Any]:
        seconds, _, peak = last = self._sample()
        budget = format_size(fit.budget_bytes)
        bound = f", of a budget of {budget}" if fit.is_for_process else f"; the model's own budget was {budget}"
        return {
            "points": [*self._before_training, *self._memory.points, last],
            "firstStep": self._before_training[-1][0],
            "budget": fit.budget_bytes if fit.is_for_process else None,
            "note": f"In {format_seconds(seconds)}, the process took at most {format_size(int(peak))}{bound}.",
        }


def _headline(loop: TrainingLoop) -> str:
    if loop.findings:
        first, kept = loop.evaluations[0], loop.findings["measures"]
        names = [loop.best.metric] if loop.best else ["f1", "macro_f1", *(x for x in kept if x not in _NO_HEADLINE)]
        name = next((x for x in names if None not in (first.get(x), kept.get(x))), "loss")
        return f"The held-out {name} {_change(first[name], kept[name])}"
    if not (points := loop.curve.points):
        return f"Trained for {counted(loop.done, 'step')}"
    return f"The training loss {_change(points[0][1], points[-1][1])}"


def _change(first: float, last: float) -> str:
    return f"stayed at {last:.4g}" if first == last else f"went from {first:.4g} to {last:.4g}"


def _classes(measures: Mapping[str, Any]) -> dict[str, Any]:
    if not (by_class := measures.get("by_class")):
        return {}
    is_sorted = len(by_class) > MOST_LISTED_CLASSES
    shown = weakest_classes(measures, _MOST_CLASSES) if is_sorted else by_class.items()
    note = f"{len(by_class):,} classes, the lowest F1 first"
    note += f"; {len(shown)} are shown" * (len(shown) < len(by_class))
    part: dict[str, Any] = {"classes": [{"name": x, **each} for x, each in shown], "classNote": note * is_sorted}
    if (confusion := Confusion.among(measures)).names:
        part |= {"confused": confusion.commonest(_MOST_CONFUSIONS)} if is_sorted else {"confusion": confusion._asdict()}
    return part


def _mistakes(examples: Examples, worst: Sequence[Sequence[Any]], wrong: int, decided: int) -> dict[str, Any]:
    rows = []
    for row, loss, cells in map(Mistake._make, worst):
        origin = examples.origin(row)
        text = "" if origin.caption == origin.place else as_text(origin.caption)
        place = origin.place if isinstance(origin.place, str) else f"{origin.kind} {origin.place}"
        picture = _thumbnail(examples, row)
        rows.append({"place": place, "text": text, "picture": picture, "cells": cells | {"loss": as_text(loss)}})
    if not decided:
        note = f"Of {counted(examples.count, 'held-out example')}, these have the highest loss."
        return {"title": "The hardest examples", "note": note, "rows": rows}
    note = f"The model is wrong on {wrong:,} of {counted(decided, 'held-out example')}."
    order = " These have the highest loss." if wrong > len(rows) else " The highest loss comes first." * (wrong > 1)
    return {"title": "The worst mistakes", "note": note + order, "rows": rows}


def _thumbnail(examples: Examples, row: int) -> dict[str, Any] | None:
    """An input that has a picture's shape, as the model gets it, made small and stretched from black to white."""
    for name, (dtype, shape) in examples.types(1)[0].items():
        if dtype.kind == "f" and len(shape) == 4 and {1, 3} & {shape[1], shape[3]}:
            try:
                [pixels] = examples.read([row])[name]
            except InputError:  # The file has changed since it was evaluated, which is no reason to lose the page.
                return None
            pixels = pixels.transpose(1, 2, 0) if shape[1] in (1, 3) else pixels
            stride = -(-max(pixels.shape[:2]) // _THUMBNAIL_PIXELS)
            pixels = np.nan_to_num(pixels[::stride, ::stride].astype(np.float32))
            levels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
            return {"shape": levels.shape, "levels": base64.b64encode(levels.tobytes()).decode()}
    return None

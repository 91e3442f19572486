"""A plan or a training as one self-contained page. The numbers go in as JSON, and the files in `assets/` draw them."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from holdall.base.errors import printable
from holdall.io.atomic import atomic_write
from holdall.ir.types import show_shape
from holdall.report.contents import Holding
from holdall.report.plan import PlanReport
from holdall.report.steps import PlannedCall

SCRIPTS = ("basics.js", "plan.js", "overview.js", "view.js", "timeline.js", "arena.js", "alive.js", "main.js")
TEMPLATE = "page.html"
DEFAULT_TITLE = "Memory plan"
FRAME_PIXELS = 900


def save_page(path: str | os.PathLike[str], report: PlanReport, title: str = DEFAULT_TITLE) -> None:
    save_html(path, page_data(report, title), TEMPLATE, SCRIPTS)


def save_html(path: str | os.PathLike[str], data: dict[str, Any], template: str, scripts: Sequence[str]) -> None:
    with atomic_write(path) as file:
        file.write(render(data, template, scripts).encode())


def framed_page(report: PlanReport) -> str:
    """The page in a frame, which keeps its styles and script apart from a notebook's."""
    page = html.escape(render(page_data(report, DEFAULT_TITLE)))
    style = f"width: 100%; height: {FRAME_PIXELS}px; border: 0"
    return f'<iframe title="{DEFAULT_TITLE}" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def render(data: dict[str, Any], template: str = TEMPLATE, scripts: Sequence[str] = SCRIPTS) -> str:
    def asset(name: str) -> str:
        return (files(__package__) / "assets" / name).read_text(encoding="utf-8")

    return Template(asset(template)).substitute(
        title=html.escape(data["title"]),
        style=asset("page.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # No name can close the element.
        script="\n".join(map(asset, scripts)),
    )


def page_data(report: PlanReport, title: str) -> dict[str, Any]:
    steps = report.steps
    shapes = {name: tuple(map(steps.bound.number, each.shape)) for name, each in steps.lowered.inputs.items()}
    return {
        "title": printable(title),
        "inputs": [printable(f"{name} {show_shape(shape)}") for name, shape in shapes.items() if shape],
        "unit": report.unit,
        "figures": report.plan.to_dict(),
        "allowance": report.allowance._asdict(),
        "cause": report.cause(),
        "levers": report.levers(),
        "batchLimits": report.batch_limits(),
        "peaks": report.peaks,
        "points": [point._asdict() for point in report.points],
        "peakStep": report.contents.peak_position,
        "loops": steps.outline.loops,
        "steps": _columns(steps.calls, PlannedCall._fields),
        "buffers": _columns(report.contents.holdings, Holding._fields),
    }


def _columns(rows: Sequence[NamedTuple], fields: Sequence[str]) -> dict[str, Any]:
    """A list for each field. Each distinct text is stored once, and its rows hold its number."""
    columns: dict[str, Any] = {}
    for index, field in enumerate(fields):
        columns[field] = values = [row[index] for row in rows]
        if values and isinstance(values[0], str):
            numbers = {text: number for number, text in enumerate(dict.fromkeys(values))}
            columns[field] = {"texts": list(map(printable, numbers)), "rows": [numbers[text] for text in values]}
    return columns

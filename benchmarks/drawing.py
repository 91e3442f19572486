"""The picture of memory against step time."""

import itertools

from matplotlib import rc_context
from matplotlib.figure import Figure
from measuring import MIB

import holdall as ha
from holdall.ir.encodings import stored_form

BLUE, ORANGE, GREY = "#1f5fa8", "#d9622b", "#707070"


def draw(path, title, ours, theirs, model):
    """Draws Holdall's measurements by budget as a line, and the peers' by name as points."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes, (first, *_, last) = figure.subplots(), ours
    sizes, seconds = zip(*((each.mebibytes, each.seconds) for each in ours.values()), strict=True)
    axes.plot(sizes, seconds, "o-", color=BLUE, label=f"Holdall, from the budget {first} to {last}")
    for (name, each), marker in zip(theirs.items(), itertools.cycle("sD^")):
        axes.plot(each.mebibytes, each.seconds, marker, color=ORANGE, label=name)
    weight_bytes = sum(stored_form(each).nbytes for each in ha.load(model).store.values())
    axes.axvline(weight_bytes / MIB, color=GREY, linestyle=":", label="The weights")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(xlabel="Peak memory of the whole process (MiB)", ylabel="Seconds for a step")
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "holdall"}):  # Small, and the same for the same figures.
        figure.savefig(path, metadata={"Date": None})

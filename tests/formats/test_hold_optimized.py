"""Older .hold files also have the graph as the passes left it. They open from the graph itself."""

from pathlib import Path

import numpy as np
from hold_harness import put_together, taken_apart

import holdall as ha

WITH_COPY = Path(__file__).with_name("version-1-optimized.hold")
WEIGHTS = {name: np.sin(np.arange(np.prod(shape), dtype="f4")).reshape(shape) for name, shape in
           {"filters": (4, 2, 1, 1), "w": (3, 3), "b": (3,)}.items()}  # fmt: skip
FEED = {"x": np.cos(np.arange(36, dtype="f4")).reshape(2, 2, 3, 3) * 9}


def assert_runs_as_the_network(model):
    y = np.clip(np.einsum("nchw,oc->nohw", FEED["x"], WEIGHTS["filters"][..., 0, 0]), 0, 6) @ WEIGHTS["w"]
    y = np.maximum(y + WEIGHTS["b"], 0)
    np.testing.assert_allclose(ha.compile(model)(FEED)["output"], np.tanh(y / 2) + y, atol=1e-5)


def test_a_file_with_an_optimized_copy_runs_and_is_saved_without_it(tmp_path):
    assert "holdall.optimized" in taken_apart(WITH_COPY)[0]["__metadata__"]
    model = ha.load(WITH_COPY)
    assert_runs_as_the_network(model)
    model.save(tmp_path / "again.hold")
    assert "holdall.optimized" not in taken_apart(tmp_path / "again.hold")[0]["__metadata__"]
    assert_runs_as_the_network(ha.load(tmp_path / "again.hold"))


def test_a_copy_that_computes_something_else_is_never_run(tmp_path):
    header, data = taken_apart(WITH_COPY)
    header["__metadata__"]["holdall.optimized"]["outputs"]["output"] = 0
    assert_runs_as_the_network(ha.load(put_together(tmp_path / "edited.hold", header, data)))

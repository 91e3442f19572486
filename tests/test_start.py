"""What a process imports and does on its way to a first result."""

import mmap
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import holdall as ha
from holdall import _native
from holdall.rewrite import RewriterConfig, optimize_graph

NEEDLESS = (
    *(f"holdall.{name}" for name in ("cli", "data", "jobs", "nn", "optim", "report", "torch", "train")),
    "holdall.system.ranks",
    "holdall.eager.tape",
    "holdall.plan.search",
    "holdall.runtime.staging",
    "onnx",
    "ml_dtypes",
    "rich",
    "safetensors",
)


def printed_by(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize(
    ("suffix", "others"),
    [
        (".hold", ("google", "holdall.autodiff", "holdall.control", "holdall.formats.onnx")),
        (".onnx", ()),
    ],
)
def test_running_a_model_imports_nothing_for_other_work(tmp_path, suffix, others):
    layer, path = ha.nn.Linear(4, 3), tmp_path / f"model{suffix}"
    ha.capture(lambda x: ha.gelu(layer(x)), ha.TensorType(np.float32, ("batch", 4))).save(path)
    modules = printed_by(
        "import sys, numpy as np, holdall as ha\n"
        f"ha.compile(ha.load({str(path)!r}))({{'x': np.ones((2, 4), np.float32)}})\n"
        "print(*sys.modules)"
    )
    assert "holdall.runtime.session" in modules
    assert [name for name in modules if any(f"{name}.".startswith(f"{each}.") for each in NEEDLESS + others)] == []


@pytest.mark.parametrize("first", ["holdall", "holdall.api.functions", "holdall.train.trainer", "holdall.fluid"])
def test_threads_that_ask_at_once_find_every_public_name(first):
    missing = printed_by(
        f"import {first}, holdall as ha\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "print(*{*ha.__all__}.difference(dir(ha)))\n"
        "found = dict(zip(ha.__all__, ThreadPoolExecutor(8).map(lambda name: getattr(ha, name), ha.__all__)))\n"
        "print(*{name for name, each in found.items() if not callable(each)} ^ {'nn', 'optim'})"
    )
    assert missing == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Trainers'"):
        _ = ha.Trainers


def test_a_pass_that_finds_nothing_copies_nothing():
    graph = ha.capture(lambda x, y: ha.tanh(x) @ y, np.ones((2, 3), "f"), np.ones((3, 2), "f")).graph
    config = RewriterConfig(optimizers=["arithmetic", "layout", "dependency"])
    assert optimize_graph(config, graph).nodes == graph.nodes


def test_compiling_pages_in_the_factors_but_no_table_and_nothing_under_a_budget(tmp_path, monkeypatch):
    table, layer, paged = ha.nn.Embedding(50, 8), ha.nn.Linear(8, 3), []
    ha.capture(lambda ids: layer(table(ids)), np.arange(4)).save(tmp_path / "model.hold")
    monkeypatch.setattr(_native, "while_paging_in", lambda mappings, action: paged.extend(mappings) or action())
    model = ha.load(tmp_path / "model.hold")
    ha.compile(model, threads=2, budget="1GiB")
    ha.compile(model, threads=1)
    assert paged == []
    ha.compile(model, threads=2)
    assert [each.tobytes() for each in paged] == [layer.weight.numpy().tobytes()]


def test_paging_in_survives_a_file_that_was_cut_short_and_an_action_that_fails(tmp_path):
    with (tmp_path / "weights").open("w+b") as file:
        file.truncate(64 << 20)
        mapping = _native.map_file(file.fileno(), 5, 60 << 20)
        file.truncate(0)
    assert _native.while_paging_in([mapping], lambda: time.sleep(0.02) or "done") == "done"
    with pytest.raises(ZeroDivisionError):
        _native.while_paging_in([mapping], lambda: 1 / 0)


def test_calls_that_differ_only_in_which_inputs_share_memory_are_lowered_apart():
    def products(x, y):
        first, second, third = x @ y, y @ x, x @ x
        return (first + second.T) @ y, (third + third.T) @ y

    x, y = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    outputs = ha.compile(ha.capture(products, x, y), rewriter=RewriterConfig(remapping=RewriterConfig.OFF))(
        {"x": x, "y": y}
    )
    np.testing.assert_allclose([*outputs.values()], products(x, y), atol=1e-3)


@pytest.mark.parametrize("size", [2 << 20, (2 << 20) + 1, (5 << 20) + 4097])
def test_an_arena_starts_on_a_huge_page_and_leaves_nothing_mapped(size):
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    before = mapped_bytes()
    for _ in range(50):
        arena = _native.allocate(size)
        arena[[0, -1]] = 1
        assert (arena.ctypes.data % (2 << 20), arena.sum(dtype=np.uint8)) == (0, 2)
        del arena
    assert mapped_bytes() - before < 4 << 20

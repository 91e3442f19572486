"""The optimized copy in a .hold file: it saves the passes' work, changes no bit, and is dropped when in doubt."""

import binascii
from pathlib import Path

import numpy as np
import pytest
from captured_cases import FUNCTIONS, captured
from hold_harness import assert_same_bits, put_together, reloaded, taken_apart
from onnx_harness import floats
from random_programs import random_program

import holdall as ha
from holdall.rewrite import RewriterConfig, passes, pipeline

WITH_COPY = Path(__file__).with_name("version-1-optimized.hold")  # Of `network`.
WEIGHTS = {name: np.sin(np.arange(np.prod(shape), dtype="f4")).reshape(shape) for name, shape in
           {"filters": (4, 2, 1, 1), "w": (3, 3), "b": (3,)}.items()}  # fmt: skip
FEED = {"x": np.cos(np.arange(36, dtype="f4")).reshape(2, 2, 3, 3) * 9}


def network():
    filters, w, b = (ha.Variable(array, name=name) for name, array in WEIGHTS.items())

    def forward(x):
        y = ha.relu(ha.clip(ha.conv2d(x, filters), 0, 6) @ w + b)
        return ha.tanh(y * 0.5) + y

    return ha.capture(forward, ha.TensorType("f4", ("batch", 2, 3, 3)))


def assert_runs_as_the_network(model, **options):
    y = np.clip(np.einsum("nchw,oc->nohw", FEED["x"], WEIGHTS["filters"][..., 0, 0]), 0, 6) @ WEIGHTS["w"]
    y = np.maximum(y + WEIGHTS["b"], 0)
    np.testing.assert_allclose(ha.compile(model, **options)(FEED)["output"], np.tanh(y / 2) + y, atol=1e-5)


@pytest.fixture
def rewritings(monkeypatch):
    graphs, original = [], passes.run_passes
    monkeypatch.setattr(passes, "run_passes", lambda *args, **named: graphs.append(args) or original(*args, **named))
    return graphs


def edited(folder, edit):
    network().save(folder / "model.hold")
    header, data = taken_apart(folder / "model.hold")
    notes = header["__metadata__"]
    copy = notes["holdall.optimized"]
    conv, product = (node for node in copy["nodes"] if node["op"] == "epilogue")
    edit(notes=notes, copy=copy, conv=conv, product=product, chain=copy["nodes"][-1])
    return ha.load(put_together(folder / "edited.hold", header, data))


def test_a_stored_file_with_a_copy_still_runs():
    assert_runs_as_the_network(ha.load(WITH_COPY))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_running_a_file_rewrites_nothing(tmp_path, rewritings, name):
    model, shapes = captured(name, lambda graph: graph)
    again, feed = reloaded(model, tmp_path), {"x": floats(*shapes[0])}
    expected = ha.compile(model)(feed)
    rewritings.clear()
    assert_same_bits(ha.compile(again)(feed), expected)
    assert not rewritings


@pytest.mark.parametrize("seed", range(20))
def test_the_copy_has_the_bits_of_the_graph_at_any_budget(tmp_path, seed):
    program = random_program(seed, tmp_path)
    model = reloaded(ha.Model(program.graph, program.store), tmp_path)
    runs = [ha.compile(model, rewriter=RewriterConfig()), ha.compile(model), ha.compile(model, budget="min")]
    for _ in range(2):
        expected, *others = (run(program.feed) for run in runs)
        for actual in others:
            assert_same_bits(actual, expected)


def test_other_passes_start_from_the_graph_itself(tmp_path, rewritings):
    model = edited(tmp_path, lambda **_: None)
    rewritings.clear()
    assert_runs_as_the_network(model)
    assert not rewritings
    assert_runs_as_the_network(model, rewriter=RewriterConfig(remapping=RewriterConfig.OFF))
    assert [graph for graph, _ in rewritings] == [model.graph]
    assert [node.op for node in model.graph.nodes] == [node.op for node in network().graph.nodes]


DOUBTS = {
    "other passes": lambda copy, **_: copy["stamp"].__setitem__(0, 0),
    "another graph": lambda notes, **_: notes["holdall.graph"]["nodes"][0].update(name="renamed"),
    "no description": lambda notes, **_: notes.update({"holdall.optimized": [1]}),
    "a missing tensor": lambda copy, **_: copy["weights"][0].update(tensor="missing"),
    "too many addends": lambda product, **_: product["inputs"].extend(product["inputs"][2:] * 2),
    "an addend of another shape": lambda product, **_: product["inputs"].append(0),
    "a ceiling on a matrix product": lambda product, **_: product.update(ceiling=1.0),
    "a ceiling with no relu": lambda conv, **_: conv.update(relu=False),
    "no product": lambda conv, **_: conv.update(product={"op": "add"}, inputs=[0, 0]),
    "a step that reads ahead": lambda chain, **_: chain["steps"][1][1].__setitem__(0, 4),
    "a step that reads from the end": lambda chain, **_: chain["steps"][1][1].__setitem__(0, -1),
    "a step that is no map": lambda chain, **_: chain["steps"][2][0].update(op="stop_gradient"),
    "a step that does nothing": lambda chain, **_: chain["steps"][2][0].update(op="identity"),
    "a step with too few inputs": lambda chain, **_: chain["steps"][2][0].update(op="add"),
    "mixed types": lambda chain, **_: chain["steps"][0][0].update(dtype="float64"),
    "a step that nothing reads": lambda chain, **_: chain["steps"].append(chain["steps"][2]),
    "an input as a result": lambda chain, **_: chain["results"].append(0),
    "a result twice": lambda chain, **_: chain["results"].extend(chain["results"]),
    "too many steps": lambda chain, **_: chain.update(
        steps=[[{"op": "abs"}, [number]] for number in range(60)], results=[60]
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_stale_or_damaged_copy_is_passed_over(tmp_path, rewritings, doubt):
    model = edited(tmp_path, DOUBTS[doubt])
    rewritings.clear()
    assert_runs_as_the_network(model)
    assert len(rewritings) == 1


def test_a_copy_with_other_outputs_is_reported_when_the_graph_is_built(tmp_path):
    model = edited(tmp_path, lambda copy, **_: copy["outputs"].update(more=0))
    with pytest.raises(ha.ModelError, match="optimized copy disagree"):
        _ = model.graph


def test_the_copy_shares_the_graphs_constants(tmp_path):
    table = floats(5000)
    ha.capture(lambda x: x * table, table).save(tmp_path / "model.hold")
    header, data = taken_apart(tmp_path / "model.hold")
    assert "holdall.optimized" in header["__metadata__"]
    assert len(data) == table.nbytes


def test_the_revision_has_been_weighed_since_the_passes_last_changed():
    """Files keep what the passes made, so mending a pass reaches those files only through a new revision."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(passes.__file__).parent.glob("*.py")))
    advice = "raise REVISION if some graph may now come out differently, and then put the new numbers here"
    assert (pipeline.REVISION, binascii.crc32(sources)) == (1, 2927014736), advice

"""Files made to do harm, and files that change while they are in use."""

import itertools
import os

import numpy as np
import onnx
import pytest
from expanding_files import EXPANDING, appending, chain, copies, doubling
from onnx import helper
from onnx_harness import assert_agrees, assert_close, build, floats, loaded, refused, run

import holdall as ha
from holdall.formats.onnx import node_limit, wire
from holdall.formats.onnx.folding import Folder
from holdall.ir.sizes import product, symbol
from holdall.runtime.state import State

VECTOR = "(float[4] x) => (float[] y)"
PRODUCT = "(float[n,64] x) => (float[] y) { y = MatMul(x, w) }"
FEED = {"x": floats(2, 64)}


def written(folder, model):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def chain_of_functions(count, calls):
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    bodies = [" ".join(f"v{k + 1} = local.F{i + 1}(v{k})" for k in range(calls)) for i in range(count)]
    functions = [f"{header} F{i} (v0) => (v{calls}) {{ {body} }}" for i, body in enumerate(bodies)]
    last = f"{header} F{count} (a) => (b) {{ b = Neg(a) }}"
    return build(f"{VECTOR} {{ y = local.F0(x) }}", functions=" ".join([*functions, last]))


def nested_branches(depth):
    """Built from the outside in, since copying a message that deep would fail."""
    model = build(f"{VECTOR} {{ y = Neg(x) }}", yes=True)
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "yes"
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.append(helper.make_node("Neg", ["x"], [f"{name}{level}"]))
            graph.output.append(helper.make_tensor_value_info(f"{name}{level}", onnx.TensorProto.FLOAT, [4]))
    return model


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("y = Relu(y)", "a cycle, in which 'Relu'"),
        ("y = Abs(a)  a = Neg(b)  b = Neg(a)", "a cycle, in which 'Neg'"),
        ("y = Abs(a)  a = Neg(x)  a = Relu(x)", "two of them make 'a'"),
        (
            """y = If(c) <then_branch = t () => (float[] p) { p = Neg(y) },
                          else_branch = e () => (float[] q) { q = Neg(x) }>""",
            "a cycle, in which 'If'",
        ),
    ],
)
def test_nodes_that_have_no_order(tmp_path, nodes, problem):
    refused(written(tmp_path, build(f"{VECTOR} {{ {nodes} }}", c=True)), problem)


def test_functions_are_counted_before_they_are_expanded(tmp_path):
    refused(written(tmp_path, chain_of_functions(30, calls=2)), "3,221,225,471 nodes.*limit is 1,000,000")
    refused(written(tmp_path, chain_of_functions(2000, calls=1)), "more than 32 deep")
    assert_close(run(loaded(tmp_path, chain_of_functions(30, calls=1)), {"x": floats(4)}), {"y": -floats(4)})


@pytest.mark.parametrize("name", EXPANDING)
def test_little_is_built_of_a_file_that_expands_to_millions(tmp_path, monkeypatch, name):
    model, problem = EXPANDING[name]
    built, apply = itertools.count(), Folder.apply
    monkeypatch.setattr(Folder, "apply", lambda *arguments: (next(built), apply(*arguments))[1])
    refused(written(tmp_path, model()), problem)
    assert next(built) < 40_000


def test_operators_are_counted_as_they_expand(tmp_path, monkeypatch):
    monkeypatch.setattr(node_limit, "MAX_NODES", 100)
    model = build("(float[50,50] x) => (float[] y) { y = Det(x) }")
    refused(written(tmp_path, model), "more than 100 nodes")


@pytest.mark.parametrize(
    "model",
    [
        lambda: appending(1, 2**62, condition="Less(turn{i}, three)", three=3),
        lambda: appending(1, 2**62, condition="Not(going{i})"),
        lambda: appending(2, 5),
        lambda: doubling(5, "b = Softsign(a)"),
        lambda: copies("float[4] x", "{y} = Mish(x)", 40),
    ],
)
def test_a_forecast_refuses_no_file_within_the_limits(tmp_path, monkeypatch, model):
    monkeypatch.setattr(node_limit, "_FORECAST_INTERVAL", 1)
    monkeypatch.setattr(node_limit, "MAX_UNFORESEEN_NODES", 100)
    path = written(tmp_path, model())
    assert_agrees(ha.load(path), path, {"x": floats(4)})


def test_sizes_that_would_grow_without_bound_get_numbers(tmp_path):
    path = written(
        tmp_path, chain("float[1,1,n] x0", "{y} = MaxPool<kernel_shape=[3],strides=[2],pads=[1,1]>({x})", 400)
    )
    assert_agrees(ha.load(path), path, {"x0": floats(1, 1, 5)})
    with pytest.raises(ha.InputError, match="grow without bound"):
        product([symbol("a")] * 30) // sum(map(symbol, "abcd"))


def test_a_shape_may_pass_through_any_number_of_reshapes(tmp_path):
    link = "u{y} = Unsqueeze({x}, zero)  {y} = Squeeze(u{y}, zero)"
    model = loaded(tmp_path, chain("int64[1] x0", link, 600, "y = ConstantOfShape({x})", zero=[0]))
    assert run(model, {"x0": [3]})["y"].tolist() == [0, 0, 0]


def test_stages_cannot_each_repeat_a_long_chain_of_views(tmp_path):
    stages = " ".join(f"m{index} = Mod({{x}}, n)  c{index} = ConstantOfShape(m{index})" for index in range(400))
    end = f"{stages}  y = Concat<axis=0>({', '.join(f'c{index}' for index in range(400))})"
    model = chain("int64[1] x0", "u{y} = Unsqueeze({x}, zero)  {y} = Squeeze(u{y}, zero)", 200, end, zero=[0], n=[5])
    with pytest.raises(ha.InputError, match="repeat more than 100,000"):
        ha.compile(loaded(tmp_path, model))


@pytest.mark.parametrize(
    "nodes", ["y = Unique<axis=1>(x)", "s = SplitToSequence(x)  y = ConcatFromSequence<axis=0>(s)"]
)
def test_a_size_cannot_ask_for_a_node_for_each_entry(tmp_path, nodes):
    refused(written(tmp_path, build(f"(float[{2**40},2] x) => (float[] y) {{ {nodes} }}")), "the limit is 65,536")


def test_a_kernel_or_a_count_of_inputs_cannot_either(tmp_path):
    text = f"(float[1,1,2,2,2] x, float[1,1,{2**20},1,1] w) => (float[] y) {{ y = ConvTranspose(x, w) }}"
    refused(written(tmp_path, build(text)), "more than 1024 taps")
    body = "b (float a) => (float c) { c = Neg(a) }"
    model = build(f"{VECTOR} {{ y = Scan<num_scan_inputs={2**40}, body={body}>(x) }}")
    refused(written(tmp_path, model), "of its 1 inputs")


def test_graphs_nest_up_to_the_limit(tmp_path):
    model = ha.load(written(tmp_path, nested_branches(wire.MAX_GRAPH_DEPTH)))
    assert_close(run(model, {"x": floats(4)}), {"y": -floats(4)})
    refused(written(tmp_path, nested_branches(wire.MAX_GRAPH_DEPTH + 1)), "nested more than 30 deep")


def test_a_description_of_gigabytes_is_not_read(tmp_path):
    path = written(tmp_path, build(f"{VECTOR} {{ y = Neg(x) }}"))
    with path.open("ab") as file:
        file.write(b"\x32\x80\x80\x80\x80\x10")  # A doc_string of 2**32 bytes, which the file leaves as a hole.
        file.truncate(file.tell() + 2**32)
    refused(path, "limit of 2 GiB")
    path.unlink()


def test_fields_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "MAX_FIELDS", 1000)
    path = written(tmp_path, build(f"{VECTOR} {{ y = Neg(x) }}"))
    path.write_bytes(b"\x08\x0a" * 1000 + path.read_bytes())
    refused(path, "1,000 fields")


@pytest.mark.parametrize("dims", [[2**62, 4], [2**32, 2**32], [0, 2**62, 2**62], [-1, -4], [2] * 100_000, [2**40]])
def test_sizes_that_overflow_or_exceed_the_data(tmp_path, dims):
    model = build(f"{VECTOR} {{ y = Add(x, w) }}", w=floats(4))
    model.graph.initializer[0].dims[:] = dims
    refused(written(tmp_path, model), "is damaged.*'w'")


@pytest.mark.parametrize(
    "nodes",
    [
        "c = ConstantOfShape(huge)",
        "c = Expand(x, huge)",
        "c = Tile(x, count)",
        "n = Squeeze(count)  r = Range(zero, n, one)  c = Cast<to=1>(r)",
    ],
)
def test_constants_of_terabytes_are_never_made(tmp_path, nodes):
    text = f"(float[1] u) => (float[] y) {{ {nodes}  e = Exp(c)  y = Add(e, u) }}"
    model = loaded(tmp_path, build(text, x=floats(4), huge=[2**38, 4], count=[2**38], zero=0, one=1))
    with pytest.raises(ha.BudgetError) as caught:
        ha.compile(model, budget="1GiB")({"u": floats(1)})
    assert caught.value.minimum_bytes >= 2**40


def test_a_tensor_beyond_64_bits_is_refused(tmp_path):
    model = loaded(tmp_path, build("(float[1] u) => (float[] y) { e = Expand(u, n)  y = Exp(e) }", n=[2**40, 2**40]))
    with pytest.raises(ha.InputError, match="too large"):
        run(model, {"u": floats(1)})


@pytest.mark.parametrize("name", [b"Neg", b"else_branch", b"then_branch1"])
def test_names_are_text_at_every_depth(tmp_path, name):
    path = written(tmp_path, nested_branches(2))
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    refused(path, "not UTF-8")


def test_names_cannot_break_the_line_of_an_error(tmp_path):
    model = build("(float[n,3] x) => (float[] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "a\nb\x1b[2J"
    with pytest.raises(ha.InputError, match="must have the shape") as caught:
        run(loaded(tmp_path, model), {"x": floats(2, 4)})
    assert str(caught.value).isprintable()


@pytest.fixture(params=["embedded", "external", "hold"])
def stored(request, tmp_path):
    """A model's path and that of its weights, which were written long ago."""
    external = {"save_as_external_data": True, "location": "weights"} if request.param == "external" else {}
    model, path = loaded(tmp_path, build(PRODUCT, w=floats(64, 2048)), **external), tmp_path / "model.onnx"
    if request.param == "hold":
        model.save(path := tmp_path / "model.hold")
    weights = tmp_path / "weights" if external else path
    os.utime(weights, (0, 0))
    return path, weights


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 8192)], ids=["overwritten", "truncated"])
def test_a_file_that_changes_in_place_stops_every_use(stored, tmp_path, spill_dir, budget, change):
    model = ha.load(stored[0])
    used, unused = (ha.compile(model, budget=budget, spill_dir=spill_dir) for _ in range(2))
    trainer = ha.Trainer(model, loss="mse", budget=budget, spill_dir=spill_dir)
    used(FEED)
    change(stored[1])
    for use in (
        lambda: used(FEED),
        lambda: unused(FEED),
        lambda: model(FEED),
        lambda: model.weights["w"],
        lambda: model.save(tmp_path / "copy.onnx"),
        lambda: model.save(tmp_path / "copy.hold"),
        lambda: trainer.step({**FEED, "labels": floats(2, 2048)}),
    ):
        with pytest.raises(ha.ModelError, match=f"{stored[1].name}' was .* while in use"):
            use()


def test_a_file_that_changes_during_a_run_gives_no_result(stored, monkeypatch):
    compiled, temporaries = ha.compile(ha.load(stored[0])), State.temporaries
    monkeypatch.setattr(State, "temporaries", lambda state: overwrite(stored[1]) or temporaries(state))
    with pytest.raises(ha.ModelError, match="changed while in use"):
        compiled(FEED)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_file_that_is_replaced_by_renaming_serves_on(stored, tmp_path, spill_dir, budget):
    compiled = ha.compile(ha.load(stored[0]), budget=budget, spill_dir=spill_dir)
    stored[1].chmod(0o400)
    (tmp_path / "new").write_bytes(b"another model")
    (tmp_path / "new").replace(stored[1])
    np.testing.assert_allclose(compiled(FEED)["y"], FEED["x"] @ floats(64, 2048), atol=1e-4)

import json
import os
from pathlib import Path

import numpy as np
import pytest
import small_models as small
from exported_library import BAD_ARGUMENT, BAD_INPUT, DISK_ERROR, Failure, Network, check, library

import holdall as ha
from holdall import _native
from holdall.cli import main
from holdall.compiler import lowering


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_bits(ours, theirs):
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in ours.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in theirs.items()
    }


def shapes(feed):
    return {name: array.shape for name, array in feed.items()}


def assert_exports(model, feeds, spill_dir=None, **options):
    """Each plan must give Python's bits, also after the others have run."""
    figures, run = ha.export(model, "out", shape=list(map(shapes, feeds)), **options), ha.compile(model)
    network = Network("out", spill_dir=spill_dir)
    for number in [*range(len(feeds)), 0]:
        assert_same_bits(network(feeds[number], number), run(feeds[number]))
    return figures


@pytest.mark.parametrize("name", [None, "model.onnx", "model.hold"])
@pytest.mark.parametrize("budget", [None, "min", "900KiB"])
def test_every_plan_gives_the_bits_of_python(name, budget, spill_dir):
    model = small.language_model(vocabulary=2000, width=256)
    if name:
        model.save(name)
        model = ha.load(name)
    feeds = [{"input_ids": small.tokens(*shape)} for shape in [(1, 5), (3, 7)] + [(0, 4)] * (not budget)]
    figures = assert_exports(model, feeds, spill_dir, budget=budget, threads=2)
    assert (figures["read_bytes"] > 0) == (budget is not None)
    assert budget != "900KiB" or figures["peak_bytes"] <= 900 << 10


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_large_table_stays_in_the_folder(monkeypatch, budget, spill_dir):
    monkeypatch.setattr(lowering, "LARGE_TABLE_BYTES", 1)
    table = ha.Variable(np.arange(3000, dtype="f4").reshape(1000, 3))
    ha.capture(lambda ids: ha.take(table, ids, 0), small.tokens(2, 5)).save("model.onnx")
    model = ha.load("model.onnx")
    assert lowering.looked_up_tables(model.graph, model.store)
    assert_exports(model, [{name: small.tokens(2, 5) for name in model.inputs}], spill_dir, budget=budget)


@pytest.mark.parametrize("name", ["llama", "llama.gguf", "bert"])
def test_a_family_exports_with_its_weights_as_they_are_stored(name):
    import small_families
    import torch

    family = Path(name).stem
    small_families.saved(family, family, dtype=torch.bfloat16, intermediate_size=64)
    if name != family:
        ha.load(family).save(name, quantize="q4_0")
    model = ha.load(name)
    feed = dict.fromkeys(model.inputs, np.ones((2, 9), int)) | {"input_ids": small_families.tokens(2, 9)}
    feed = {key: array * (key != "token_type_ids") for key, array in feed.items()}
    for budget in (None, "min"):
        assert_exports(model, [feed], budget=budget, spill=False)
    assert os.path.getsize("out/model/weights") < 0.6 * sum(x.nbytes for x in model.weights.values())
    if family == "bert":
        with pytest.raises(ha.InputError, match="at most 40 tokens"):
            ha.export(model, "out", shape={"input_ids": (1, 41)})


def test_outputs_of_any_kind_arrive():
    def several(x, flag, unused):
        return {"x": x, "total": ha.where(flag, ha.sum(x), 0.0), "fixed": ha.constant([3, 4]), "positive": x > 0}

    feed = {"x": np.float32([[1, -2, 5]]), "flag": np.array(True), "unused": np.int8([1])}
    assert_exports(ha.capture(several, *feed.values()), [feed])


def test_each_network_has_its_own_copy_of_a_weight_that_runs_update():
    total = ha.Variable(np.float32([1, 2]), name="total")

    def add(x):
        total.assign(total + x)
        return total * 1

    feed = {"x": np.float32([10, 20])}
    ha.export(ha.capture(add, feed["x"]), "out", budget="min")
    first, second = Network("out"), Network("out")
    assert [each(feed)["output"].tolist() for each in (first, first, second)] == [[11, 22], [21, 42], [11, 22]]


def test_a_plan_spills_to_the_folder_that_the_network_names(spill_dir):
    def crossed(x):
        wide = ha.tanh(x @ ha.transpose(x))
        return ha.sum(ha.tanh(wide @ wide) @ wide, axis=1)

    feed = {"x": np.random.default_rng(0).standard_normal((768, 8), np.float32)}
    assert assert_exports(ha.capture(crossed, feed["x"]), [feed], spill_dir / "new", budget="min")["spill_bytes"]
    assert os.listdir(spill_dir / "new") == []
    with pytest.raises(Failure, match=r"cannot spill to 'out/model/plans'.*--no-spill") as failure:
        Network("out", spill_dir="out/model/plans")(feed)
    assert failure.value.status == DISK_ERROR


def test_a_folder_runs_with_the_instruction_set_that_it_was_exported_with(isa):
    assert_exports(small.language_model(width=64), [{"input_ids": small.tokens(2, 9)}], threads=3)
    assert [library().holdall_thread_count(x.handle) for x in (Network("out", 2), Network("out", 9))] == [2, 3]
    names = [name for name in _native.available_isas() if name.encode() in Path("out/model/plans").read_bytes()]
    assert names[-1] == isa


def test_wrong_arguments_get_a_status_and_the_next_run_works():
    model, ids = small.language_model(), small.tokens(1, 4)
    ha.export(model, "out", shape={"input_ids": (1, 4)})
    network, logits = Network("out"), np.empty((1, 4, small.VOCABULARY), "f")
    for status, message, *arguments in [
        (BAD_ARGUMENT, "there is no plan 1", 1, [ids], [logits]),
        (BAD_ARGUMENT, "has 1 inputs, but got 0", 0, [], [logits]),
        (BAD_ARGUMENT, "input 'input_ids' takes 32 bytes, but got 16", 0, [ids.astype("i4")], [logits]),
        (BAD_ARGUMENT, "not aligned to 8", 0, [np.zeros(33, "u1")[1:]], [logits]),
        (BAD_ARGUMENT, "output 'logits' overlaps", 0, [logits.ravel()[2:10]], [logits]),
        (BAD_INPUT, "index 99 is out of range at '.+', which takes 0 to 22", 0, [ids * 0 + 99], [logits]),
    ]:
        with pytest.raises(Failure, match=message) as failure:
            network.run(*arguments)
        assert failure.value.status == status
    for name, count in (("load_model", 2), ("new_network", 4), ("run", 6)):
        with pytest.raises(Failure, match="is null"):
            check(getattr(library(), f"holdall_{name}")(*[None] * count))
    assert not library().holdall_plan_at(None, None)
    assert_same_bits(network({"input_ids": ids}), ha.compile(model)({"input_ids": ids}))


def command(capsys, *flags):
    status = main(["export", "model.onnx", "--output", "out", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


def test_the_command_pairs_shapes_in_order_and_replaces_only_its_own_folder(capsys):
    types = [ha.TensorType(np.dtype("f4"), shape) for shape in (("n", 2), ("m",), ("n", 1))]
    ha.capture(lambda a, b, c: a * c + ha.sum(b), *types).save("model.onnx")
    for _ in range(2):
        status, figures = command(capsys, "--shape", "a=1x2", "b=5", "--shape", "a=3x2")
        assert status == 0
    assert [plan["shapes"] for plan in figures["plans"]] == [{"a": [n, 2], "b": [5], "c": [n, 1]} for n in (1, 3)]
    assert "give it 3, or one" in command(capsys, "--shape", "a=1x2", "a=2x2", "a=3x2", "b=1", "b=2")[1]["error"]
    assert "such as --shape b=1" in command(capsys, "--shape", "a=1x2")[1]["error"]
    Path("out/main.c").touch()
    assert "holds 'main.c'" in command(capsys, "--shape", "a=1x2", "b=1")[1]["error"]


def test_a_refusal_names_a_budget_that_works(capsys):
    small.language_model(vocabulary=2000, width=256).save("model.onnx")
    status, refusal = command(capsys, "--shape", "input_ids=1x4", "--budget", "2MiB")
    assert status == 3 and not Path("out").exists()
    status, figures = command(capsys, "--shape", "input_ids=1x4", "--budget", str(refusal["minimum_bytes"]))
    assert status == 0 and figures["peak_bytes"] < figures["process_bytes"] <= refusal["minimum_bytes"]


def test_what_cannot_be_exported_is_refused():
    branching = ha.capture(lambda x: ha.cond(ha.sum(x) > 0, lambda: x + 1, lambda: x - 1), np.ones(2, "f"))
    with pytest.raises(ha.InputError, match="runs in stages"):
        ha.export(branching, "out")
    for message, options in [
        ("this machine's", {"budget": "auto"}),
        ("give one of them", {"budget": "min", "process_budget": "min"}),
        ("list of such dictionaries", {"shape": (1, 4)}),
        ("whole numbers", {"shape": {"input_ids": "1x4"}}),
        ("must have the shape", {"shape": {"input_ids": (4,)}}),
    ]:
        with pytest.raises(ha.InputError, match=message):
            ha.export(small.language_model(), "out", **options)
    assert not Path("out").exists()

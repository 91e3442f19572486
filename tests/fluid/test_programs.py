"""Programs, their names and guards, and what clones and saved programs keep."""

import copy
import dataclasses

import numpy as np
import pytest
from fluid_harness import bits, start, starting_as, value

import holdall as ha
import holdall.fluid as fluid
from holdall.fluid import layers as L

COPIES = {
    "clone": fluid.Program.clone,
    "deepcopy": copy.deepcopy,
    "saved": lambda program: fluid.Program.parse_from_string(program.desc.serialize_to_string()),
}
# A value other than the default for every field. A field that is added must be added here, and so be checked.
FIELDS = {
    "shape": (2, 3),
    "dtype": np.dtype("float64"),
    "persistable": True,
    "stop_gradient": True,
    "is_data": True,
    "need_check_feed": True,
    "error_clip": fluid.clip.ErrorClipByValue(2),
    "initializer": fluid.initializer.NumpyArrayInitializer(np.ones((2, 3))),
    "trainable": False,
    "optimize_attr": {"learning_rate": 0.5},
    "regularizer": fluid.regularizer.L1Decay(0.1),
    "gradient_clip_attr": fluid.clip.GradientClipByGlobalNorm(3, "group"),
    "do_model_average": True,
}


def state(thing, *without):
    return {name: each for name, each in vars(thing).items() if name not in ("block", *without)}


@pytest.mark.parametrize("how", [*COPIES, "for_test"])
def test_a_copy_keeps_every_field(how):
    program = fluid.default_main_program()
    block, program.random_seed = program.global_block(), 7
    assert set(state(block.create_parameter("w", **FIELDS))) == {"name", "lod_level", "type", *FIELDS}
    plain = {field.name for field in dataclasses.fields(fluid.Variable)}
    block.create_var("v", **{name: each for name, each in FIELDS.items() if name in plain})
    with fluid.name_scope("head"):
        L.fc(L.data("x", [3]), 2, act="relu")
    fluid.memory_optimize(program, {"x"}, budget="1GiB")

    other = COPIES[how](program) if how in COPIES else program.clone(for_test=True)
    assert state(other, "blocks", "_version") == state(program, "blocks", "_version")
    assert state(other.block(0), "program", "vars", "ops") == state(block, "program", "vars", "ops")
    for old, new in zip([*program.list_vars(), *block.ops], [*other.list_vars(), *other.block(0).ops], strict=True):
        assert type(new) is type(old)
        np.testing.assert_equal(state(new), state(old))
        assert new.block is other.global_block()


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_trains_as_the_original_does_and_edits_stay_apart(how):
    weight = starting_as([[1], [2]], name="w", learning_rate=0.5, regularizer=fluid.regularizer.L2Decay(0.1))
    loss = L.mean(L.fc(L.data("x", [2]), 1, param_attr=weight, bias_attr=starting_as([3], name="b", trainable=False)))
    program = fluid.default_main_program()
    other, text = COPIES[how](program), program.to_string(True, with_details=True)
    fluid.optimizer.SGD(0.1).minimize(other.global_block().var(loss.name))
    other.global_block().var("w").optimize_attr["learning_rate"] = 9
    other.global_block().ops[0]._set_attr("note", 1)
    assert program.to_string(True, with_details=True) == text

    fluid.optimizer.SGD(0.1).minimize(loss)
    for each in (program, other, COPIES[how](program)):
        start().run(each, {"x": np.float32([[1, 1]])})
        np.testing.assert_allclose([*value("w").flat, *value("b")], [0.945, 1.94, 3], rtol=1e-6)


def test_a_test_clone_taken_after_minimize_does_not_train():
    loss = L.mean(L.square(L.fc(L.data("x", [1]), 1, param_attr=starting_as([[1]], name="w"), bias_attr=False)))
    forward = str(fluid.default_main_program())
    _, [(_, grad)] = fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    L.reduce_sum(grad)
    test, exe, feed = fluid.default_main_program().clone(for_test=True), start(), {"x": np.float32([[2]])}
    assert str(test) == forward
    assert [exe.run(test, feed, [loss])[0].item() for _ in range(3)] == [4, 4, 4]
    exe.run(feed=feed)
    assert exe.run(test, feed, ["w"])[0].item() == pytest.approx(0.2)


def test_names_and_text_follow_fluid():
    x = L.data("x", [3])
    with fluid.name_scope("outer"), fluid.name_scope("inner"):
        y = L.fc(L.abs(L.abs(x)), 2, act="relu")
    fluid.optimizer.Adam().minimize(L.mean(y))
    block = fluid.default_main_program().global_block()
    assert " ".join(block.vars).startswith("x abs_0.tmp_0 abs_1.tmp_0 fc_0.w_0 fc_0.tmp_0 fc_0.b_0 fc_0.tmp_1 ")
    assert {"fc_0.w_0@GRAD", "fc_0.w_0_moment1_0", "learning_rate_0"} < set(block.vars)
    assert [op.type for op in block.ops[2:5] + block.ops[-2:]] == ["mul", "elementwise_add", "relu", "adam", "adam"]
    assert (y.shape, y.op.attr("op_namescope"), y.op.input("X")) == ((-1, 2), "/outer/inner/", ["fc_0.tmp_1"])
    assert "parameter fc_0.w_0: float32[3,2] persistable\n" in str(block.program)
    assert "fc_0.tmp_0 = mul(X=[abs_1.tmp_0], Y=[fc_0.w_0], x_num_col_dims=1" in str(block.program)
    assert len(fluid.default_startup_program().all_parameters()) == 2
    with fluid.unique_name.guard("my_"):
        assert fluid.unique_name.generate("fc") == "my_fc_0"
    assert fluid.unique_name.generate("fc") == "fc_1"


@pytest.mark.parametrize(
    ("shape", "options", "declared"),
    [([3], {}, (-1, 3)), ([3], {"append_batch_size": False}, (3,)), ([2, None], {}, (2, -1)), ([-1, 3], {}, (-1, 3))],
)
def test_data_gets_a_batch_axis_unless_a_size_is_unknown(shape, options, declared):
    assert L.data("x", shape, **options).shape == declared


def test_guards_restore_after_an_exception():
    def defaults():
        return fluid.default_main_program(), fluid.default_startup_program(), fluid.global_scope()

    before, programs = defaults(), fluid.program_guard(fluid.Program(), fluid.Program())
    with pytest.raises(KeyError), programs, fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard("other"):
        raise KeyError
    assert (defaults(), fluid.unique_name.generate("a")) == (before, "a_0")


def test_ops_can_be_appended_by_hand_and_a_name_written_twice():
    block, x = fluid.default_main_program().global_block(), L.data("x", [2], stop_gradient=False)
    y = block.create_var(name="y")
    block.append_op(type="scale", inputs={"X": x}, outputs={"Out": y}, attrs={"scale": 3.0})
    block.append_op(type="elementwise_mul", inputs={"X": [y], "Y": "y"}, outputs={"Out": y})
    results = start().run(None, {"x": np.float32([[1, 2]])}, [y, *fluid.gradients(y, x)])
    assert (y.shape, bits(results)) == ((-1, 2), bits(np.float32([[[9, 36]], [[18, 36]]])))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda block: block.var("absent"), ValueError, "'absent'"),
        (lambda block: block.var(3), TypeError, "name"),
        (lambda block: block.create_parameter("w", shape=[-1, 2]), ValueError, "'w'"),
        (lambda block: block.create_parameter("w"), ValueError, "'w'"),
        (lambda block: block.append_op("nothing", {"X": "x"}), ValueError, "'nothing' is not supported"),
        (lambda block: block.append_op("relu", {"Y": "x"}), ValueError, "relu of 'x'"),
        (lambda block: L.concat([block.var("x"), L.data("y", [3])]), ValueError, r"'x' float32\[batch,2\], 'y'"),
        (lambda block: setattr(block.program, "random_seed", 0.5), ValueError, "random_seed"),
        (lambda block: fluid.program_guard(block).__enter__(), TypeError, "Program"),
        (lambda block: fluid.memory_optimize(block.program, level=2), ValueError, "level"),
        (lambda block: fluid.memory_optimize(block.program, budget="lots"), ValueError, "lots"),
        (lambda block: L.data("words", [1], lod_level=2), ValueError, "'words' has lod_level 2"),
        (lambda block: L.dynamic_lstm, AttributeError, "no 'dynamic_lstm'"),
        (lambda block: L.sequence_pool(block.var("x"), "sum"), ValueError, "with lod_level=1"),
        (lambda block: fluid.Program.parse_from_string(b"\x0a\x03abc"), ha.ModelError, "Paddle's own"),
    ],
)
def test_mistakes_are_named_and_append_nothing(mistake, error, message):
    block = L.data("x", [2]).block
    with pytest.raises(error, match=message):
        mistake(block)
    assert not block.ops

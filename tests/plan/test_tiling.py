"""What the one tiling pass finds, shown by budgets that only that tiling can meet."""

import numpy as np
import pytest
from random_programs import program_of

import holdall as ha
from holdall.base.units import MIB


def within(program, budget, **options):
    """The plan at a budget, once its bits are seen to be the plain plan's."""
    session = program.session(budget=budget, threads=1, **options)
    assert program.bits(session) == program.bits(program.session(optimize=False))
    assert session.plan(program.shapes).peak_bytes <= budget
    return session.plan(program.shapes)


def rows(network, *shape):
    return network.input("x", network.rng.standard_normal(shape, np.float32), 0)


def test_micro_batches_need_neither_disk_nor_recomputing(tmp_path):
    def describe(network):
        x = rows(network, 64, 256, 32)
        for _ in range(8):
            x = ha.tanh(x @ network.weight(32, 32))
        return ha.mean(x * x)

    plan = within(program_of(describe, tmp_path, ha.optim.AdamW()), 2 * MIB, spill=False)
    assert plan.plain_bytes > 20 * plan.peak_bytes
    assert plan.recomputed_flops == 0


def compared(batch, width=32):
    """Layers over a table of tokens and one of positions, and a loss that compares all the examples."""

    def describe(network):
        ids = network.input("ids", network.rng.integers(0, 100, (batch, 64)), 0)
        x = ha.embedding(ids, network.weight(100, width)) + network.weight(64, width)
        for _ in range(8):
            x = ha.tanh(x @ network.weight(width, width)) + network.weight(width)
        vectors = ha.mean(x, 1)
        return ha.cross_entropy(vectors @ vectors[::-1].T, ha.arange(batch))

    return describe


def test_micro_batches_run_on_both_sides_of_a_loss_that_compares_all_examples(tmp_path):
    plan = within(program_of(compared(256), tmp_path, ha.optim.AdamW()), 3 * MIB // 2, spill=False)
    assert plan.peak_bytes < 256 * 64 * 32 * 4, "one layer's result is never whole"
    assert plan.recomputed_flops < plan.flops / 3


def test_micro_batches_write_only_the_weights_that_change(tmp_path, spill_dir):
    plan = within(program_of(compared(32, 256), tmp_path, ha.optim.AdamW()), 6 * MIB, spill_dir=spill_dir)
    assert 0 < plan.written_bytes <= plan.weight_bytes


def decoder(batch, layers=12):
    """Frozen layers of attention and a gated MLP, with a thin trained term beside each, and some labels ignored."""

    def describe(network):
        def fixed(*shape):
            weight = network.weight(*shape)
            network.frozen.update([network.weights.popitem()])
            return weight

        def frozen(x, width):
            return x @ fixed(x.shape[-1], width)

        ids = network.rng.integers(0, 500, (batch, 256))
        x = ha.embedding(network.input("ids", ids, 2), fixed(500, 64))
        for _ in range(layers):
            parts = ha.split(frozen(ha.rms_norm(x, 64), 192), 3, -1)
            heads = [ha.swapaxes(part.reshape(*x.shape[:2], 2, 32), 1, 2) for part in parts]
            x = x + ha.swapaxes(ha.scaled_dot_product_attention(*heads, is_causal=True), 1, 2).reshape(x.shape)
            normal = ha.rms_norm(x, 64)
            hidden = ha.silu(frozen(normal, 256)) * frozen(normal, 256)
            x = x + frozen(hidden, 64) + hidden @ network.weight(256, 2) @ network.weight(2, 64)
        return ha.cross_entropy(frozen(x, 500), network.input("labels", np.where(ids % 3, ids, -100), 2))

    return describe


def test_a_batch_takes_little_more_than_one_example_and_writes_nothing(tmp_path, spill_dir):
    one, many = (program_of(decoder(batch), tmp_path, ha.optim.AdamW(), seed=batch) for batch in (1, 6))
    least = one.session(budget="min", spill=False, threads=1).plan(one.shapes).peak_bytes
    plan = within(many, int(1.15 * least), spill=False)
    assert plan.recomputed_flops > 0
    assert plan.read_bytes > plan.weight_bytes, "the loop over examples reads the weights again"
    assert within(many, 2 * least, spill_dir=spill_dir).written_bytes == 0


def test_checkpoints_are_preferred_to_writing_and_more_memory_recomputes_less(tmp_path, spill_dir):
    program = program_of(decoder(1), tmp_path, ha.optim.AdamW())
    free = program.session(threads=1).plan(program.shapes).peak_bytes
    tight, roomy = (within(program, free * share // 10, spill_dir=spill_dir) for share in (4, 6))
    assert tight.written_bytes == roomy.written_bytes == 0
    assert roomy.recomputed_flops < tight.recomputed_flops < tight.flops / 3


def test_logits_never_exist_whole(tmp_path):
    def describe(network):
        labels = network.input("labels", network.rng.integers(0, 4000, (1, 2048)), 0)
        return ha.cross_entropy(rows(network, 1, 2048, 16) @ network.weight(16, 4000), labels)

    plan = within(program_of(describe, tmp_path, ha.optim.SGD()), 6 * MIB, spill=False)
    assert plan.peak_bytes < 2048 * 4000 * 4 // 5


def test_a_wide_gated_layer_is_cut_along_its_width(tmp_path):
    def describe(network):
        x, hidden = rows(network, 256, 64), 16384
        gated = ha.silu(x @ network.weight(64, hidden)) * (x @ network.weight(64, hidden))
        return {"y": gated @ network.weight(hidden, 64)}

    plan = within(program_of(describe, tmp_path), 3 * MIB, spill=False)
    assert plan.read_bytes == plan.weight_bytes == 12 * MIB


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_is_trained_in_strips(tmp_path, spill_dir, transposed):
    def describe(network):
        weight = network.weight(2048, 1024).T if transposed else network.weight(1024, 2048)
        return ha.mean(ha.square(rows(network, 16, 1024) @ weight))

    plan = within(program_of(describe, tmp_path, ha.optim.AdamW()), 3 * MIB, spill_dir=spill_dir)
    assert plan.written_bytes < plan.weight_bytes * 1.05, "the gradient went to the disk"


def test_an_embedding_is_updated_by_rows(tmp_path, spill_dir):
    def describe(network):
        ids = network.input("ids", network.rng.integers(-30000, 30000, (4, 50)), 0)
        return ha.mean(ha.square(ha.embedding(ids, network.weight(30000, 64))))

    plan = within(program_of(describe, tmp_path, ha.optim.AdamW()), MIB, spill_dir=spill_dir)
    assert plan.written_bytes < plan.weight_bytes * 1.05


def test_a_tied_embedding_gets_the_gradient_of_the_head_as_it_is_updated(tmp_path, spill_dir):
    def describe(network):
        ids = network.input("ids", network.rng.integers(0, 8000, (2, 32)), 0)
        table = network.weight(8000, 256)
        x = ha.embedding(ids, table)
        for _ in range(16):
            x = ha.tanh(x @ network.weight(256, 256))
        return ha.cross_entropy(x @ table.T, ids)

    plan = within(program_of(describe, tmp_path, ha.optim.AdamW()), 7 * MIB, spill_dir=spill_dir)
    logits_bytes = 2 * 32 * 8000 * 4
    assert plan.written_bytes < plan.weight_bytes * 1.05 + logits_bytes, "the gradient went to the disk"


def test_loops_nest_where_every_side_of_a_product_is_too_large(tmp_path, spill_dir):
    def describe(network):
        x = ha.tanh(rows(network, 1024, 1024))
        return ha.mean(ha.square(x @ network.weight(1024, 1024)))

    plan = within(program_of(describe, tmp_path, ha.optim.SGD()), 7 * MIB // 2, spill_dir=spill_dir)
    assert plan.peak_bytes < plan.weight_bytes


def test_more_iterations_do_not_make_a_larger_plan(tmp_path):
    def buffers(batch):
        def describe(network):
            x = network.input("x", np.broadcast_to(np.float32(1), (batch, 256, 32)), 0)
            return ha.mean(ha.tanh(ha.tanh(x @ network.weight(32, 32)) @ network.weight(32, 32)))

        program = program_of(describe, tmp_path, ha.optim.SGD())
        return len(program.session(budget=2 * MIB, threads=1, spill=False).plan(program.shapes).origin.sized.buffers())

    assert buffers(100_000) == buffers(50_000) <= buffers(100)


def test_recomputing_serves_where_examples_depend_on_each_other(tmp_path):
    def describe(network):
        x = rows(network, 1024, 128)
        for _ in range(36):
            x = ha.tanh(ha.softmax(x, 0) @ network.weight(128, 128)) + x[::-1]
        return ha.mean(x * x)

    program = program_of(describe, tmp_path, ha.optim.SGD())
    plan = within(program, program.session().plan(program.shapes).peak_bytes * 2 // 3, spill=False)
    assert 0 < plan.recomputed_flops < plan.flops / 3

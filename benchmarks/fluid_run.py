"""The cost of a cached `Executor.run`, and what `memory_optimize` saves on a convolutional net of 20 layers."""

import timeit

import numpy as np

import holdall.fluid as fluid
from holdall.base.units import format_size

BATCH = 32


def cached_run_microseconds(optimize):
    """Of the program in examples/fluid_memory_optimize.py: the median and the 90th percentile of 20,000 runs."""
    main = fluid.Program()
    with fluid.program_guard(main, fluid.Program()):
        absolutes = [fluid.layers.abs(fluid.layers.data(name, [1, 2, 2])) for name in "ab"]
        fetch_list = [fluid.layers.square_error_cost(*absolutes), *absolutes]
    if optimize:
        fluid.memory_optimize(main)
    exe, feed = fluid.Executor(), dict.fromkeys("ab", np.arange(1, 5, dtype="float32").reshape(1, 2, 2))
    seconds = timeit.repeat(lambda: exe.run(main, feed, fetch_list), number=1, repeat=20_000)
    return np.percentile(seconds, [50, 90]) * 1e6


def convolutional_net(batch_norm):
    """A program that trains, and its loss."""
    main = fluid.Program()
    with fluid.program_guard(main, fluid.Program()):
        x, label = fluid.layers.data("image", [3, 32, 32]), fluid.layers.data("label", [1], dtype="int64")
        for _ in range(20):
            x = fluid.layers.conv2d(x, 32, 3, padding=1)
            x = fluid.layers.batch_norm(x, act="relu") if batch_norm else fluid.layers.relu(x)
        chances = fluid.layers.fc(fluid.layers.pool2d(x, pool_type="avg", global_pooling=True), 10, act="softmax")
        loss = fluid.layers.mean(fluid.layers.cross_entropy(chances, label))
        fluid.optimizer.Momentum(0.01, 0.9).minimize(loss)
    return main, loss


def plan_of(program, loss, **settings):
    """With `settings`, after `memory_optimize`."""
    program = program.clone()
    if settings:
        fluid.memory_optimize(program, **settings)
    return fluid.Executor().plan(program, {"image": (BATCH, 3, 32, 32), "label": (BATCH, 1)}, [loss])


def main():
    for optimize in (False, True):
        median, slow = cached_run_microseconds(optimize)
        print(f"cached run, {'optimized' if optimize else 'plain'}: median {median:.1f} us, 90% in {slow:.1f} us")
    for batch_norm in (False, True):
        program, loss = convolutional_net(batch_norm)
        print(f"20 layers at batch {BATCH}, {'with' if batch_norm else 'without'} batch norm")
        plain, reusing = plan_of(program, loss), plan_of(program, loss, budget=None)
        halved = plan_of(program, loss, budget=reusing.peak_bytes // 2)
        peaks = (format_size(plan.peak_bytes) for plan in (plain, reusing, halved))
        print("  training peak: {} plain, {} optimized, {} with half of that as the budget".format(*peaks))
        print(
            f"    recomputed {halved.recomputed_flops / halved.flops:.0%}, written {format_size(halved.written_bytes)}"
        )
        test = program.clone(for_test=True)
        before, after = plan_of(test, loss).arena_bytes, plan_of(test, loss, budget=None).arena_bytes
        print(f"  inference arena: {format_size(before)} plain, {format_size(after)} optimized ({before / after:.1f}x)")


if __name__ == "__main__":
    main()

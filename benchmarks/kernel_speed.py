"""The speed of single kernels on the shapes of common models, in GFLOP/s, and the rate at which they read their weight.

    python benchmarks/kernel_speed.py [PATTERN] [--isa avx2] [--threads 2]

Each call takes another copy of its weight, so that weights come from memory as they do in a model. One thread is timed
by its own CPU time, which other processes disturb least; more are timed by the clock.
"""

import argparse
import mmap
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.ir.blocks import BLOCKS
from holdall.ir.panels import WIDTH
from holdall.ir.primitive import real
from holdall.ir.types import Array
from holdall.ops.blocks import GROUP_TERMS, ROUNDED_GROUP_BYTES

COLD_BYTES = 96 << 20  # Well over a last-level cache.


class Case(NamedTuple):
    kernel: str
    inputs: list[Array]
    outputs: list[Array]
    attrs: list[int]
    flops: int
    weight: int | None = None  # Which input it is.


def filled(*shape: int) -> Array:
    """On ordinary pages, as in a mapped file. NumPy would ask for huge ones."""
    array = np.ndarray(shape, np.float32, mmap.mmap(-1, 4 * int(np.prod(shape)), mmap.MAP_PRIVATE))
    array[...] = np.linspace(-1, 1, shape[-1], dtype=np.float32)
    return array


def channels_last(images: int, channels: int, side: int) -> Array:
    return filled(images, side, side, channels).transpose(0, 3, 1, 2)


def matmul(form: str, rows: int, depth: int, columns: int) -> Case:
    """`form` says which factors lie transposed: nn is x @ w, nt is x @ w.T, and tn is the gradient of a weight.

    In np, the weight lies in panels, as in a .hold file.
    """
    left = filled(depth, rows).T if form[0] == "t" else filled(rows, depth)
    right = filled(columns, depth).T if form[1] == "t" else filled(depth, columns)
    result = filled(rows, columns)
    if form[1] == "p":
        right, result = filled(columns // WIDTH, depth, WIDTH).swapaxes(0, 1), result.reshape(rows, -1, WIDTH)
    return Case("matmul", [left, right], [result], [depth, 0], 2 * rows * depth * columns, 1)


def blocks(encoding: str, rows: int, columns: int) -> Array:
    """A weight whose bytes are all alike, and make no scale that is not finite."""
    weights, nbytes = BLOCKS[encoding]
    return np.full((rows, columns // weights, nbytes), 0x21, np.uint8)


def quantized(encoding: str, rows: int, depth: int, columns: int) -> Case:
    """x @ w.T, without the rounding of x, which several products share."""
    weight, attrs = blocks(encoding, columns, depth), [[*BLOCKS].index(encoding), 0]
    rounded = np.zeros((rows, depth // GROUP_TERMS, ROUNDED_GROUP_BYTES), np.uint8).reshape(rows, weight.shape[1], -1)
    return Case("quantized_matmul", [rounded, weight], [filled(rows, columns)], attrs, 2 * rows * depth * columns, 1)


def decoding(encoding: str, rows: int, depth: int, columns: int) -> Case:
    """x @ w, as in the gradient of the product above."""
    weight, attrs = blocks(encoding, depth, columns), [[*BLOCKS].index(encoding), 0]
    result = filled(rows, columns).reshape(rows, weight.shape[1], -1)
    return Case("decoding_matmul", [filled(rows, depth), weight], [result], attrs, 2 * rows * depth * columns, 1)


def conv(kernel: str, images: int, side: int, channels: int, outputs: int, taps: int, stride: int) -> Case:
    x, y = channels_last(images, channels, side), channels_last(images, outputs, side // stride)
    padding = taps // 2 if taps > stride else 0
    attrs, flops = [stride, stride, padding, padding, 1, 1, 1, 0], 2 * y.size * channels * taps**2
    if kernel == "conv_weight_grad":
        return Case(kernel, [x, y], [channels_last(outputs, channels, taps)], attrs, flops)
    source, result = (x, y) if kernel == "conv" else (y, x)
    return Case(kernel, [source, filled(outputs, channels, taps, taps)], [result], attrs, flops, 1)


def grouped(kernel: str, images: int, side: int, channels: int, taps: int, width: int) -> Case:
    """Each group has `width` channels, so 1 is depthwise."""
    x, y = channels_last(images, channels, side), channels_last(images, channels, side)
    weight = channels_last(channels, width, taps)
    attrs, flops = [1, 1, taps // 2, taps // 2, 1, 1, channels // width, 0], 2 * y.size * width * taps**2
    return Case(kernel, *(([x, weight], [y]) if kernel == "conv" else ([x, y], [weight])), attrs, flops)


def attention(kernel: str, batch: int, length: int, features: int, causal: bool) -> Case:
    """Twelve heads. Hidden keys count as work, so a causal figure can pass the machine's peak."""
    k, v, dk, dv = (filled(batch, length, 12, features).swapaxes(1, 2) for _ in range(4))
    q, out, g, dq = (filled(batch, length, 12, features).swapaxes(1, 2)[:, :, None] for _ in range(4))
    numbers, stats = np.arange(length), filled(batch, 12, 1, length, 2)
    spans = [np.broadcast_to(each, q.shape[:4]) for each in (0, numbers + 1) if causal]
    attrs, product = [real(features**-0.5), 1, causal, real(-np.inf), real(0)], 2 * q.size * length
    if kernel == "attention":
        return Case(kernel, [q, k, v, *spans], [out, stats], attrs, 2 * product)
    stats[...] = features, 1
    return Case(kernel, [q, k, v, out, stats, g, numbers, numbers, *spans], [dq, dk, dv], attrs, 5 * product)


def cases() -> Iterator[partial[Case]]:
    for rows in (1, 16, 128, 2048):
        for depth, columns in [(384, 384), (768, 768), (768, 3072), (3072, 768)]:
            yield from (partial(matmul, form, rows, depth, columns) for form in ("nn", "nt", "np"))
    for sizes in [(768, 128, 3072), (768, 2048, 768), (3072, 2048, 768), (512, 2048, 768)]:
        yield partial(matmul, "tn", *sizes)
    yield from (partial(matmul, form, 2048, 768, 256) for form in ("nn", "nt"))
    for rows in (1, 16, 256):
        yield from (partial(quantized, encoding, rows, 2048, 8192) for encoding in BLOCKS)
    yield from (partial(decoding, encoding, 256, 8192, 2048) for encoding in ("q4_0", "q4_k", "q6_k"))
    layers = [(224, 3, 64, 7, 2), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (56, 256, 64, 1, 1), (56, 128, 128, 3, 2)]
    layers += [(56, 256, 512, 1, 2), (28, 128, 128, 3, 1), (28, 128, 512, 1, 1), (14, 256, 256, 3, 1)]
    layers += [(14, 1024, 256, 1, 1), (7, 512, 512, 3, 1), (7, 512, 2048, 1, 1), (224, 3, 768, 16, 16)]
    for kernel, images in [("conv", 1), ("conv", 8), ("conv_input_grad", 8), ("conv_weight_grad", 8)]:
        wanted = [layer for layer in layers if kernel != "conv_input_grad" or layer[1] > 3]
        yield from (partial(conv, kernel, images, *layer) for layer in wanted)
    layers = [(1, 56, 144, 3, 1), (32, 56, 144, 3, 1), (1, 14, 576, 3, 1), (1, 28, 192, 7, 1)]
    layers += [(1, 56, 128, 3, 4), (1, 28, 256, 3, 8)]
    for kernel in ("conv", "conv_weight_grad"):
        yield from (partial(grouped, kernel, *sizes) for sizes in layers)
    for kernel in ("attention", "attention_grad"):
        for sizes in [(8, 128, 32, False), (8, 128, 64, False), (1, 197, 64, False), (1, 512, 64, True)]:
            yield partial(attention, kernel, *sizes)


def cold_copies(weight: Array, wanted: int) -> list[Array]:
    """Arrays laid out like `weight`, followed in memory by enough others to have pushed them out of the cache."""
    store = filled(wanted + COLD_BYTES // weight.nbytes, -(-weight.nbytes // 4))
    copies = [np.ndarray(weight.shape, weight.dtype, row, strides=weight.strides) for row in store[:wanted]]
    for each in copies:
        each[...] = weight
    store[wanted:] += 1
    return copies


def least_seconds(case: Case, threads: int) -> float:
    kernel, team, inputs = _native.KERNELS.index(case.kernel), _native.Team(threads), list(case.inputs)
    scratch = filled(_native.scratch_bytes(kernel, inputs, case.outputs, case.attrs) * threads // 4 + 1).view(np.uint8)
    calls = int(np.clip(4e9 / case.flops, 4, 16))
    weights = [] if case.weight is None else cold_copies(inputs[case.weight], calls)
    clock = time.thread_time if threads == 1 else time.perf_counter
    seconds = []
    for call in range(calls):
        if case.weight is not None:
            inputs[case.weight] = weights[call]
        start = clock()
        _native.call(team, kernel, inputs, case.outputs, case.attrs, scratch)
        seconds.append(clock() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that chooses cases by name")
    parser.add_argument("--isa", choices=_native.available_isas(), default=_native.current_isa())
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    _native.select_isa(options.isa)
    for build in cases():
        family, name = build.func.__name__, " ".join(map(str, build.args))
        name = name if name.startswith(family) else f"{family} {name}"
        if re.search(options.pattern, name):
            case = build()
            seconds = least_seconds(case, options.threads)
            read = "" if case.weight is None else f" {case.inputs[case.weight].nbytes / seconds / 1e9:6.1f} GB/s"
            print(f"{name:48} {seconds * 1e3:8.2f} ms {case.flops / seconds / 1e9:7.1f} GFLOP/s{read}", flush=True)


if __name__ == "__main__":
    main()

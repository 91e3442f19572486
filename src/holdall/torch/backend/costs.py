"""The time and the working space that PyTorch's kernels take.

Times are those of a nominal device and are never measured, so that one problem always gives one plan.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from holdall.base.units import MIB
from holdall.plan.costs import DiskCosts
from holdall.plan.problem import aligned
from holdall.torch.backend.joint import TensorLayout, layouts_of
from holdall.torch.backend.passes import cross_entropy_backward, is_random, rows_at_once

CUDA_BLOCK_BYTES = 512
HOST_LINK = DiskCosts(read=1 / 20e9, write=1 / 20e9, run=40e-6, takes_a_core=False)
CHANNEL_BLOCK = 16  # oneDNN pads its copies to a multiple of so many channels.
TILE_BYTES, SCALAR_BYTES = 32 << 10, 64  # A transposing copy's buffer, and numbers made into tensors.
PACKED_BYTES, PACKED_BLOCK = 2 * MIB, 64  # A thread of oneDNN's packs no more of a product's factors, in such blocks.
CPU_DRAW_SECONDS = 6e-9  # For each element: one thread draws them all.

PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
SUMS = frozenset({"sum", "mean"})
# These read any strides.
DIRECT = frozenset({
    "clone", "copy", "_to_copy", "constant_pad_nd", "embedding", "index_select", "nll_loss_forward",
    "nll_loss_backward", "select_backward", "slice_backward", "zeros", "ones", "full", "empty_like", "zeros_like",
    "ones_like", "new_zeros", "tril",
})  # fmt: skip
# These copy an operand that is not contiguous, and take nothing else that is large.
CONTIGUOUS = frozenset({
    "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm",
    "native_layer_norm_backward", "native_batch_norm", "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training", "native_batch_norm_backward", "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward",
})  # fmt: skip


@dataclass(frozen=True)
class Device:
    """A nominal device, with its rates for each second. `link` is the way to host memory, where there is one."""

    place: torch.device
    flops: float
    half_flops: float
    memory_bytes: float
    link: DiskCosts | None

    def block_bytes(self, size: int) -> int:
        """What PyTorch's allocator may count for a tensor: CUDA's does not split the last MiB off a large block."""
        if self.place.type == "cpu":
            return aligned(size)
        return aligned(size, CUDA_BLOCK_BYTES) + MIB * (size > MIB)

    def bytes_of(self, layouts: list[TensorLayout]) -> int:
        return sum(self.block_bytes(each.spanned_bytes) for each in layouts if each.device == self.place)

    def seconds(self, node: fx.Node) -> float:
        layouts = _operands(node) + layouts_of(node)
        touched = sum(min(each.dense_bytes, each.spanned_bytes) for each in layouts)
        rate = self.half_flops if any(each.dtype.itemsize == 2 for each in layouts) else self.flops
        draws = layouts_of(node)[0].count if is_random(node) and self.place.type == "cpu" and layouts_of(node) else 0
        draws *= "attention" not in _kernel_name(node)
        return 10e-6 + max(_flops(node) / rate, touched / self.memory_bytes) + draws * CPU_DRAW_SECONDS

    def scratch_bytes(self, node: fx.Node) -> int:
        """A bound on a kernel's working space. One of no known kind may copy each operand and result."""
        name, operands, results = _kernel_name(node), _operands(node), layouts_of(node)
        if node.target is cross_entropy_backward:
            return 2 * self.block_bytes(results[0].dense_bytes // results[0].shape[0] * rows_at_once(results[0]))
        if name in CONVOLUTIONS and self.place.type == "cuda":
            return _measured_bytes(self, node.target, _described(node.args))
        common = functools.reduce(_common_type, {each.dtype for each in operands + results}, torch.bool)
        if name == "mean" and self.place.type == "cpu":
            common = _common_type(common, torch.float32)
        if name in DIRECT:
            copied = []
        elif name in SUMS or name == "cat" or is_pointwise(node):  # CUDA's maps convert types as they go.
            converts = self.place.type == "cpu" or name in SUMS
            copied = [each.count * common.itemsize for each in operands + results if converts and each.dtype != common]
        elif name in PRODUCTS:
            copied = [each.dense_bytes for each in operands[-2:] if 1 not in each.strides[-2:] or 0 in each.strides]
        elif name in CONTIGUOUS:
            copied = [each.dense_bytes for each in operands if not each.is_contiguous]
            if name == "native_batch_norm_backward" and self.place.type == "cpu":
                copied.append(operands[0].dense_bytes)
        else:
            copied = [each.dense_bytes for each in operands + results]
            copied += [_column_bytes(node)] if name in CONVOLUTIONS else []
        if name in PRODUCTS | CONVOLUTIONS and self.place.type == "cpu":  # oneDNN sums half precision in float32.
            copied += [2 * each.dense_bytes for each in results if each.dtype.itemsize == 2]
        if name in PRODUCTS and self.place.type == "cpu" and results[0].dtype.itemsize == 2:
            padded = sum(2 * math.prod(aligned(x, PACKED_BLOCK) for x in each.shape[-2:]) for each in operands[-2:])
            copied.append((min(padded, PACKED_BYTES) + TILE_BYTES) * torch.get_num_threads())
        # Sums keep a partial result for each thread or block, which is small beside what they read.
        largest = max((min(each.dense_bytes, each.spanned_bytes) for each in operands), default=0)
        return sum(map(self.block_bytes, [*copied, max(largest // 16, min(largest, TILE_BYTES)), SCALAR_BYTES]))


@functools.cache
def device_for(place: torch.device) -> Device:
    if place.type == "cpu":
        return Device(place, flops=130e9, half_flops=130e9, memory_bytes=10e9, link=None)
    is_cuda = place.type == "cuda"
    cores = torch.cuda.get_device_properties(place).multi_processor_count if is_cuda else 32
    return Device(place, cores * 350e9, cores * 3000e9, cores * 15e9, HOST_LINK if is_cuda else None)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _kernel_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _operands(node: fx.Node) -> list[TensorLayout]:
    layouts: list[TensorLayout] = []
    fx.map_arg((node.args, node.kwargs), lambda each: layouts.extend(layouts_of(each)))
    return layouts


def _flops(node: fx.Node) -> int:
    name, operands = _kernel_name(node), _operands(node)
    if name in PRODUCTS:
        return 2 * layouts_of(node)[0].count * operands[-2].shape[-1]
    if name == "convolution":
        return 2 * (operands[0] if node.args[6] else layouts_of(node)[0]).count * math.prod(operands[1].shape[1:])
    if name == "convolution_backward":
        return 4 * operands[bool(node.args[7])].count * math.prod(operands[2].shape[1:])
    if name.startswith("_scaled_dot_product"):
        is_backward = "backward" in name
        queries, keys = operands[is_backward : is_backward + 2]
        return (10 if is_backward else 4) * queries.count * keys.shape[-2]
    return 0


def _common_type(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """The wider of two types. `torch.promote_types` refuses the rarer ones."""
    return max(first, second, key=lambda each: (each.is_complex, each.is_floating_point, each.itemsize))


def _column_bytes(node: fx.Node) -> int:
    """The bytes of a convolution's patches and padded channels on a CPU.

    oneDNN pads the channels, and may copy out every patch in half precision. PyTorch's own always copies them.
    """
    is_backward = "backward" in _kernel_name(node)
    image, weight = _operands(node)[is_backward : is_backward + 2]
    result = _operands(node)[0] if is_backward else layouts_of(node)[0]
    settings: Any = node.args[3 + is_backward : 9 + is_backward]
    stand_ins = [torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) for x in (image, weight)]
    small, large = (image, result) if settings[3] else (result, image)
    patches = small.dense_bytes // max(small.shape[1], 1) * large.shape[1] * math.prod(weight.shape[2:])
    if "Mkldnn" not in torch._C._select_conv_backend(*stand_ins, None, *settings).name:
        return patches + image.dense_bytes + weight.dense_bytes
    padding = sum(x.dense_bytes // max(x.shape[1], 1) * (-x.shape[1] % CHANNEL_BLOCK) for x in (image, result, weight))
    return padding + patches if image.dtype.itemsize == 2 else padding


def _described(arguments: Any) -> Any:
    if isinstance(arguments, list | tuple):
        return tuple(map(_described, arguments))
    return layouts_of(arguments)[0] if isinstance(arguments, fx.Node) else arguments


@functools.lru_cache(4096)
def _measured_bytes(device: Device, kernel: Any, described: tuple[Any, ...]) -> int:
    """Measures cuDNN's workspace, which follows no rule, on zeros. The user's peak statistics are not reset."""

    def counts() -> tuple[int, ...]:
        stats = torch.cuda.memory_stats_as_nested_dict(device.place)
        return stats["requested_bytes"]["all"]["freed"], stats["allocation"]["large_pool"]["freed"]

    arguments = [each.zeros() if isinstance(each, TensorLayout) else each for each in described]
    if torch.backends.cudnn.benchmark:
        kernel(*arguments)  # The first call tries every algorithm.
    before = counts()
    results = kernel(*arguments)
    freed, large_blocks = (now - then for now, then in zip(counts(), before, strict=True))
    del results
    return aligned(freed, CUDA_BLOCK_BYTES) + large_blocks * MIB + 16 * CUDA_BLOCK_BYTES

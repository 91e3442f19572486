"""Layers with PyTorch's argument names, weight names and starting values."""

from holdall.nn.initial import manual_seed
from holdall.nn.layers import BatchNorm2d, Conv2d, Dropout, Embedding, LayerNorm, Linear, MultiheadAttention
from holdall.nn.module import Module

__all__ = [
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiheadAttention",
    "manual_seed",
]

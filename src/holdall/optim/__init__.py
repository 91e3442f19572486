"""Optimizers with PyTorch's formulas, argument names and defaults."""

from holdall.optim.adam import Adam, AdamW
from holdall.optim.adam8bit import AdamW8bit
from holdall.optim.base import Optimizer as Optimizer
from holdall.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "AdamW8bit"]

"""`torch.compile(model, backend="holdall")`: our planner decides, and PyTorch's kernels compute.

`capture` takes a region's joint graph from PyTorch. For each set of sizes, `joint` and `passes` make a plain graph of
it, `problem` turns that into the planner's tasks at the prices in `costs`, and `plans` searches and verifies. `runs`
executes a plan, with `swaps`. `regions` holds the policy by which the regions of one model share one budget.
"""

from holdall.torch.backend.capture import compile_region

__all__ = ["compile_region"]

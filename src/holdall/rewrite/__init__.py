"""The graph rewriter: pure passes from graph to graph. `compile` runs the same ones."""

from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.passes import optimize_graph

__all__ = ["RewriterConfig", "optimize_graph"]

"""A session for runs that do little arithmetic for each byte of their weights, as a language model's tokens do."""

from __future__ import annotations

import os
from collections.abc import Callable

from holdall.compiler.lowering import looked_up_tables
from holdall.compiler.mapping import MappingCompiler
from holdall.ir.encodings import stored_form
from holdall.ir.graph import Graph
from holdall.ir.stacks import in_files
from holdall.ir.weights import FileWeight, Weights
from holdall.runtime.feeds import Shapes
from holdall.runtime.options import Options
from holdall.runtime.session import Session
from holdall.system.limits import auto_budget

MISSING_SHARE = 1 / 8  # With less of a model outside the page cache, the rest is worth reading from there.


class StreamingSession(Session):
    """Maps the weights that do not fit from the page cache, or reads them past it where it cannot hold them.

    Passing them through a cache that is too small would gain nothing, and would push out the weights that do fit.
    """

    def __init__(self, graph: Graph, store: Weights, options: Options, graph_for: Callable[[Shapes], Graph]) -> None:
        # A token reads little of a large table, or of a stack of experts.
        names = graph.parameters.keys() - looked_up_tables(graph, store)
        kept = (stored_form(store[name]) for name in names if not in_files(store[name]))
        files = [each for each in kept if isinstance(each, FileWeight)]
        total = sum(each.nbytes for each in files)
        # A container can use pages that others have read, however little memory it has itself.
        misses = total > auto_budget() and sum(x.nbytes for x in files if not _is_cached(x)) > MISSING_SHARE * total
        super().__init__(graph, store, options, graph_for, new_compiler=MappingCompiler, direct_io=misses)


def _is_cached(weight: FileWeight) -> bool:
    """Whether the byte in the middle of a weight can be read without the disk. False if the system does not say."""
    try:
        return os.preadv(weight.file.descriptor, [bytearray(1)], weight.offset + weight.nbytes // 2, os.RWF_NOWAIT) > 0
    except (AttributeError, OSError):
        return False

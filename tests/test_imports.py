"""No modules import each other in a cycle, not even from inside a function. `lint-imports` checks only the layers."""

from graphlib import CycleError, TopologicalSorter

import grimp


def is_exempt(importer, imported):
    return (
        imported == "holdall"  # This is how `from holdall import _native` reads.
        or (importer, imported) == ("holdall.ops.tensor", "holdall.ops")  # A tensor's operators forward to the ops.
        or (importer.startswith("holdall.fluid.") and imported.startswith("holdall.fluid."))
    )


def cycle_in(graph):
    """The modules of one cycle, or nothing."""
    imports = {
        module: [each for each in graph.find_modules_directly_imported_by(module) if not is_exempt(module, each)]
        for module in sorted(graph.modules)
    }
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("holdall", exclude_type_checking_imports=True, cache_dir=None)
    assert " -> ".join(cycle_in(graph)) == ""


def test_a_cycle_that_leaves_fluid_is_found():
    graph = grimp.ImportGraph()
    graph.add_import(importer="holdall.fluid.io", imported="holdall.api.model")
    graph.add_import(importer="holdall.api.model", imported="holdall.fluid.io")
    assert set(cycle_in(graph)) == graph.modules

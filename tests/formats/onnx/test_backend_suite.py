"""ONNX's own node tests. `backend_suite.txt` lists those that are right or close, and the manual sums them up.

To extend both, run `PYTHONPATH=tests:benchmarks python tests/formats/onnx/test_backend_suite.py`.
"""

import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from conformance import cases, is_plain, judged
from onnx_harness import build

import holdall as ha
from holdall.formats.onnx.operators import OPERATORS
from holdall.ort import backend

PASSING = Path(__file__).with_name("backend_suite.txt")
MANUAL = Path(__file__).parents[3] / "docs" / "operators.md"
HEADING = "## The operators\n"
WORDS = {"close": "within 1e-6, but not the case's tolerance", "other draws": "random draws that are not NumPy's"}


def all_verdicts():
    return [(case, judged(case, backend)) for case in cases()]


def names(verdicts, *kinds):
    return {case.name for case, verdict in verdicts if verdict.kind in kinds}


def sole_operator(case):
    """None where a case tests several together, or an operator's definition in terms of others."""
    (node, *others) = case.model.graph.node
    return None if others or "_expanded" in case.name else f"{node.domain}.{node.op_type}".lstrip(".")


def shortfall(case, verdict):
    if verdict.kind == "refused":
        return "refused" if is_plain(case) else "refused for their types"
    return WORDS.get(verdict.kind, verdict.kind)


def operator_table(verdicts):
    by_operator = defaultdict(list)
    for case, verdict in verdicts:
        by_operator[sole_operator(case)].append((case, verdict))
    by_operator.pop(None)
    whole, none, rows = [], [], ["| operator | cases | pass | the others |", "|---|---|---|---|"]
    for operator, own in sorted(by_operator.items()):
        others = sorted({shortfall(*each) for each in own if each[1].kind != "right"})
        if not others:
            whole.append(operator)
        elif len(names(own, "refused")) == len(own) and operator not in OPERATORS:
            none.append(operator)
        else:
            rows.append(f"| {operator} | {len(own)} | {len(names(own, 'right'))} | {'; '.join(others)} |")
    lists = {
        "**Every case passes:**": whole,
        "**The suite has no case of its own for:**": sorted(OPERATORS.keys() - by_operator.keys()),
        "**Every case is refused:**": none,
    }
    total = f"Of the suite's {len(verdicts):,} node cases, {len(names(verdicts, 'right')):,} pass."
    paragraphs = [textwrap.fill(f"{title} {', '.join(listed)}.", 120) for title, listed in lists.items()]
    return "\n" + "\n\n".join([total, paragraphs[0], "\n".join(rows), *paragraphs[1:]]) + "\n"


def test_no_case_is_wrong_and_the_list_and_the_manual_are_true():
    verdicts, listed = all_verdicts(), set(PASSING.read_text().split())
    assert not {case.name: verdict.reason for case, verdict in verdicts if verdict.kind == "wrong"}
    assert not [each.reason for _, each in verdicts if each.kind == "refused" and "does not support" not in each.reason]
    assert names(verdicts, "right", "close") == listed
    assert MANUAL.read_text().partition(HEADING)[2] == operator_table(verdicts)


def test_the_backend_takes_inputs_in_three_forms_and_only_the_cpu():
    model, x = build("(float[2] x) => (float[2] y) { y = Relu(x) }"), np.float32([-1, 2])
    for inputs in (x, [x], {"x": x}):
        assert [y.tolist() for y in backend.run_model(model, inputs, budget="min")] == [[0, 2]]
    with pytest.raises(ha.InputError, match="1 input"):
        backend.run_model(model, [x, x])
    with pytest.raises(ha.InputError, match="'CUDA'"):
        backend.prepare(model, "CUDA")


if __name__ == "__main__":
    found = all_verdicts()
    PASSING.write_text(
        "".join(f"{name}\n" for name in sorted({*PASSING.read_text().split(), *names(found, "right", "close")}))
    )
    MANUAL.write_text(MANUAL.read_text().partition(HEADING)[0] + HEADING + operator_table(found))

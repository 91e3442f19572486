"""ONNX's own node tests. `backend_suite.txt` lists those that pass; every other one must be refused.

After adding an operator, rewrite the list with `PYTHONPATH=tests python tests/formats/onnx/test_backend_suite.py`.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from onnx.backend.test.case.node import collect_testcases
from onnx_harness import loaded, run

import holdall as ha

PASSING = Path(__file__).with_name("backend_suite.txt")
RANDOM = ("bernoulli", "training_dropout")  # These expect the draws of NumPy's generator.


def passes(case, folder):
    """False if the case is refused. A wrong result raises."""
    inputs, outputs = case.data_sets[0]
    if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs)):
        return False
    feed = {value.name: np.asarray(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
    for opset in case.model.opset_import:  # A case has the opset in which its operator last changed.
        opset.version = max(opset.version, 11) if opset.domain == "" else opset.version
    try:
        results = run(loaded(folder, case.model), feed)
    except ha.ModelError:
        return False
    for actual, expected in zip(results.values(), outputs, strict=True):
        np.testing.assert_allclose(actual, np.asarray(expected), case.rtol, 1e-5, strict=True, err_msg=case.name)
    return True


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if not any(word in case.name for word in RANDOM)]


def passing_names(folder):
    return sorted(case.name for case in cases() if passes(case, folder))


def test_each_case_is_right_or_refused(tmp_path):
    assert passing_names(tmp_path) == PASSING.read_text().split()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PASSING.write_text("".join(f"{name}\n" for name in passing_names(Path(scratch))))

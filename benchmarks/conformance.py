"""ONNX's own node tests, through Holdall's backend and ONNX Runtime's, with the suite's models and tolerances.

    python benchmarks/conformance.py

Only counts are taken, so a busy machine does no harm.
"""

import os
import warnings
from collections import Counter
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

from holdall import HoldallError
from holdall.ort import backend

CLOSE = 1e-6  # A result that misses its case's tolerance, but by no more than this, is counted apart.
NEWEST_SHARED_OPSET = 28  # ONNX Runtime 1.32 reads no later one.


class Verdict(NamedTuple):
    kind: Literal["right", "close", "refused", "other draws", "wrong"]
    reason: str = ""


def cases() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def is_plain(case: TestCase) -> bool:
    """Whether all its inputs and outputs are tensors of NumPy's own numbers."""
    values = [value for inputs, outputs in case.data_sets for value in (*inputs, *outputs)]
    return all(
        isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" and x.dtype.isbuiltin < 2 for x in values
    )


def _expects_numpys_draws(case: TestCase) -> bool:
    return "bernoulli" in case.name or ("training_dropout" in case.name and "zero_ratio" not in case.name)


def _as_fed(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _difference(case: TestCase, results: Any, slack: float) -> str:
    try:
        Runner.assert_similar_outputs([*map(_as_fed, case.data_sets[0][1])], results, case.rtol, case.atol + slack)
    except (AssertionError, TypeError) as error:
        return str(error)
    return ""


def judged(case: TestCase, runtime: ModuleType, refusal: type[Exception] = HoldallError) -> Verdict:
    ((inputs, _),) = case.data_sets
    try:
        results = runtime.prepare(case.model).run([*map(_as_fed, inputs)])
    except refusal as error:
        return Verdict("refused", str(error))
    if not _difference(case, results, 0):
        return Verdict("right")
    if difference := _difference(case, results, CLOSE):
        return Verdict("other draws" if _expects_numpys_draws(case) else "wrong", difference)
    return Verdict("close")


def main() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", ALLOW_RELEASED_ONNX_OPSET_ONLY="0")
    import onnxruntime
    import onnxruntime.backend

    onnxruntime.set_default_logger_severity(4)
    everything = cases()
    opsets = {case.name: max(each.version for each in case.model.opset_import) for case in everything}
    shared = [case.name for case in everything if is_plain(case) and opsets[case.name] <= NEWEST_SHARED_OPSET]
    for name, runtime, refusal in ("Holdall", backend, HoldallError), ("ONNX Runtime", onnxruntime.backend, Exception):
        kinds = {case.name: judged(case, runtime, refusal).kind for case in everything}
        for title, names in (f"plain types, opset {NEWEST_SHARED_OPSET} or lower", shared), ("all", kinds):
            counts = ", ".join(f"{count} {kind}" for kind, count in Counter(map(kinds.get, names)).most_common())
            print(f"{name:13} {title:31} of {len(names)}: {counts}", flush=True)


if __name__ == "__main__":
    main()

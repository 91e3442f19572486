import numpy as np
import onnxruntime
import pytest
from onnx_harness import floats

import holdall as ha
from holdall import ort


def what_callers_see(library, source):
    options = library.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode, options.enable_cpu_mem_arena = library.ExecutionMode.ORT_SEQUENTIAL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = library.InferenceSession(source, sess_options=options, providers=[("CPUExecutionProvider", {})])
    meta, feed = session.get_modelmeta(), {"x": floats(3, 64)}
    facts = [(each.name, each.type, each.shape) for each in session.get_inputs() + session.get_outputs()]
    facts += [meta.custom_metadata_map, meta.producer_name, meta.graph_name, session._model_path]
    facts += [session.get_providers(), session.get_provider_options()]
    return facts, session.run(None, feed) + session.run(["total", "y"], feed, library.RunOptions())


@pytest.mark.parametrize("form", [str, lambda path: path.read_bytes()])
def test_it_answers_as_onnx_runtime_does(path, form):
    (facts, arrays), (peer_facts, peer_arrays) = (what_callers_see(each, form(path)) for each in (ort, onnxruntime))
    assert facts == peer_facts
    for actual, expected in zip(arrays, peer_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True)


def test_a_request_over_the_budget_is_refused_and_the_next_is_served(path):
    session = ort.InferenceSession(path, ort.SessionOptions(budget="2MiB", spill=False))
    with pytest.raises(ha.BudgetError):
        session.run(None, {"x": floats(9000, 64)})
    unbudgeted = ort.InferenceSession(path, onnxruntime.SessionOptions())
    assert (session.run(["y"], {"x": floats(600, 64)})[0] == unbudgeted.run(["y"], {"x": floats(600, 64)})[0]).all()


def test_misuse_is_named(path):
    with pytest.warns(UserWarning, match="no provider 'CUDAExecutionProvider'"):
        session = ort.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(ha.InputError, match=r"a list out of \['y', 'total'\]"):
        session.run(["z"], {"x": floats(1, 64)})
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, {"x": floats(1, 64)}, ort.RunOptions(terminate=True))
    with pytest.raises(ha.InputError, match="a path, bytes or a file"):
        ort.InferenceSession(None)

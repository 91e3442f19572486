"""What a process imports on its way to a first result, and the names that wait until they are used."""

import subprocess
import sys

import numpy as np
import pytest

import holdall as ha

NEEDLESS = (
    *(f"holdall.{name}" for name in ("cli", "data", "deferred", "nn", "optim", "ranks", "report", "torch", "train")),
    "holdall.eager.tape",
    "holdall.runtime.staging",
    "onnx",
    "ml_dtypes",
    "rich",
    "safetensors",
)


def printed_by(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize(
    ("suffix", "others"),
    [(".hold", ("google", "holdall.autodiff", "holdall.control", "holdall.formats.onnx")), (".onnx", ())],
)
def test_running_a_model_imports_nothing_for_other_work(tmp_path, suffix, others):
    layer, path = ha.nn.Linear(4, 3), tmp_path / f"model{suffix}"
    ha.capture(lambda x: ha.gelu(layer(x)), ha.TensorType(np.float32, ("batch", 4))).save(path)
    modules = printed_by(
        "import sys, numpy as np, holdall as ha\n"
        f"ha.compile(ha.load({str(path)!r}))({{'x': np.ones((2, 4), np.float32)}})\n"
        "print(*sys.modules)"
    )
    assert "holdall.runtime.session" in modules
    assert [name for name in modules if any(f"{name}.".startswith(f"{each}.") for each in NEEDLESS + others)] == []


@pytest.mark.parametrize("first", ["holdall", "holdall.functions", "holdall.train.trainer", "holdall.fluid"])
def test_threads_that_ask_at_once_find_every_public_name(first):
    missing = printed_by(
        f"import {first}, holdall as ha\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "print(*{*ha.__all__}.difference(dir(ha)))\n"
        "found = dict(zip(ha.__all__, ThreadPoolExecutor(8).map(lambda name: getattr(ha, name), ha.__all__)))\n"
        "print(*{name for name, each in found.items() if not callable(each)} ^ {'nn', 'optim'})"
    )
    assert missing == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Trainers'"):
        _ = ha.Trainers

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import small_models as small
from exported_library import compiled

import holdall as ha

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "exported"


def output_of(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **settings).stdout


def test_the_examples_build_against_a_moved_folder_and_give_the_bits_of_python(tmp_path, monkeypatch):
    model, ids = small.language_model(vocabulary=8192, width=512), small.tokens(1, 8)
    figures = ha.export(model, tmp_path / "made", shape={"input_ids": ids.shape}, threads=2)
    folder, build = (tmp_path / "made").rename(tmp_path / "moved"), tmp_path / "build"
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # Where scripts/setup puts the tools.
    monkeypatch.setenv("CMAKE_GENERATOR", "Ninja" if shutil.which("ninja") else "Unix Makefiles")
    strict = "-Wall -Wextra -Wpedantic -Wshadow -Werror"
    flags = [f"-DCMAKE_C_FLAGS=-std=c99 {strict}", f"-DCMAKE_CXX_FLAGS={strict} -DDEBUG"]
    output_of("cmake", "-S", EXAMPLES, "-B", build, f"-DHOLDALL={folder}", "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON", *flags)
    output_of("cmake", "--build", build)

    expected = ha.compile(model)({"input_ids": ids})["logits"].tobytes()
    assert output_of(build / "run_once", folder / "model", input=ids.tobytes(), env={}) == expected
    starved = ["sh", "-c", 'ulimit -v 16000; exec "$@"', "sh", build / "run_once", folder / "model"]
    done = subprocess.run(starved, input=ids.tobytes(), capture_output=True)
    assert done.returncode == 1 and b"memory" in done.stderr
    done = subprocess.run([build / "run_once", folder / "model"], input=ids.tobytes() * 2, capture_output=True)
    assert done.returncode == 1 and b"too many bytes" in done.stderr
    ids.tofile(tmp_path / "ids.bin")
    printed = output_of(build / "shared_weights", folder / "model", "ids.bin", cwd=tmp_path, env={}, text=True)
    assert (tmp_path / "first.bin").read_bytes() == (tmp_path / "second.bin").read_bytes() == expected
    first, second = (int(each) << 10 for each in re.findall(r"(\d+) KiB", printed))
    assert first > figures["weight_bytes"] and second < figures["arena_bytes"] + len(expected) + (1 << 20)


def test_lites_tensors_and_networks(tmp_path):
    model = ha.capture(lambda x: {"y": x * 2}, ha.TensorType(np.dtype("float32"), ("rows", 3)))
    ha.export(model, tmp_path / "out", shape=[{"x": (2, 3)}, {"x": (4, 3)}])
    output_of(compiled(HERE / "lite_checks.cpp", tmp_path / "out"), tmp_path / "out/model")


def test_eight_threads_make_and_drop_networks(tmp_path):
    model, shapes = small.language_model(vocabulary=2000, width=256), [{"input_ids": (n, 9)} for n in (1, 4)]
    ha.export(model, tmp_path / "out", shape=shapes, budget="2MiB", threads=3, spill=False)
    assert b"runs agree" in output_of(compiled(HERE / "churn.cpp", tmp_path / "out"), tmp_path / "out/model", "10")


def test_a_whole_process_stays_inside_its_budget(tmp_path):
    model, folder = small.language_model(vocabulary=16384, width=512), tmp_path / "out"
    figures = ha.export(model, folder, shape={"input_ids": (1, 16)}, process_budget="18MiB", threads=2, spill=False)
    program = compiled(HERE.parents[1] / "benchmarks" / "exported_runs.cpp", folder)
    peak_bytes = json.loads(output_of(program, folder / "model", "2", cwd=tmp_path))["peak_kib"] << 10
    assert peak_bytes <= figures["process_bytes"] <= 18 << 20 < figures["weight_bytes"]

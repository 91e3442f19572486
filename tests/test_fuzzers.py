"""The first seeds of each fuzzer. `scripts/fuzz` goes on from anywhere, under AddressSanitizer."""

import random
import tempfile
from pathlib import Path

import pytest
from fuzz.targets import TARGETS

CASES = {
    "onnx": 600,
    "hold": 800,
    "folders": 100,
    "gguf": 100,
    "arrays": 1000,
    "sizes": 1000,
    "buffers": 500,
    "graphs": 60,
    "programs": 3,
}


@pytest.mark.parametrize("name", TARGETS)
def test_nothing_is_found_and_some_inputs_are_accepted(name, spill_dir):
    accepted = 0
    for seed in range(CASES[name]):
        with tempfile.TemporaryDirectory(dir=spill_dir) as folder:
            try:
                accepted += TARGETS[name].case(random.Random(seed), Path(folder))
            except Exception as error:
                error.add_note(f"Repeat it with `scripts/fuzz {name} --seed {seed} --cases 1`.")
                raise
    assert accepted > CASES[name] // 20

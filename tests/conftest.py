import gc
import os
import signal
import threading
from pathlib import Path

import mock_hub
import pytest

from holdall import _native, nn
from holdall.runtime.spill import MEMORY_FILE_SYSTEMS, file_system

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
# A shell starts a background job with Ctrl-C ignored, which trainings and child processes would keep.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=_native.available_isas())
def isa(request):
    """Runs a test once for each instruction set that this machine has."""
    before = _native.current_isa()
    _native.select_isa(request.param)
    yield request.param
    _native.select_isa(before)


@pytest.fixture
def quick_collections():
    """Keeps the garbage collector, which jobs call and compiling sets off, from going through all of PyTorch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def spill_dir(tmp_path, request):
    """A folder on a disk. Where the temporary folder is memory, pytest's own cache folder serves."""
    return request.config.cache.mkdir("spill") if file_system(tmp_path) in MEMORY_FILE_SYSTEMS else tmp_path


@pytest.fixture
def fresh_fluid_defaults(monkeypatch, spill_dir):
    """New default programs, names, scope and random numbers."""
    from holdall import fluid

    monkeypatch.setenv("XDG_CACHE_HOME", str(spill_dir))
    nn.manual_seed(0)
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield


@pytest.fixture
def hub(monkeypatch):
    """A mock of the Hugging Face hub on the loopback address, with its cache in the current folder."""
    with mock_hub.MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()

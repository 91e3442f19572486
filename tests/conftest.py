import os

import pytest

from holdall import _native

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(params=_native.available_isas())
def isa(request):
    """Runs a test once for each instruction set that this machine has."""
    before = _native.current_isa()
    _native.select_isa(request.param)
    yield request.param
    _native.select_isa(before)

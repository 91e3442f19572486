import pytest

import holdall as ha
import holdall.fluid as fluid


@pytest.fixture(autouse=True)
def fresh_defaults(monkeypatch, spill_dir):
    """New default programs, names, scope and random numbers."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(spill_dir))
    ha.nn.manual_seed(0)
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield

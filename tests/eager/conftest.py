import gc

import pytest

import holdall as ha


@pytest.fixture(scope="package", autouse=True)
def _earlier_garbage_is_gone():
    gc.collect()


@pytest.fixture
def held():
    """With the cycle collector off, a function that gives the tensors and bytes taken since the test began."""
    gc.collect(1)
    gc.disable()
    start = ha.memory_stats()
    yield lambda: (ha.memory_stats().live_tensors - start.live_tensors, ha.memory_stats().live_bytes - start.live_bytes)
    gc.enable()

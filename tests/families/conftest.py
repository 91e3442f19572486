import pytest


@pytest.fixture(autouse=True)
def quick_collections(quick_collections):
    """Every test here has it."""

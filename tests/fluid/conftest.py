import pytest


@pytest.fixture(autouse=True)
def fresh_defaults(fresh_fluid_defaults):
    """Every test here starts from them."""

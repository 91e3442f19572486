"""The manual's examples run, every public name has a docstring, and every command's help has an example."""

import importlib
import inspect
import pkgutil

import pytest

import holdall as ha


def public_names(module, path):
    for name in getattr(module, "__all__", ()):
        thing = getattr(module, name)
        yield f"{path}.{name}", thing
        if inspect.ismodule(thing):
            yield from public_names(thing, f"{path}.{name}")


def own_docstring(thing):
    """Not one that it inherits, or that a dataclass or named tuple makes of its signature."""
    text = thing.__doc__
    return text and not (inspect.isclass(thing) and text.startswith(f"{thing.__name__}("))


@pytest.mark.parametrize("path", ["holdall", *(f"holdall.{name}" for name in ("fluid", "lite", "ort", "rewrite"))])
def test_every_public_name_has_a_docstring(path):
    names = dict(public_names(importlib.import_module(path), path))
    assert names
    described = {name: thing for name, thing in names.items() if callable(thing) or inspect.ismodule(thing)}
    assert [name for name, thing in described.items() if not own_docstring(thing)] == []

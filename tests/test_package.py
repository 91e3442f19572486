import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from holdall import HoldallError, _native
from holdall.base.extras import require

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported_packages(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}


def test_the_declared_dependencies_are_what_the_source_imports():
    needed = names(PROJECT["dependencies"])
    extras = [wanted for extra, wanted in PROJECT["optional-dependencies"].items() if extra not in ("test", "models")]
    declared = needed.union(*map(names, extras))
    imported = set(imported_packages(ROOT / "src")) - sys.stdlib_module_names - {"holdall", "_typeshed"}
    providers = {package: names(found) for package, found in packages_distributions().items()}
    assert {package for package in imported if declared.isdisjoint(providers.get(package, ()))} == set()
    assert needed <= {name for package in imported for name in providers[package]}


def test_the_stub_declares_what_the_native_module_has():
    body = ast.parse((ROOT / "src" / "holdall" / "_native.pyi").read_text()).body
    named = (getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_") for node in body)
    assert {name for name in named if name[0] != "_"} == {name for name in dir(_native) if name[0] != "_"}


def test_a_missing_extra_says_what_to_install():
    assert require("tomllib", "text", "reading text") is tomllib
    with pytest.raises(HoldallError, match=r'reading text needs absent.inner, which is not installed.*"\.\[text\]"'):
        require("absent.inner", "text", "reading text")


@pytest.mark.parametrize("source", ["import absent_library", "raise RuntimeError('no absent_library\\nlooked in /')"])
def test_a_broken_extra_says_why_in_one_line(source, tmp_path, monkeypatch):
    (tmp_path / "broken_extra.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(HoldallError, match=r"cannot be imported \(.*absent_library.*\[mpi\]"):
        require("broken_extra", "mpi", "training on several processes")

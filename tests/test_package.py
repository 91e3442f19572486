import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def imported_packages(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_what_the_source_imports():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    imported = set(imported_packages(ROOT / "src")) - sys.stdlib_module_names - {"holdall", "_typeshed"}
    providers = packages_distributions()
    assert {package for package in imported if declared.isdisjoint(providers.get(package, ()))} == set()
    assert declared <= {name for package in imported for name in providers[package]}

"""pyproject.toml declares what the package imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.helpers.support import ROOT

OPTIONAL_MODULES = {"detectron2", "ray", "ultralytics"}  # from conda-forge, and from extras


def normalize_name(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def list_imported_modules():
    for file in (ROOT / "vda").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared_with_a_lower_bound():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {normalize_name(line.partition(">=")[0]) for line in requirements if ">=" in line}
    modules = set(list_imported_modules()) - sys.stdlib_module_names - OPTIONAL_MODULES - {"vda"}
    distributions = packages_distributions()
    undeclared = {
        module
        for module in modules
        if declared.isdisjoint(map(normalize_name, distributions.get(module, [module])))
    }
    assert "torch" in modules and undeclared == set()

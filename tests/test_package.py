"""The package's top level: lazily imported functions, and its version."""

import subprocess
import sys

import pytest

import vda
from vda.serving.commands import adapt


def test_import_loads_no_dependency():
    script = "import sys, vda; print(*{'numpy', 'torch', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_top_level_names_resolve_to_their_definitions():
    assert vda.adapt is adapt
    assert [getattr(vda, name).__name__ for name in vda.__all__] == vda.__all__
    assert set(vda.__all__) <= set(dir(vda))
    with pytest.raises(AttributeError, match="no attribute 'adopt'"):
        _ = vda.adopt


def test_version_flag_prints_package_version(run_cli):
    assert run_cli("--version") == (0, f"vda {vda.__version__}\n")

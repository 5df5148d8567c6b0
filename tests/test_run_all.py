"""How run_all.sh maintains its .venv, tested in a copy in which pip and the package are stubs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP_STUB = """
import os, pathlib, sys, sysconfig
print("pip", *sys.argv[1:])
package = pathlib.Path(sysconfig.get_path("purelib"), "torch")
package.mkdir(exist_ok=True)
(package / "__init__.py").touch()
sys.exit(int(os.environ.get("PIP_STATUS", 0)))
"""


def run_script(directory, **variables):
    environment = os.environ | {"PYTHON": sys.executable} | variables
    command = [directory / "run_all.sh", "--only", "01"]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a clone")
    for name in ("run_all.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, directory)
    (directory / "pip.py").write_text(PIP_STUB)
    (directory / "dbvae_lib.py").write_text("import sys; print('ran', *sys.argv[1:])")
    return directory


@pytest.fixture
def installed(clone):
    assert run_script(clone).returncode == 0
    (clone / ".venv" / "marker").touch()
    return clone


@pytest.mark.slow
def test_the_first_install_prints_its_size_uses_wheels_and_restarts_after_a_failure(clone):
    failed = run_script(clone, PIP_STATUS="1")
    assert failed.stdout.index("GB") < failed.stdout.index("pip install --only-binary :all: --constraint")
    assert failed.returncode and "ran" not in failed.stdout
    assert "Recreating .venv" in run_script(clone).stdout
    assert run_script(clone).stdout == "ran --only 01\n"


@pytest.mark.parametrize("deleted_path", ["bin/python", "lib/*/site-packages/torch/__init__.py"])
@pytest.mark.slow
def test_a_broken_venv_is_recreated(installed, deleted_path):
    next((installed / ".venv").glob(deleted_path)).unlink()
    assert run_script(installed).stdout.endswith("ran --only 01\n")
    assert next((installed / ".venv").glob(deleted_path)).exists()
    assert not (installed / ".venv" / "marker").exists()


def test_a_new_lock_is_installed_into_the_same_venv(installed):
    (installed / "constraints.txt").write_text("torch==9\n")
    assert "pip install" in run_script(installed).stdout
    assert (installed / ".venv" / "marker").exists()


def test_a_missing_python_prints_instructions_and_deletes_nothing(installed):
    process = run_script(installed, PYTHON=shutil.which("false"))
    assert process.returncode and "needs Python 3.15" in process.stderr and "python.org" in process.stderr
    assert (installed / ".venv" / "marker").exists()

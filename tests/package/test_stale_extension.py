"""`import slotmap` in a copy of the checkout, whose files then change as `git pull` would."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slotmap import _C

ROOT = Path(__file__).parents[2]
EXTENSION = Path(_C.__file__)


@pytest.fixture
def checkout(tmp_path):
    for folder in (EXTENSION.parent, ROOT / "csrc"):
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "slotmap" / EXTENSION.name).symlink_to(EXTENSION)
    return tmp_path


def import_from(checkout, *options, first="pass"):
    command = [sys.executable, *options, "-c", f"{first}; import slotmap"]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    return done.returncode, done.stderr


def append_a_line(path):
    path.write_text(path.read_text() + "\n")


def test_what_the_extension_was_not_built_from_may_change(checkout):
    append_a_line(checkout / "slotmap/reference.py")
    (checkout / "csrc/bindings.cpp.orig").touch()
    (checkout / "csrc/.#bindings.cpp").symlink_to("an editor's lock")
    code, errors = import_from(checkout)
    assert code == 0 and "stale" not in errors


def test_a_changed_kernel_is_a_warning(checkout):
    append_a_line(checkout / "csrc/block_table/kernels.cu")
    code, errors = import_from(checkout)
    assert code == 0 and "is stale: csrc has changed since it was built" in errors


def test_another_interface_is_an_error_even_without_the_sources(checkout):
    shutil.rmtree(checkout / "csrc")
    append_a_line(checkout / "slotmap/_C.pyi")
    code, errors = import_from(checkout)
    assert code == 1 and "is stale: the Python files are of another version" in errors


def test_a_missing_extension_says_how_to_build_it(checkout):
    (checkout / "slotmap" / EXTENSION.name).unlink()
    code, errors = import_from(checkout, "-E", "-S")  # so that no installed one is found
    assert code == 1 and "not built for Python 3." in errors and "pip install ." in errors


def test_a_python_whose_gil_is_forced_off_is_refused(checkout):
    code, errors = import_from(checkout, first="import sys; sys._is_gil_enabled = lambda: False")
    assert code == 1 and "slotmap needs the GIL" in errors

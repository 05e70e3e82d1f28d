"""Importing a clone or a wheel whose extension is fresh, stale or missing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradwire
from gradwire._kernels import native

PACKAGE = Path(gradwire.__file__).parent
SOURCES = Path(__file__).resolve().parents[2] / "gradwire/_kernels/c"
# The copy alone: an editable install's import hook would find the real package first.
ISOLATE = (
    "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'frozen' in f.__module__]; "
    f"sys.path.append({str(Path(native.__file__).parent)!r}); "
)
MISSING = "sys.modules['_gradwire_native'] = None; "


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "gradwire")
    shutil.copytree(SOURCES, tmp_path / "gradwire/_kernels/c", dirs_exist_ok=True)
    return tmp_path


def load(root, before=""):
    program = f"{ISOLATE}{before}import gradwire; print(gradwire.__file__)"
    return subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)


def test_only_the_contents_of_the_sources_count(clone):
    (clone / "gradwire/_kernels/c/rice.c").touch()
    (clone / "gradwire/_kernels/c/rice.c~").write_text("an editor's copy")
    ran = load(clone)
    assert Path(ran.stdout.strip()).samefile(clone / "gradwire/__init__.py"), ran.stderr


@pytest.mark.parametrize("name", ["rice.c", "api/rice.h", "new.c"])
def test_a_stale_build_says_what_to_run(clone, name):
    with open(clone / "gradwire/_kernels/c" / name, "a") as file:
        file.write("/* edited */\n")
    last = load(clone).stderr.splitlines()[-1]
    assert last.startswith("ImportError: gradwire's C extension was built from other sources")
    assert last.endswith(f'-m pip install --editable "{clone.resolve()}"')


def test_a_missing_build_says_what_to_run(clone):
    last = load(clone, MISSING).stderr.splitlines()[-1]
    assert last.startswith("ImportError: gradwire's C extension is not built")
    assert "pip install --editable" in last


def test_the_command_says_it_in_one_line(clone):
    ran = load(clone, f"{MISSING}sys.argv[0] = 'gradwire'; ")
    assert (ran.returncode, len(ran.stderr.splitlines())) == (2, 1)
    assert "pip install" in ran.stderr


def test_a_wheel_has_no_sources_to_compare(clone):
    shutil.rmtree(clone / "gradwire/_kernels/c")
    assert load(clone).returncode == 0
    assert load(clone, MISSING).stderr.endswith("install gradwire again\n")

"""What the build chooses for each target, and the module that it gives."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EVERY_LEVEL = {"portable", "avx2", "avx512"}


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


@pytest.fixture
def configure(tmp_path):
    """Runs CMake as a cross build, so that the host's processor is whatever a test says."""
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or tool("cmake")
    version = re.search(r"(\d+)\.(\d+)", subprocess.check_output([cmake, "--version"], text=True))
    if tuple(map(int, version.groups())) < (3, 26):
        pytest.skip("needs CMake 3.26")

    def run(compiler, processor, **settings):
        settings = {
            "CMAKE_C_COMPILER": tool(compiler),
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": processor,
            "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            "Python_EXECUTABLE": sys.executable,
        } | settings
        command = [cmake, "-S", ROOT, "-B", tmp_path, *(f"-D{k}={v}" for k, v in settings.items())]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def commands(ran, folder):
    assert ran.returncode == 0, ran.stderr
    return [one["command"] for one in json.loads((folder / "compile_commands.json").read_text())]


def check_levels(lines, is_x86):
    text = "\n".join(lines)
    assert ("GW_HAS_X86_LEVELS" in text) == is_x86
    assert ("GW_AVX2" in text, "GW_AVX512" in text, "avx512vbmi" in text) == (is_x86,) * 3
    assert set(re.findall(r"GW_LEVEL=(\w+)", text)) >= (EVERY_LEVEL if is_x86 else {"portable"})


@pytest.mark.parametrize(("target", "host"), [("x86_64", "arm64"), ("aarch64", "x86_64")])
def test_the_levels_follow_the_compiler_and_not_the_host(configure, tmp_path, target, host):
    ran = configure(f"{target}-linux-gnu-gcc", host)
    check_levels(commands(ran, tmp_path), target == "x86_64")


@pytest.mark.parametrize("targets", ["x86_64", "arm64", "x86_64;arm64"])
def test_each_half_of_a_mac_build_gets_its_own_levels(configure, tmp_path, monkeypatch, targets):
    if not shutil.which("lipo"):
        # Debian keeps it beside clang, under LLVM's name.
        lipo = tool(Path(tool("clang")).resolve().with_name("llvm-lipo"))
        (tmp_path / "lipo").symlink_to(lipo)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    ran = configure(
        "clang",
        "arm64",
        CMAKE_SYSTEM_NAME="Darwin",
        CMAKE_C_COMPILER_TARGET="arm64-apple-macos11",
        CMAKE_OSX_ARCHITECTURES=targets,
    )
    # With -###, clang prints what it would run for each architecture, and needs no SDK.
    jobs = []
    for line in commands(ran, tmp_path):
        if "/dispatch.c" in line or "/crc.c" in line:
            planned = subprocess.run([*shlex.split(line), "-###"], capture_output=True, text=True)
            assert "error:" not in planned.stderr
            jobs += planned.stderr.splitlines()
    for target in targets.split(";"):
        check_levels([job for job in jobs if f'"-triple" "{target}-' in job], target == "x86_64")


def test_32_bit_arm_is_refused_before_anything_is_compiled(configure):
    ran = configure("arm-linux-gnueabihf-gcc", "armv7l")
    assert ran.returncode != 0
    assert "gradwire needs a 64-bit little-endian target" in ran.stderr


@pytest.mark.parametrize("component", ["Development.SABIModule", ""])
def test_the_limited_api_is_used_only_where_python_has_it(configure, tmp_path, component):
    """scikit-build-core leaves the component empty for a free-threaded Python."""
    ran = configure("cc", "any", SKBUILD_SABI_COMPONENT=component, SKBUILD_SABI_VERSION="3.11")
    assert any("Py_LIMITED_API" in line for line in commands(ran, tmp_path)) == bool(component)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_importing_leaves_the_gil_off():
    program = "import sys, gradwire; print(sys._is_gil_enabled())"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"False"

"""A toolkit that cannot build the CUDA plug-in gives a CPU build, and one line that says why."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def configure(tmp_path, release, *defines):
    nvcc = tmp_path / "toolkit" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    defines = (
        f"CMAKE_CUDA_COMPILER={nvcc}",
        f"Python_EXECUTABLE={sys.executable}",
        f"CUBLAS_HEADERS={tmp_path}",
        *defines,
    )
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    command = [cmake, "-S", ROOT, "-B", tmp_path / "build", *(f"-D{each}" for each in defines)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("release", "reason"),
    [("12.4", "nvcc is of CUDA 12.4 and 13 is needed"), ("13.0", "the CUDA toolkit lacks cuBLAS")],
)
def test_an_unfit_toolkit_gives_a_cpu_build(tmp_path, release, reason):
    done = configure(tmp_path, release, "CUBLAS_HEADERS=OFF")
    assert done.returncode == 0, done.stderr
    assert f"building without CUDA, as {reason}\n" in done.stdout
    commands = (tmp_path / "build" / "compile_commands.json").read_text()
    assert reason in commands  # The engine repeats it if a GPU is asked for.
    assert ".cu" not in commands


def test_an_unfit_toolkit_is_an_error_where_cuda_was_asked_for(tmp_path):
    done = configure(tmp_path, "12.4", "ONEFIT_CUDA=ON")
    assert done.returncode != 0
    assert "nvcc is of CUDA 12.4" in done.stderr

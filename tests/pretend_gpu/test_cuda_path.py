"""Runs `tests/gpu` on the pretend GPU. That takes a process of its own, as the device must be there before torch is."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pretend_gpu import build


@pytest.mark.skipif(bool(build.obstacle()), reason=build.obstacle())
def test_the_gpu_tests_pass_offline_on_the_pretend_gpu(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.pretend_gpu",
        "pytest",
        "tests/gpu",
        "-q",
        "-rs",
        "--tb=short",
        "--show-capture=no",
        f"--basetemp={tmp_path}/t",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "USE_HUB_KERNELS"))}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=env | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-3000:]
    assert set(re.findall(r"^SKIPPED .*: (.*)", result.stdout, re.MULTILINE)) == {"needs a real GPU"}

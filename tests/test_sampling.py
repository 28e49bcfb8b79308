"""`make test` runs a sample of the large tables of cases."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT, left_out_cases


def test_each_commit_keeps_the_marked_number_of_cases_and_all_get_their_turn():
    mark = pytest.mark.sampled(2).mark
    items = [SimpleNamespace(nodeid=f"test_a[{n}]", get_closest_marker=lambda _: mark) for n in range(8)]
    kept = [[item.nodeid for item in items if item not in left_out_cases(items, commit)] for commit in range(30)]
    assert {len(cases) for cases in kept} == {2} and len({case for cases in kept for case in cases}) == 8


def test_a_failure_prints_the_command_that_repeats_it():
    shutil.copy(ROOT / "tests/conftest.py", ".")
    Path("test_a.py").write_text(
        "import pytest\n"
        "@pytest.fixture(scope='session')\ndef own_cache(): pass\n"
        "@pytest.mark.sampled(1)\n@pytest.mark.parametrize('n', ['a b', 'c d'])\ndef test_a(n): assert not n\n"
    )
    env = {name: value for name, value in os.environ.items() if name != "ALL_CASES"}

    def run(*words):
        done = subprocess.run([sys.executable, *words, "-q"], env=env, capture_output=True, text=True)
        return [line for line in done.stdout.splitlines() if line.startswith("To repeat: ")]

    (line,) = run("-m", "pytest")
    assert run(*shlex.split(line)[3:]) == [line]

"""Fixtures import the libraries when they run, because the process that only hands out tests never needs them."""

import logging
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parents[1]

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=80, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@cache
def commit():
    """The checkout's commit, which chooses the sampled cases. It is empty outside a git repository."""
    with suppress(OSError):
        return subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return ""


def left_out_cases(items, seed):
    """Of each test that is marked `sampled(n)`, all cases but the n that this seed chooses."""
    cases = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            cases[item.nodeid.partition("[")[0], mark.args[0]].append(item)
    return [
        item
        for (_, count), of_test in cases.items()
        for item in sorted(of_test, key=lambda item: sha256(f"{seed}{item.nodeid}".encode()).digest())[count:]
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Runs a sample of each marked test's cases, unless ALL_CASES is set or the command names a case."""
    if not os.environ.get("ALL_CASES") and not any("[" in word for word in config.args):
        left_out = set(left_out_cases(items, commit()))
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))


def pytest_terminal_summary(terminalreporter):
    """The next commit samples other cases, so each failure comes with the command that runs exactly that case."""
    failures = [report for kind in ("failed", "error") for report in terminalreporter.stats.get(kind, ())]
    launcher = "tests.pretend_gpu pytest" if "tests.pretend_gpu.driver" in sys.modules else "pytest"
    for nodeid in dict.fromkeys(report.nodeid for report in failures):
        terminalreporter.write_line(f"To repeat: .venv/bin/python -m {launcher} {shlex.quote(nodeid)}")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Moves Packlight's cache to a folder that this run's workers share. The downloads stay where they are."""
    from huggingface_hub import constants

    import tests.warm  # noqa: F401

    base = tmp_path_factory.getbasetemp()
    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(base.parent / "cache" if "PYTEST_XDIST_WORKER" in os.environ else base / "cache")
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def clean_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


@pytest.fixture(scope="session")
def tokenizer():
    from tests.helpers import small_tokenizer

    return small_tokenizer()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tokenizer):
    from tests.helpers import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"), tokenizer)


@pytest.fixture(scope="session")
def shallow(tmp_path_factory, tokenizer):
    """A Llama with one layer, for tests of commands and runs. Tests of exactness need the two layers of `tiny`."""
    from tests.helpers import save_tiny

    return save_tiny(tmp_path_factory.mktemp("shallow"), tokenizer, num_hidden_layers=1, hidden_size=16)


@pytest.fixture(scope="session")
def like_the_default(tmp_path_factory):
    """A Llama with one layer, and with the whole tokenizer and the positions of the model that the docs name."""
    from transformers import AutoTokenizer

    from tests.helpers import SMOL, save_tiny

    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "max_position_embeddings": 8192}
    return save_tiny(tmp_path_factory.mktemp("default"), AutoTokenizer.from_pretrained(SMOL), **sizes)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from transformers import AutoTokenizer

    from tests.helpers import BERT, save_tiny

    tokenizer = AutoTokenizer.from_pretrained(BERT)
    return save_tiny(
        tmp_path_factory.mktemp("bert"), tokenizer, "distilbert", hidden_dim=64, max_position_embeddings=512
    )


@pytest.fixture
def log(caplog, monkeypatch):
    """What Packlight tells the user."""
    logger = logging.getLogger("lightning.pytorch")
    monkeypatch.setattr(logger, "propagate", False)  # Or the root logger would record each message again.
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its standard output or, if it `fails`, its one message."""
    from tasks.cli import main

    def run(*words, fails=False, accelerator="cpu"):
        capsys.readouterr()
        words = [str(word) for word in words]
        if accelerator and words[0] in ("fit", "validate", "test", "predict", "generate", "compare"):
            words[1:1] = [f"--trainer.accelerator={accelerator}"]
        if not fails:
            main(words)
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stop:
            main(words)
        error = capsys.readouterr().err
        assert stop.value.code and error.count("Error: ") == 1 and "Traceback" not in error
        return error[error.index("Error: ") :]

    return run

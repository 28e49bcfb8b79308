"""Real processes on loopback, each under a time limit.

Importing torch, Lightning and transformers takes longer than most of these tests. So a process is forked from a server
that has only imported `tests.warm`, and then runs its script as `python` would.
"""

import contextlib
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from lightning.fabric.utilities.rank_zero import rank_zero_only

ROOT = Path(__file__).parents[2]
TRAIN = str(ROOT / "train.py")
LIMIT = 360

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.warm"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*flags):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *flags]


def installed_apart(name):
    """The environment in which a process finds this package, which `make test` installs beside the others."""
    if not (folder := ROOT / ".venv/apart" / name).exists():
        pytest.skip(f"{name} is not installed. Run `make .venv/apart`.")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def as_python(words, env, log):
    assert "tests.warm" in sys.modules, "the server hides an error in its imports"
    os.setsid()
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    rank_zero_only.rank = int(env.get("RANK", 0))  # Lightning reads this when it is imported.
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = words[words[0] == "-m" :]
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


class Process:
    """Takes what would follow `python` on a command line: a script or `-m` and a module, and its arguments."""

    def __init__(self, *words, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        launched = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_", "PL_", "ACCELERATE_")
        clean = {name: value for name, value in os.environ.items() if not name.startswith(launched)}
        env = {**clean, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], **(env or {})}
        self.process = SERVER.Process(target=as_python, args=(list(map(str, words)), env, self._log.name))
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):  # The server starts with the first process.
            self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._log.close()

    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + LIMIT
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output()[-3000:]
            time.sleep(0.02)

    def finish(self, status=0):
        self.process.join(LIMIT)
        assert self.process.exitcode == status, self.output()[-3000:]
        return self.output()


def run(*words, status=0, **options):
    with Process(*words, **options) as process:
        return process.finish(status)


@contextlib.contextmanager
def two_ranks(*words, env=()):
    """Starts both ranks of one machine with the variables that torchrun sets, and waits for them at the block's end."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_RANK": "0", **dict(env)}
    env |= {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Process(*words, env={**env, "RANK": n, "LOCAL_RANK": n})) for n in "01"]
        yield ranks
        while all(rank.process.is_alive() for rank in ranks):
            time.sleep(0.05)
        for rank in sorted(
            ranks, key=lambda rank: rank.process.is_alive()
        ):  # One that failed leaves the other waiting.
            rank.finish()

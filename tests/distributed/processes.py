"""Real processes on loopback, each under a time limit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from tests.helpers import ROOT

TRAIN = str(ROOT / "train.py")
LIMIT = 360


def torchrun(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *flags]


class Process:
    def __init__(self, *words, env=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        launched = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_", "PL_")
        clean = {name: value for name, value in os.environ.items() if not name.startswith(launched)}
        self.popen = subprocess.Popen(
            [sys.executable, *map(str, words)],
            env={**clean, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], **(env or {})},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self._log.close()

    def output(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + LIMIT
        while not condition():
            assert self.popen.poll() is None and time.monotonic() < deadline, self.output()[-3000:]
            time.sleep(0.02)

    def finish(self, status=0):
        assert self.popen.wait(LIMIT) == status, self.output()[-3000:]
        return self.output()


def run(*words, status=0, **options):
    with Process(*words, **options) as process:
        return process.finish(status)

"""Real servers on the loopback address: SeaweedFS for S3, and a relay that can break a download off."""

import contextlib
import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.distributed.processes import free_port

KEY, SECRET = "dummy-key", "dummy-secret-0123"


@contextlib.contextmanager
def seaweedfs(folder):
    """Gives the port of an S3 server that has the bucket `data`."""
    s3fs = pytest.importorskip("s3fs")
    if not (weed := shutil.which("weed", path=f"{Path(sys.prefix) / 'seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")):
        pytest.skip("SeaweedFS is not installed")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    words = [
        weed,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        f"-s3.config={folder}/s3.json",
    ]
    words += [
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=40",
        "-master.raftHashicorp",
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [*words, *(f"-{name}={port}" for name, port in ports.items())],
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        system = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{ports['s3.port']}", skip_instance_cache=True
        )
        deadline = time.monotonic() + 90
        while not _has_bucket(system, ports["s3.port"]):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.2)
        yield ports["s3.port"]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _has_bucket(system, port):
    with contextlib.suppress(OSError):
        socket.create_connection(("127.0.0.1", port)).close()
        system.mkdirs("data", exist_ok=True)
        system.pipe("data/ready", b"yes")
        return True
    return False


class Relay(socketserver.ThreadingTCPServer):
    """Passes requests on to a port. While `breaks` is set, it cuts each answer to a GET of that name in the middle."""

    daemon_threads, breaks, broken = True, b"", 0

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.requests = port, []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        self.is_doomed = False
        with socket.create_connection(("127.0.0.1", self.server.target)) as server, contextlib.suppress(OSError):
            threading.Thread(target=self.pass_requests, args=(server,), daemon=True).start()
            while data := server.recv(1 << 16):
                if self.is_doomed and (body := data.partition(b"\r\n\r\n")[2] if data.startswith(b"HTTP") else data):
                    self.request.sendall(data[: len(data) - len(body) // 2 - 1])
                    self.server.broken += 1
                    break
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)

    def pass_requests(self, server):
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                if data.startswith((b"GET ", b"HEAD ", b"PUT ")):
                    self.server.requests.append(line := data.partition(b"\r\n")[0])
                    self.is_doomed = (
                        bool(self.server.breaks) and line.startswith(b"GET") and self.server.breaks + b" " in line
                    )
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)

"""A gated model's error says how to log in. A server on the loopback address answers as the hub does."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.helpers import pair_flags


class Gate(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.mark.parametrize("flag", ["data.model_name", "model.model_name", "model.reference_name"])
def test_a_gated_model_gets_a_hint_to_log_in(cli, shallow, monkeypatch, flag):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.asked, address = 0, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            message = cli("fit", *pair_flags(shallow, 2), f"--{flag}=someone/gated", fails=True)
        finally:
            server.shutdown()
    assert server.asked and "someone/gated" in message and "hf auth login" in message

"""The real hub client, against a server on loopback that gives one status to everything."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from finetune_trainer.runtime.errors import HubUnavailable
from finetune_trainer.storage import hub

SCRIPT = """
import time
time.sleep = lambda seconds: None
from finetune_trainer.models import source as models
for status in (404, 401, 429, 503):
    try:
        models.open_source(models.ModelLocation(f"owner/{status}", "v2"))
    except Exception as error:
        print(status, type(error).__name__, error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, found, rest = self.path.partition("/owner/")
        status = int(rest[:3]) if found else 404
        self.send_response(status)
        if status in (401, 404):
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        chosen = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        environment = os.environ | chosen | {"HF_HOME": str(tmp_path_factory.mktemp("hub"))}
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
        server.shutdown()
    return {int(line[:3]): line[4:] for line in printed.splitlines()}


@pytest.mark.parametrize("status", [401, 404])
def test_an_unknown_model_is_final(errors, status):
    assert errors[status].startswith(f"InvalidInput The model owner/{status} at revision v2 is neither a folder")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_not_taken_for_an_unknown_model(errors, status):
    assert errors[status].startswith("HubUnavailable")
    assert errors[status].endswith(f"HTTP {status}")


def test_a_busy_xet_host_is_not_taken_for_a_missing_file(monkeypatch):
    def load():
        cause = "CAS Client Error: Request error: HTTP status server error (503), domain: https://cas.example.com/v1/x"
        raise OSError("Can't load the model. Make sure that it has a file named model.safetensors") from RuntimeError(
            cause
        )

    monkeypatch.setattr(hub, "RETRY_SECONDS", (0,))
    with pytest.raises(HubUnavailable, match=r"Xet storage at cas\.example\.com is busy"):
        hub.fetch("model", "owner/name", load)

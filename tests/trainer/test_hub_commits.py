"""A model on the hub gets a new commit. The real hub client talks to a server on loopback."""

import hashlib
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file, save

from jobs import reviews
from training import recipe_for, run_here, run_until_checkpoint, weights_digest

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, small, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(small).iterdir()}
    doubled = save({name: 2 * w for name, w in load_file(f"{small}/model.safetensors").items()}, {"format": "pt"})
    commits = {FIRST: files, SECOND: files | {"model.safetensors": doubled}}
    state = SimpleNamespace(
        main=FIRST, is_up=True, new_pod=lambda: shutil.rmtree(tmp_path / "home", ignore_errors=True)
    )

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = re.search(r"/resolve/(\w+)/(.*)", self.path)
            commit = asked[1] if asked and asked[1] != "main" else state.main
            body = commits[commit].get(asked[2]) if asked else None
            self.send_response(503 if not state.is_up else 404 if body is None else 200)
            found = {"ETag": hashlib.sha256(body).hexdigest()} if body else {"X-Error-Code": "EntryNotFound"}
            for name, value in (found | {"X-Repo-Commit": commit, "Content-Length": len(body or b"")}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "home"),
        }
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it would keep the endpoint for later tests
        yield state
        server.shutdown()


@pytest.mark.parametrize("cached", [True, False], ids=["with a cache", "without"])
def test_a_run_keeps_its_commit_and_the_next_run_takes_the_new_one(hub, tmp_path, cached):
    data = {"cacheDir": str(tmp_path / "cache")} if cached else {}
    recipe = recipe_for(tmp_path, "owner/model", reviews(8), data=data, maxSteps=4, saveEverySteps=2)

    def weights(output, **options):
        hub.new_pod()
        run_here(tmp_path, recipe, output, **options)
        return weights_digest(tmp_path / output)

    first = weights("first")
    run_until_checkpoint(tmp_path, recipe, 2, "resumed")
    hub.main = SECOND
    second = weights("second")
    assert weights("resumed", overwrite=True) == first != second == weights("first", overwrite=True)
    if cached:
        hub.is_up = False
        assert weights("hub down") == second

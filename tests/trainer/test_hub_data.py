"""`hf://`, through the real `datasets` library, against a small hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest

from jobs import reviews

COMMIT = "a" * 40
CARD = """---
configs:
  - config_name: small
    default: true
    data_files: [{split: train, path: small/train*}, {split: test, path: small/test*}]
  - {config_name: large, data_files: [{split: train, path: large/train*}]}
---
"""
FILES = {"README.md": CARD.encode()} | {
    f"{name}.parquet": pd.DataFrame(reviews(count)).to_parquet()
    for name, count in {"small/train": 4, "small/test": 2, "large/train": 9}.items()
}
SCRIPT = """
import datasets, json, pathlib, sys, time
datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host
time.sleep = lambda seconds: None
from finetune_trainer.data.columns import ColumnSpec
from finetune_trainer.data.formats import read_table
from finetune_trainer.data.remote import fetch_from_hub
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
for location, purpose in json.loads(sys.argv[1]):
    try:
        files = fetch_from_hub(location, purpose, Downloads(Cache(pathlib.Path(sys.argv[2]))))
        print(sum(len(list(read_table(file, ColumnSpec([], {"text": "text"})).records)) for file in files))
    except Exception as error:
        print(type(error).__name__, error)
"""


def entries(names):
    sizes = {name: len(FILES[name]) for name in names}
    return [{"type": "file", "path": name, "rfilename": name, "size": sizes[name], "oid": COMMIT} for name in names]


ASKED = []


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        ASKED.append(path := unquote(urlsplit(self.path).path))
        if "/owner/busy" in path:
            return 503, b"", {}
        if "/owner/reviews" not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if name := re.search(r"/resolve/[^/]+/(.*)", path):
            if name[1] not in FILES:
                return 404, b"", {"X-Error-Code": "EntryNotFound"}
            return 200, FILES[name[1]], {"ETag": hashlib.sha256(FILES[name[1]]).hexdigest()}
        if folder := re.search(r"/tree/[^/]+/?(.*)", path):
            body = entries([name for name in FILES if name.startswith(folder[1])])
            body += [{"type": "directory", "path": name, "oid": COMMIT} for name in ("small", "large") if not folder[1]]
        elif "/paths-info/" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = entries([name for name in FILES if name in asked])
        else:
            body = {"id": "owner/reviews", "sha": COMMIT, "siblings": entries(FILES)}
        return 200, json.dumps(body).encode(), {}

    def do_GET(self):
        status, body, headers = self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


CASES = {
    ("hf://owner/reviews", "train"): "4",
    ("hf://owner/reviews", "eval"): "2",
    ("hf://owner/reviews:test", "train"): "2",
    ("hf://owner/reviews/large:train", "eval"): "9",
    ("hf://owner/reviews/large", "eval"): "InvalidInput .* has nothing named for data.eval: train.*",
    ("hf://owner/reviews:dev", "eval"): "InvalidInput .* has no split dev. It has train, test.",
    ("hf://owner/reviews/huge", "train"): "InvalidInput .*'huge' not found.*small.*",
    ("hf://owner/absent", "train"): "InvalidInput The data set hf://owner/absent .*doesn't exist on the Hub.*",
    ("hf://owner/busy", "train"): "HubUnavailable .*HTTP 503",
}


@pytest.fixture(scope="module")
def fetch(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def fetch(cases, offline="0", home=None, script=SCRIPT):
            hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": offline, "HF_TOKEN": ""}
            own = {"HF_HOME": str(home or tmp_path_factory.mktemp("home")), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
            command = [
                sys.executable,
                "-c",
                script,
                json.dumps(cases),
                tmp_path_factory.mktemp("empty") if home else cache,
            ]
            printed = subprocess.check_output(command, env=os.environ | hub | own, text=True)
            return dict(zip(cases, printed.splitlines(), strict=True))

        yield fetch
        server.shutdown()


@pytest.fixture(scope="module")
def answers(fetch):
    return fetch(list(CASES))


@pytest.mark.usefixtures("answers")
def test_only_the_wanted_split_is_fetched(fetch):
    ASKED.clear()
    assert list(fetch([("hf://owner/reviews/small:test", "eval")]).values()) == ["2"]
    assert {path.rpartition("/")[2] for path in ASKED if path.endswith(".parquet")} == {"test.parquet"}


@pytest.mark.parametrize("case", CASES, ids=" for ".join)
def test_a_data_set_is_found_or_the_cause_is_named(answers, case):
    assert re.fullmatch(CASES[case], answers[case])


@pytest.mark.usefixtures("answers")
def test_another_pod_needs_no_hub_for_what_the_cache_has(fetch):
    cached, other = fetch([("hf://owner/reviews", "train"), ("hf://owner/other", "train")], offline="1").values()
    assert (cached, "is not in the cache, and HF_HUB_OFFLINE is set" in other) == ("4", True)


def test_what_the_library_has_cached_loads_offline(fetch, tmp_path):
    cases = [("hf://owner/reviews/small:test", "eval")]
    fetch(
        cases,
        home=tmp_path,
        script=SCRIPT.replace("for location", "datasets.load_dataset('owner/reviews', 'small')\nfor location"),
    )
    assert list(fetch(cases, "1", tmp_path).values()) == ["2"]

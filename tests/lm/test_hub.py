"""A data set by its name on the Hugging Face hub, which a small server on this machine plays."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "a" * 40
FILES = {
    "README.md": b"---\nlicense: mit\n---\nAbout the data.",
    "train.jsonl": b'{"text": "one"}\n{"text": "two"}\n',
    "test.jsonl": b'{"text": "three"}\n',
}
PROGRAM = """
import json, datasets
datasets.config.USE_PARQUET_EXPORT = False  # it would ask the hub's viewer, which is another server
from vbtrain import InputError
from vbtrain.tasks.lm import data, locate

def texts(name, split):
    dataset = data.language_data("documents", split, "bytes", name, val_fraction=0)
    return [data.extended_tokenizer("bytes").decode(dataset[n]["input_ids"]) for n in range(len(dataset))]

found = [texts("some/words", "train"), texts("some/words", "test")]
try:
    texts("some/typo", "train")
except InputError as error:
    found.append(str(error))
locate._download.cache_clear()
datasets.config.HF_HUB_OFFLINE = True
print(json.dumps([*found, texts("some/words", "train")]))
"""


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        name = path.rpartition("/")[2]
        listing = [{"type": "file", "path": each, "size": len(data), "oid": COMMIT} for each, data in FILES.items()]
        if "some/words" not in path:
            self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and name in FILES:
            self.send(200, FILES[name], {"ETag": hashlib.sha256(FILES[name]).hexdigest()[:40]})
        elif "/resolve/" in path or ("/tree/" in path and name != COMMIT):
            self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            self.send(200, json.dumps(listing).encode(), {})
        else:
            self.send(200, json.dumps({"id": "some/words", "sha": COMMIT}).encode(), {})

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_data_set_is_downloaded_by_name_and_found_again_offline(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HOME": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path)}
        environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        try:
            printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, timeout=200)
        finally:
            server.shutdown()
    train, test, refusal, offline = json.loads(printed)
    assert train == offline == ["one", "two"] and test == ["three"]
    assert refusal.startswith("there is no file or folder some/typo, and the Hugging Face hub does not give it")

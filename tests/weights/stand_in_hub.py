"""A Hugging Face Hub of one model, on loopback, that can be made to fail."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

NAME = "owner/model"
SILENCE, HALF_THEN_SILENCE = "silence", "half, then silence"


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _content(self, path):
        hub = self.server
        if path.startswith(f"/api/models/{NAME}/revision/"):
            return json.dumps({"id": NAME, "sha": hub.head}).encode(), hub.head
        if path.startswith(f"/api/models/{NAME}/tree/"):
            commit = path.rpartition("/")[2]
            files = hub.commits[commit].items()
            listing = [{"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files]
            return json.dumps(listing).encode(), commit
        commit, _, name = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        return hub.commits[commit][name], commit

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        fault = next((fault for part, fault in self.server.faults.items() if part in path), None)
        self.server.paths.append(path)
        if NAME in path:
            self.server.authorizations.add(self.headers["authorization"])
        if fault == SILENCE:
            self.server.closing.wait()
            return
        if isinstance(fault, int):
            self.send_error(fault)
            return
        content, commit = self._content(path)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{_digest(content)}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET" and fault == HALF_THEN_SILENCE:
            self.wfile.write(content[: len(content) // 2])
            self.server.faults = {"": SILENCE}
            self.server.closing.wait()
        elif self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.head = None
        self.faults = {}  # from a part of a path to a status, or to one of the silences
        self.paths = []
        self.authorizations = set()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, files):
        self.head = _digest(repr(files).encode())
        self.commits[self.head] = files
        return self.head

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


@contextmanager
def serving(cache, monkeypatch):
    """A new stand-in, to which the Hub's client is pointed."""
    hub = StandInHub()
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    for module in (file_download, _http):  # The client pauses between its retries.
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    yield hub
    hub.close()
    for thread in threading.enumerate():  # A look-up that was left behind must end while it still points here.
        if thread.name == "hub":
            thread.join()

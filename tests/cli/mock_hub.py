"""A small Hugging Face hub on the loopback address, with faults to order."""

import contextlib
import copy
import hashlib
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "acme/tiny"
# The least that passes for a supported model.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}
SMALLEST = {
    "config.json": json.dumps(CONFIG).encode(),
    "tokenizer.json": b"{}",
    "model.safetensors": b"{}",
}


@contextlib.contextmanager
def serving(handler, tls=None, host="127.0.0.1"):
    """Runs an HTTP server for the block, and gives its URL."""
    with ThreadingHTTPServer((host, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://{host}:{server.server_port}"
        finally:
            server.shutdown()


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def blob_hash(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


@dataclass
class Request:
    method: str
    path: str
    range: str | None
    authorization: str | None
    time: float


class MockHub:
    """Serves `files` as the model `name`, under the revisions in `revisions`."""

    def __init__(self, files, name=NAME):
        self.name = name
        self.others = []  # Hubs whose models this one serves too.
        self.files = dict(files)
        self.revisions = ["main"]
        self.history = {}  # Earlier commits, each with a hub that has its files.
        self.requests = []
        self.url = None
        self.token = None  # If set, the model is gated behind it.
        self.weights_url = None  # If set, weights are redirected there.
        self.pages_url = None  # If set, later pages of the listing are linked there.
        self.claimed_commit = None
        self.claims = {}  # File name to the listing's fields that are to be wrong.
        self.cuts = []  # For each coming request for weights, the bytes sent before hanging up.
        self.honours_ranges = True
        self.damaged = None  # The name of a file to be sent with a flipped bit.
        self.refusals = {}  # From a part of a path to the (status, headers) that it gets first.
        self.midway = None  # If set, it is called halfway through each answer with weights.
        self.sent_bytes = 0  # Of weights.

    @property
    def commit(self):
        return self.claimed_commit or git_hash(repr(sorted(self.files.items())).encode())

    def keep_commit(self):
        """Goes on serving the present files under their commit, once they have changed."""
        then = self.history[self.commit] = copy.copy(self)
        then.files = dict(self.files)

    def downloads(self):
        gets = [r.path for r in self.requests if r.method == "GET" and "/resolve/" in r.path]
        return [path.rpartition("/")[2] for path in gets]

    def entry(self, name):
        content = self.files[name]
        entry = {"type": "file", "path": name, "oid": git_hash(content), "size": len(content)}
        if is_large(name):
            entry["lfs"] = {"oid": blob_hash(name, content), "size": len(content), "pointerSize": 1}
        entry.get("lfs", entry).update(self.claims.get(name, {}))
        return entry

    @contextlib.contextmanager
    def running(self, tls=None, host="127.0.0.1"):
        with serving(type("Handler", (Handler,), {"hub": self}), tls, host) as self.url:
            yield self


class Handler(BaseHTTPRequestHandler):
    hub: MockHub
    PAGE = 4

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), cut=None, midway=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            body = body[:cut]
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if midway:
                    midway()
                self.wfile.write(body[len(body) // 2 :])

    def do_GET(self):
        hub, url = self.hub, urlsplit(self.path)
        path = unquote(url.path)
        hub = next((other for other in hub.others if f"/{other.name}/" in path), hub)
        sent = self.headers["Range"], self.headers["Authorization"]
        hub.requests.append(Request(self.command, path, *sent, time.monotonic()))
        for part, refusals in hub.refusals.items():
            if part in path and refusals:
                status, headers = refusals.pop(0)
                return self.reply(status, b"Busy", headers)
        self.hub = next((then for commit, then in hub.history.items() if commit in path), hub)
        api, files = f"/api/models/{hub.name}/", f"/{hub.name}/resolve/"
        if path.startswith(api + "revision/"):
            self.send_revision(path.removeprefix(api + "revision/"))
        elif path.startswith(api + "tree/"):
            self.send_page(int(url.query.partition("cursor=")[2].partition("&")[0] or 0))
        elif path.startswith(files):
            self.send_file(path.removeprefix(files).partition("/")[2])
        else:
            self.reply(401, b'{"error": "Invalid username or password."}')

    do_HEAD = do_GET

    def send_revision(self, revision):
        hub = self.hub
        if revision not in [*hub.revisions, hub.commit]:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        info = {"id": hub.name, "sha": hub.commit}
        info["siblings"] = [{"rfilename": name} for name in hub.files]
        self.reply(200, json.dumps(info).encode())

    def send_page(self, start):
        hub, end = self.hub, start + self.PAGE
        url = hub.pages_url or hub.url or f"http://{self.headers['Host']}"
        link = f"{url}/api/models/{hub.name}/tree/{hub.commit}?cursor={end}"
        headers = {"Link": f'<{link}>; rel="next"'} if end < len(hub.files) else {}
        page = [hub.entry(name) for name in sorted(hub.files)[start:end]]
        self.reply(200, json.dumps(page).encode(), headers)

    def send_file(self, name):
        hub = self.hub
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, b"Restricted", {"X-Error-Code": "GatedRepo"})
        if name not in hub.files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        content, weights = hub.files[name], is_large(name)
        if weights and hub.weights_url:
            return self.reply(302, b"Found", {"Location": hub.weights_url + self.path})
        headers = {"ETag": f'"{blob_hash(name, content)}"', "X-Repo-Commit": hub.commit}
        if name == hub.damaged:
            content = content[:-1] + bytes([content[-1] ^ 1])
        cut = hub.cuts.pop(0) if weights and hub.cuts else None
        status = 200
        if self.headers["Range"] and hub.honours_ranges:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            last = int(last or len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            status, content = 206, content[int(first) : last + 1]
        hub.sent_bytes += len(content) if weights else 0
        self.reply(status, content, headers, cut, hub.midway if weights else None)

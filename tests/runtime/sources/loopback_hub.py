"""A hub on the loopback interface, so that tests run huggingface_hub itself and its real cache."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_NO_ENTRY = {"X-Error-Code": "EntryNotFound"}
_FILE = re.compile(r"/(\w+/\w+)/resolve/(\w+)/([^/]+)")
_API = re.compile(r"/api/models/(\w+/\w+)(?:/(tree|revision)/(\w+))?(?:\?.*)?")


def commit_of(name):
    return hashlib.sha1(name.encode()).hexdigest()


class LoopbackHub(ThreadingHTTPServer):
    """Serves each folder of `repositories` as one commit on its main branch."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.requests = []
        self.missing_status = None  # a mirror answers for a missing file with a bare status
        self.has_api = True
        self.withheld = None  # a file that exists but cannot be fetched
        self.refusal = None  # the body of a 403 for every request
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fetched(self):
        return [found[3] for method, path in self.requests if method == "GET" and (found := _FILE.fullmatch(path))]

    def answer(self, path):
        """The status, the headers and the body."""
        if self.refusal:
            return 403, {}, json.dumps({"error": self.refusal}).encode()
        if found := _FILE.fullmatch(path):
            name, revision, filename = found.groups()
            return self._error(name, revision) or self._file(name, filename)
        if (found := _API.fullmatch(path)) and self.has_api:
            name, question, revision = found.groups()
            return self._error(name, revision or "main") or self._api(name, question)
        return 404, {}, b""

    def _error(self, name, revision):
        if name not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        return None if revision in ("main", commit_of(name)) else (404, {"X-Error-Code": "RevisionNotFound"}, b"")

    def _file(self, name, filename):
        path, commit = self.repositories[name] / filename, {"X-Repo-Commit": commit_of(name)}
        if filename == self.withheld:
            return 403, {}, b""
        if path.exists():
            return 200, commit | {"ETag": hashlib.sha1(path.read_bytes()).hexdigest()}, path.read_bytes()
        return (self.missing_status, {}, b"") if self.missing_status else (404, commit | _NO_ENTRY, b"")

    def _api(self, name, question):
        paths = list(self.repositories[name].iterdir())
        tree = [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40} for path in paths]
        info = {"id": name, "sha": commit_of(name), "siblings": [{"rfilename": path.name} for path in paths]}
        return 200, {}, json.dumps(tree if question == "tree" else info).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        status, headers, body = self.server.answer(self.path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

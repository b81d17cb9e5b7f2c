"""A hub on loopback, with one repository, for the real client to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/repo"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.requests, self.downloads = [], []  # the second has the files that were asked for whole
        self.fault, self.closing = None, threading.Event()

    def commit(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.fault == "silent":
            return hub.closing.wait()
        if hub.fault == "down":
            return self.answer(503)
        asked = re.fullmatch(rf"/(?:api/models/)?{REPO}(?:/(revision|resolve|tree)/([^/]+))?(?:/(.+))?", path)
        if not asked:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = (unquote(part or "") for part in asked.groups())
        commit = hub.branches.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve":
            return self.send_file(commit, name, files[name])
        tree = [{"type": "file", "path": name, "size": len(data), "oid": _etag(data)} for name, data in files.items()]
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, body=json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, data):
        hub, headers = self.server, {"X-Repo-Commit": commit, "ETag": f'"{_etag(data)}"'}
        if hub.fault == "gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, headers, data[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(name)
        return self.answer(200, headers, data, sent=100 if hub.fault == "breaks" else None)

    def answer(self, status, headers=None, body=b"", sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()

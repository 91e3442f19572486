"""The part of the Hugging Face hub's HTTP interface that a download uses, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_API = r"/api/models/(?P<repository>[^/]+/[^/]+)(?:/(?P<kind>tree|revision)/(?P<revision>[^/]+))?"
_FILE = r"/(?P<repository>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)"
TOKEN = "hf_allowed"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.access, self.requests, self.downloaded = {}, {}, [], set()

    def push(self, repository, folder, branch="main", access="public"):
        """Makes a commit of the folder's files, and returns its hash."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _hash(repr(files).encode())
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files
        self.access[repository] = access
        return commit


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._answer(self.server, urlsplit(self.path).path)
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def _answer(self, hub, path):
        hub.requests.append(path)
        if not (match := re.fullmatch(_API, path) or re.fullmatch(_FILE, path)):
            return 404, {}, b""
        repository, kind, revision = match["repository"], match["kind"], unquote(match["revision"] or "main")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        access = "public" if token == TOKEN and repository in hub.access else hub.access.get(repository, "private")
        if token == "hf_expired":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if access == "private":
            return 404 if token else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if access == "gated" and kind == "resolve":
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if (repository, revision) not in hub.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = hub.revisions[repository, revision]
        if kind == "tree":
            listed = [{"type": "file", "path": name, "size": len(x), "oid": _hash(x)} for name, x in files.items()]
            return 200, {}, json.dumps(listed).encode()
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode()
        if (name := unquote(match["file"])) not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        hub.downloaded.add(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[name])}"'}, files[name]

    def log_message(self, *arguments):
        pass

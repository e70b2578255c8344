"""As much of the Hub's HTTP interface as downloading and uploading a model take, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40
DROPPED = "dropped"  # in place of a status


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.served = {}, {}, {}
        self.failures = {}  # by a part of the path: the statuses that its next requests get


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def fails(self):
        for part, statuses in self.server.failures.items():
            if part in self.path and statuses:
                if (status := statuses.pop(0)) != DROPPED:
                    self.reply({}, status)
                return True
        return False

    def do_PUT(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.fails():
            repo = re.fullmatch(r"/api/models/(.+)/settings", self.path)[1]
            self.server.private[repo] = bool(asked.get("private")) or asked.get("visibility") == "private"
            self.reply({})

    def do_GET(self):
        if self.fails():
            return None
        path, hub = self.path.split("?")[0], self.server
        if path == "/api/whoami-v2":
            return self.reply({"name": "me"})
        repo, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if repo not in hub.repos:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        if rest.startswith("/tree"):
            return self.reply([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files])
        if not rest.startswith("/resolve"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.reply(
                {"id": repo, "sha": COMMIT, "private": hub.private.get(repo, False), "siblings": siblings}
            )
        if repo.endswith("gated"):
            return self.reply({}, 403, {"X-Error-Code": "GatedRepo"})
        name = rest.split("/", 3)[3]
        data, status = files[name], 200
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        hub.served[name] = hub.served.get(name, 0) + len(data) * (self.command == "GET")
        return self.reply(data, status, headers)

    do_HEAD = do_GET

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.fails():
            return None
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            hub.repos.setdefault(repo, {})
            hub.private.setdefault(repo, bool(asked.get("private")) or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.repos[repo][line["value"]["path"]]
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

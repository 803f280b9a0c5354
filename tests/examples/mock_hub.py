"""A mock of the Hub on the loopback interface: one login, and repositories in memory. It has no LFS or Xet."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER, TOKEN, COMMIT = "test-user", "hf_only-the-mock-knows-this", "0" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.forbidden = None  # Part of the paths that are refused, as they are to a token that may only read.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(unquote(urlsplit(self.path).path), body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Type", "application/json")
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = handle_any

    def log_message(self, *_):
        pass

    def answer(self, path, body):
        hub, login = self.server, self.headers.get("Authorization")
        if (hub.forbidden and hub.forbidden in path) or (login and login != f"Bearer {TOKEN}"):
            return 403, {"error": f"Not allowed for {login}"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            hub.repositories.setdefault(name := f"{asked['organization'] or USER}/{asked['name']}", {})
            return 200, {"url": f"{hub.url}/{name}"}

        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path)
        if not found or found[1] not in hub.repositories:
            return 404, {"error": "Not found"}
        name, action, file = found.groups()
        files = hub.repositories[name]
        if action == "resolve":
            return (200, files[file]) if file in files else (404, {})
        if action == "tree":
            return 200, [{"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in files.items()]
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [entry | modes for entry in json.loads(body)["files"]]}
        if action == "commit":
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            files.update({entry["path"]: base64.b64decode(entry["content"]) for entry in added})
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        return 200, {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}

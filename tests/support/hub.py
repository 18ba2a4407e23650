"""A stand-in for the Hugging Face hub on loopback: enough to publish, to serve and to refuse."""

import base64
import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/[^/]+/?(.*))?)?")
_ROLES = {"Bearer good": "write", "Bearer read": "read", "Bearer narrow": "fineGrained"}
_ORGANIZATIONS = [{"name": "us", "roleInOrg": "write"}, {"name": "readers", "roleInOrg": "read"}]


def _is_large(name):
    return name.endswith("safetensors")


def _entry(name, data):
    large = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    entry = {"type": "file", "path": name, "size": len(data), "oid": "0"}
    return entry | {"lfs": large} if _is_large(name) else entry


def _commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class _Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, body, status, headers):
        self.send_response(status)
        for name, header in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _reply(self, value):
        self._send(json.dumps(value).encode(), 200, {})

    def _refuse(self, status, code=""):
        self._send(json.dumps({"error": code}).encode(), status, {"X-Error-Code": code})

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    @property
    def _role(self):
        return _ROLES.get(self.headers["Authorization"])

    def _route(self):
        """The repository, what is asked of it, and a file's name."""
        found = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        return found.groups() if found else (None, None, None)

    def _file(self, files, name):
        if name not in files:
            return self._refuse(404, "EntryNotFound")
        data, span = files[name], re.findall(r"\d+", self.headers["Range"] or "")
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": _commit(files)}
        data = data[int(span[0]) : int(span[1]) + 1] if span else data
        if self.command == "GET":
            self.server.sent[name] += len(data)
        return self._send(data, 206 if span else 200, headers)

    def do_GET(self):
        repo, action, name = self._route()
        files = self.server.repos.get(repo)
        if "whoami" in self.path:
            user = {"name": "me", "orgs": _ORGANIZATIONS}
            token = {"auth": {"accessToken": {"role": self._role}}}
            self._reply(user | token) if self._role else self._refuse(401)
        elif files is None:
            self._refuse(*(403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound"))
        elif action == "resolve":
            self._file(files, name)
        elif action == "tree":
            self._reply([_entry(*item) for item in files.items()])
        elif action == "auth-check":
            self._reply({}) if self._role == "write" else self._refuse(403)
        else:
            about = {"id": repo, "sha": _commit(files), "private": repo in self.server.private}
            self._reply(about | {"siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def do_PUT(self):
        data = self._body()
        self.server.blobs[hashlib.sha256(data).hexdigest()] = data
        self._reply({})

    def _create(self, asked):
        repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
        if self._role != "write":
            return self._refuse(403)
        if repo not in self.server.repos and asked.get("visibility") == "private":
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        return self._reply({"url": f"{self.server.url}/{repo}"})

    def _apply(self, repo, body):
        if repo in self.server.failing:
            return self._refuse(400)
        files = self.server.repos[repo]
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "deletedFile":
                del files[value["path"]]
            elif key == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
        return self._reply({"commitUrl": f"{self.server.url}/{repo}/commit/0", "commitOid": "0"})

    def do_POST(self):
        body, (repo, action, _) = self._body(), self._route()
        if self.path.endswith("repos/create"):
            self._create(json.loads(body))
        elif action == "preupload":
            modes = [
                {"path": f["path"], "shouldIgnore": False}
                | {"uploadMode": "lfs" if _is_large(f["path"]) else "regular"}
                for f in json.loads(body)["files"]
            ]
            self._reply({"files": modes})
        elif self.path.endswith("objects/batch"):
            target = {"actions": {"upload": {"href": f"{self.server.url}/blob"}}}
            self._reply(
                {"transfer": "basic", "objects": [o | target for o in json.loads(body)["objects"]]}
            )
        elif action == "commit":
            self._apply(repo, body)
        else:  # validating a card
            self._reply({"errors": [], "warnings": []})


@contextlib.contextmanager
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.url, server.blobs = f"http://127.0.0.1:{server.server_port}", {}
        server.files, server.hosted = {}, {}
        server.repos = {"me/model": server.files, "them/hosted": server.hosted}
        server.private, server.failing = set(), set()  # repositories. The second take no commit
        server.sent = Counter()  # bytes, by the file's name
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


_CLIENT = """
import dataclasses, json, os, sys, mlx_hadamard
for settings in map(json.loads, sys.stdin):
    os.environ["HF_TOKEN"], steps = settings.pop("token"), []
    try:
        x = mlx_hadamard.convert(progress=lambda *step: steps.append(step), **settings)
        said = dataclasses.asdict(x[0] if isinstance(x, list) else x)
    except mlx_hadamard.InputError as error:
        said = {"error": str(error)}
    print(json.dumps(said | {"worked": bool(steps)}), flush=True)
"""


@contextlib.contextmanager
def client(server, scratch, **variables):
    """A `convert` that knows only `server`. It gives the result's fields, or an `error`."""
    clean = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    variables |= dict(HF_ENDPOINT=server.url, HF_HOME=str(scratch / "home"), HF_HUB_DISABLE_XET="1")
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    command, root = [sys.executable, "-c", _CLIENT], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=clean | variables, **pipes) as process:

        def convert(model, output, token="good", **settings):
            settings |= dict(model=str(model), output=str(output), token=token)
            quick = dict(effort="fast", calibration_tokens=8)
            print(json.dumps(quick | settings), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield convert

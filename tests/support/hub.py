"""A stand-in for the Hugging Face hub on loopback: enough to publish, to serve and to refuse."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COMMIT = "1" * 40


class _Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, value, status=200, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, header in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), header)
        self.end_headers()
        self.wfile.write(body)

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_HEAD(self):
        data = self.server.hosted[self.path.rpartition("/")[2]]
        tag, span = hashlib.sha1(data).hexdigest(), re.findall(r"\d+", self.headers["Range"] or "")
        data = data[int(span[0]) : int(span[1]) + 1] if span else data
        self.send_response(206 if span else 200)
        for header in ("Content-Length", len(data)), ("ETag", tag), ("X-Repo-Commit", _COMMIT):
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        if "whoami" in self.path:
            known = self.headers["Authorization"] == "Bearer good"
            self._reply(
                {"name": "me"} if known else {"error": "Invalid token"}, 200 if known else 401
            )
        elif self.path.startswith("/api/models/them/hosted"):
            sizes = {name: len(data) for name, data in self.server.hosted.items()}
            tree = [{"type": "file", "path": p, "size": n, "oid": "0"} for p, n in sizes.items()]
            about = {
                "id": "them/hosted",
                "sha": _COMMIT,
                "siblings": [{"rfilename": p} for p in sizes],
            }
            self._reply(tree if "/tree/" in self.path else about)
        elif self.path.startswith("/them/hosted/"):
            data = self.do_HEAD()
            self.wfile.write(data)
            self.server.sent[self.path.rpartition("/")[2]] += len(data)
        elif "/tree/" in self.path:
            self._reply(
                [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in self.server.files]
            )
        else:
            code = "GatedRepo" if "gated" in self.path else "RepoNotFound"
            self._reply({"error": code}, 403 if "gated" in self.path else 404, X_Error_Code=code)

    def do_PUT(self):
        data = self._body()
        self.server.blobs[hashlib.sha256(data).hexdigest()] = data
        self._reply({})

    def do_POST(self):
        body, url, files = self._body(), self.server.url, self.server.files
        if self.path.endswith("repos/create"):
            name = json.loads(body)["name"]
            self._reply({"url": f"{url}/me/{name}"}, 403 if name == "forbidden" else 200)
        elif "/preupload/" in self.path:
            modes = [
                {"path": f["path"], "shouldIgnore": False}
                | {"uploadMode": "lfs" if f["path"].endswith("safetensors") else "regular"}
                for f in json.loads(body)["files"]
            ]
            self._reply({"files": modes})
        elif self.path.endswith("objects/batch"):
            action = {"actions": {"upload": {"href": f"{url}/blob"}}}
            self._reply(
                {"transfer": "basic", "objects": [o | action for o in json.loads(body)["objects"]]}
            )
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                key, value = line["key"], line["value"]
                if key == "deletedFile":
                    del files[value["path"]]
                elif key == "lfsFile":
                    files[value["path"]] = self.server.blobs[value["oid"]]
                elif key == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
            self._reply({"commitUrl": f"{url}/me/model/commit/0", "commitOid": "0"})
        else:  # validating a card
            self._reply({"errors": [], "warnings": []})


@contextlib.contextmanager
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.url, server.files, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        server.hosted, server.sent = {}, Counter()  # the files of them/hosted, and bytes of each
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""A stand-in for the Hub, on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.file_download
import huggingface_hub.hf_api


class Hub(BaseHTTPRequestHandler):
    """Takes every file as a small one, and lists in its server's `uploaded` the paths that commits add."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repo = f"http://127.0.0.1:{self.server.server_port}/me/model"
        answer = {"url": repo, "commitUrl": f"{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer["files"] = [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]
        elif "/commit/" in self.path:
            lines = map(json.loads, body.splitlines())
            self.server.uploaded.update(line["value"]["path"] for line in lines if line["key"] == "file")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_HEAD(self):
        self._send_model(with_body=False)

    def do_GET(self):
        self._send_model(with_body=True)

    def _send_model(self, with_body):
        """Serve the last of the server's `commits`, or the one that is named. Each is a hash with its folder."""
        commits = self.server.commits
        self.server.requests.append(self.path)
        commit = next((each for each in commits if each in self.path), list(commits)[-1])
        file = commits[commit] / self.path.rpartition("/")[2]
        is_about_repo = "/resolve/" not in self.path
        if is_about_repo:
            body = json.dumps({"id": "me/model", "sha": commit}).encode()
        else:
            body = file.read_bytes() if file.exists() else b""
        self.send_response(200 if body else 404)
        if body:  # as from a mirror, a missing file has no commit, so huggingface_hub cannot remember it
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if with_body:
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def start():
    return serve().uploaded


def serve():
    def reach_only_the_stand_in(event, args):
        assert event != "socket.getaddrinfo" or args[:2] == server.server_address, args

    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.uploaded = set()
    server.commits = {}
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.addaudithook(reach_only_the_stand_in)
    huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = f"http://127.0.0.1:{server.server_port}"
    files = huggingface_hub.constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE = files
    huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE = files
    huggingface_hub.constants.HF_HUB_DISABLE_XET = True
    huggingface_hub.constants.HF_HUB_OFFLINE = False
    return server

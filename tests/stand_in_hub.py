"""A stand-in for the Hub, on loopback."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub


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

    def log_message(self, *args):
        pass


def start():
    def reach_only_the_stand_in(event, args):
        assert event != "socket.getaddrinfo" or args[:2] == server.server_address, args

    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.uploaded = set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.addaudithook(reach_only_the_stand_in)
    huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = f"http://127.0.0.1:{server.server_port}"
    huggingface_hub.constants.HF_HUB_DISABLE_XET = True
    huggingface_hub.constants.HF_HUB_OFFLINE = False
    return server.uploaded

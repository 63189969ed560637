"""A folder as an S3 bucket on loopback, behind a proxy that delays and counts requests."""

import collections
import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import tenacity

RCLONE = os.environ.get("EVENFEED_TEST_RCLONE", "rclone")
DELAY_SECONDS = 0.03


class Proxy(http.server.ThreadingHTTPServer):
    """`counts` has the listings, the other requests, and the bytes of files that were sent."""

    request_queue_size = 256

    def __init__(self, rclone_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.rclone_port, self.lock = rclone_port, threading.Lock()
        self.counts = collections.Counter[str]()
        self.environment = {  # for a client
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that has its first step goes away in mid-answer."""


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(DELAY_SECONDS)
        rclone = http.client.HTTPConnection("127.0.0.1", self.server.rclone_port)
        with contextlib.closing(rclone):
            rclone.request(self.command, self.path, body, dict(self.headers))
            answer = rclone.getresponse()
            content = answer.read()
        is_listing = "list-type" in self.path
        with self.server.lock:
            self.server.counts["listings" if is_listing else "requests"] += 1
            self.server.counts["bytes"] += 0 if is_listing else len(content)
        headers = {"Content-Length": str(len(content)), **dict(answer.getheaders())}
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(answer.status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def served(root: Path) -> Iterator[Proxy]:
    """A block in which each folder in `root` is a bucket."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--addr=127.0.0.1:{port}", "--config=/dev/null"]
    command = [RCLONE, "serve", "s3", root, *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as rclone, Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            patient = tenacity.Retrying(tenacity.nap.sleep, tenacity.stop_after_delay(30))
            patient(socket.create_connection, ("127.0.0.1", port)).close()
            yield proxy
        finally:
            proxy.shutdown()
            rclone.terminate()

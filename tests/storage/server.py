"""A small HTTP server on loopback that counts what it sends, and misbehaves on request."""

import http.server
import json
import threading
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent, self.requests, self.counting = 0, 0, threading.Lock()
        self.fault = lambda method, path: None  # or a status, "reset", "cut", "hang" or "no ranges"
        self.headers, self.seen = {}, []  # sent with an error; each request's target
        self.api = lambda target: None  # or JSON to answer with, or the name of a file to send
        self.extra_headers = {}  # sent with a file
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients that give up are expected."""

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        server.seen.append(self.path)
        answer = server.api(self.path)
        if isinstance(answer, (dict, list)):
            self.answer(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})
            return
        name = answer or name
        path, fault = server.folder / name.lstrip("/"), server.fault(self.command, name)
        server.requests += 1
        if fault in ("reset", "hang"):
            server.closing.wait(60 * (fault == "hang"))
            return
        if isinstance(fault, int) or not path.exists():
            self.answer(fault or 404, b"{}", server.headers)
            return
        if path.is_dir():
            links = (child.name + "/" * child.is_dir() for child in path.iterdir())
            content, kind = "".join(f'<a href="{link}">' for link in links).encode(), "text/html"
        else:
            content, kind = path.read_bytes(), "application/octet-stream"
        wanted = fault != "no ranges" and self.headers.get("Range")
        if wanted:
            start, end = map(int, wanted.removeprefix("bytes=").split("-"))
            content = content[start : end + 1]
        self.send_response(206 if wanted else 200)
        for header in {
            "Content-Type": kind,
            "Content-Length": len(content),
            "ETag": path.stat().st_mtime_ns,
            **server.extra_headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with server.counting:
                server.sent += 0 if path.is_dir() else len(content)
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        self.send_response(status)
        for header in {"Content-Length": len(content), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass

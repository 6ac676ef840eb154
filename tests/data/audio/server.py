"""An HTTP server on loopback that serves byte ranges of a folder, badly if asked to."""

import contextlib
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.count += 1
            fault = server.fault(self.path, server.count)
        path = server.folder / self.path.lstrip("/")
        if fault == "stall":
            self.rfile.read()
        if fault in ("hang up", "stall"):
            self.close_connection = True
        elif isinstance(fault, int) or not path.is_file():
            self._respond(fault if isinstance(fault, int) else 404, b"", {})
        else:
            self._send_file(path, fault)

    do_HEAD = do_GET

    def _send_file(self, path, fault):
        content, status = path.read_bytes(), 200
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and fault != "no ranges":
            first, last = int(span[1]), min(int(span[2]), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206 if first <= last else 416
        if self.command == "GET" and fault != "cut":
            self.server.served.append((path.name, len(content)))
        self._respond(status, content, headers, cut=fault == "cut")

    def _respond(self, status, content, headers, cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if cut else content)
        self.close_connection = cut

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, fault=lambda path, count: None, handler=Handler):
    """`fault` gives for each request None, a status, "hang up", "stall", "cut" or "no ranges"."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.folder, server.fault, server.lock = folder, fault, threading.Lock()
    server.count, server.served = 0, []
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.handle_error = lambda request, address: None  # Clients hang up too.
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def unreliable(seed=0, share=0.3):
    """Fails about that share of the requests, but never four in a row for one file."""
    rng, streaks = random.Random(seed), {}

    def fault(path, count):
        fails = rng.random() < share and streaks.get(path, 0) < 3
        streaks[path] = streaks.get(path, 0) + 1 if fails else 0
        return rng.choice(["hang up", "cut", 503]) if fails else None

    return fault

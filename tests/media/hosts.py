"""A web server on loopback that serves what a test gives it, and records what it was asked."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    """Serves the host's `files`. /redirect/URL redirects, /drip never ends, and /flood has no stated length."""

    def do_GET(self):
        host = self.server
        host.requests.append((self.path, dict(self.headers)))
        if self.path.startswith("/redirect/") or self.path == "/loop":
            self.begin(302, {"Location": unquote(self.path.removeprefix("/redirect/"))})
        elif self.path in ("/drip", "/flood"):
            self.begin(200, {})
            piece, seconds = (b".", 0.01) if self.path == "/drip" else (b"." * 4096, 0)
            with suppress(OSError):
                while not host.closing.wait(seconds):
                    self.wfile.write(piece)
        elif self.path in host.files:
            self.begin(200, {"Content-Length": len(host.files[self.path])})
            with suppress(OSError):
                self.wfile.write(host.files[self.path])
        else:
            self.begin(404, {})

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def web_host(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.files = files
        host.requests = []
        host.closing = threading.Event()
        host.domain = f"127.0.0.1:{host.server_port}"
        host.url = f"http://{host.domain}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()

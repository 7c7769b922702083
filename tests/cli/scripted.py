"""An OpenAI-compatible server that replies as a test tells it to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def delta(content=None, finish_reason=None, **fields):
    return event(choices=[{"delta": {"content": content, **fields}, "finish_reason": finish_reason}])


def usage(prompt, completion):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion})


def answer(*texts):
    return 200, [delta(role="assistant"), *map(delta, texts), delta(finish_reason="stop"), usage(7, len(texts)), DONE]


def refusal(status, message):
    return status, [json.dumps({"error": {"message": message}}).encode()]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, [b'{"data": [{"id": "first"}, {"id": "second"}]}'])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.heads.add((self.path, self.headers["Authorization"]))
        self._reply(*self.server.script(body))

    def _reply(self, status, parts):
        """A part is bytes to send, or a function of the connection."""
        self.send_response(status)
        self.end_headers()
        for part in parts:
            part(self.connection) if callable(part) else self.wfile.write(part)

    def log_message(self, *_):
        pass


@contextmanager
def scripted_server():
    """Yields a server that records `bodies` and `heads`. Set its `script`, or give `play` the replies in order."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.listen(128)
        server.bodies = []
        server.heads = set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.script = lambda _: answer("a", "b")
        server.play = lambda *replies: setattr(server, "script", lambda _, left=list(replies): left.pop(0))
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()

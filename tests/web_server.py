"""Small HTTP servers on loopback, which misbehave on demand."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@contextmanager
def serve(answer):
    """Yields the address. `answer(path, headers)` gives (status, headers, body).

    An answer of None hangs up, and a Content-Length of None is left out.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (reply := answer(unquote(self.path), self.headers)) is None:
                return
            status, headers, body = reply
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Site:
    """Answers with a folder's files."""

    def __init__(self, folder):
        self.folder, self.ranges, self.lengths = folder, True, True
        # The statuses of the next answers, where None hangs up, and the paths asked for so far
        self.faults, self.asked = [], []

    def __call__(self, path, headers):
        self.asked.append(path)
        if self.faults:
            return (status := self.faults.pop(0)) and (status, {}, b"")
        if not (file := self.folder / path.partition("?")[0][1:]).is_file():
            return 404, {}, b""
        data, sent = file.read_bytes(), {} if self.lengths else {"Content-Length": None}
        if self.ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))):
            return 206, sent, data[int(part[1]) : int(part[2]) + 1]
        return 200, sent, data

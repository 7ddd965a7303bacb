"""moto's S3 server on loopback, with a log of requests and failures on demand.

Usage: s3_server.py FOLDER. Prints its port. While FOLDER/flaky exists, every 30th request fails.
"""

import itertools
import logging
import sys
from pathlib import Path

from moto.server import create_backend_app
from werkzeug.serving import make_server

folder, numbers, s3 = Path(sys.argv[1]), itertools.count(), create_backend_app("s3")


def app(environ, start_response):
    failing = (folder / "flaky").exists() and next(numbers) % 30 == 0
    with (folder / "requests").open("a") as log:
        print("FAILED" if failing else environ["REQUEST_METHOD"], environ["PATH_INFO"], file=log)
    if not failing:
        return s3(environ, start_response)
    environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    start_response("503 Slow Down", [("Content-Type", "application/xml")])
    return [b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>"]


logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()

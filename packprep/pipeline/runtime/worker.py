"""What a worker process does."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from packprep.pipeline.runtime.confine import become_worker


def serve() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    become_worker()
    # transformers counts an image's tokens without torch, but spends seconds on importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    connection = Connection(int(sys.argv[1]))
    for module in sys.argv[2:]:
        import_module(module)
    with suppress(EOFError, ConnectionError):
        while True:
            function = connection.recv()
            try:
                connection.send(function(connection.send))
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                connection.send(error)


def _die_with_parent() -> None:
    # Nothing is ever written here: the pipe just closes when the parent ends, however it ends.
    os.read(0, 1)
    os._exit(1)

"""What a worker process does."""

import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from packprep.pipeline.runtime.confine import become_worker
from packprep.pipeline.runtime.process import FORK


def serve() -> None:
    _die_with_driver()
    become_worker()
    # If the user's program ignores it, so would this one, and its forks would leave no exit status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # transformers counts an image's tokens without torch, but spends seconds on importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    connection = Connection(int(sys.argv[1]))
    for module in sys.argv[2:]:
        import_module(module)
    with suppress(EOFError, ConnectionError):
        while True:
            if (function := connection.recv()) == FORK:
                connection = _fork(connection)
                continue
            try:
                connection.send(function(connection.send))
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                connection.send(error)


def _fork(connection: Connection) -> Connection:
    """Returns in both processes, with the connection that each is to answer."""
    new = Connection(recv_handle(connection))
    gc.freeze()  # Or a collection would write to every shared page.
    reply: int | OSError
    try:
        # Python warns of any other thread, but that of `_die_with_driver` holds no lock.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            reply = os.fork()
    except OSError as error:
        reply = error
    if reply == 0:
        connection.close()
        _die_with_driver()  # A fork has none of its parent's threads.
        return new
    new.close()
    connection.send(reply)
    return connection


def _die_with_driver() -> None:
    def wait() -> None:
        # Nothing is ever written here: the pipe just closes when the driver ends, however it ends.
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()

"""Child processes that can neither inherit pytest's threads nor outlive their test.

A fork copies every lock that another thread holds, and pytest's process gathers threads from all
the tests before. So whatever forks, such as ranks or a loader's workers, starts in a new one.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from torch import distributed

from tests.support import ROOT

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run(command, cwd=ROOT, **variables):
    """Its output goes to the test's. A timeout or an interrupt ends it and all its descendants."""
    variables = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)} | variables
    process = subprocess.Popen(command, cwd=cwd, env=variables)
    try:
        assert process.wait() == 0, "the child failed: see its captured output"
    finally:
        if process.poll() is None:
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def in_new_process(function, *args, **variables):
    """Returns `function(*args)`, from a new interpreter with these environment variables added."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, args)))
        run([sys.executable, "-m", __name__, file], **variables)
        return pickle.loads(file.read_bytes())


def on_ranks(size, function, *args):
    """Each rank's `function(*args)`, in a gloo group. Call it from within `in_new_process`.

    Ranks are forked where that is possible, since their imports take longer than their work.
    """
    method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    assert method == "spawn" or threading.active_count() == 1, threading.enumerate()
    finished = torch.multiprocessing.get_context(method).Barrier(size)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (size, folder, finished, function, args)
        torch.multiprocessing.start_processes(_one_rank, arguments, size, start_method=method)
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(size)]


def _one_rank(rank, size, folder, finished, function, args):
    torch.set_num_threads(1)
    # They meet through a file, as a TCP store would listen on every interface.
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(minutes=3), world_size=size, rank=rank
    )
    torch.save(function(*args), f"{folder}/{rank}.pt")
    finished.wait()
    # No teardown. If a DDP model outlives destroy_process_group, freeing it joins gloo's threads
    # with the GIL held, and one of them may still need the GIL to release its last tensor.
    os._exit(0)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # As in conftest.py.
    file = Path(sys.argv[1])
    function, args = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(function(*args)))
    gc.freeze()  # Or the exit spends a second on collecting what torch and the rest imported.

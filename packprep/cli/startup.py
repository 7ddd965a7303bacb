"""Saves a command the time of slow imports. This changes the whole process, so only `main` may."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# These run no model, whose libraries may need pandas. A build avoids the calls that load it.
_WITHOUT_PANDAS = ("stats", "show", "verify", "export")


def quick_start(command: str, flags: dict[str, Any]) -> AbstractContextManager[None]:
    """Prepares the process for a command, which is to run within the returned context."""
    if command in _WITHOUT_PANDAS:
        sys.meta_path.insert(0, _HidePandas())
    # A recipe's workers must start in its folder, and a cluster has workers already.
    if command in ("build", "plan") and not flags.keys() & {"recipe", "scheduler"}:
        from packprep.pipeline.runtime.executors import default_workers
        from packprep.pipeline.runtime.workers import spare_worker

        if default_workers() > 1:
            # The first worker imports the pipeline while this process does.
            return spare_worker(preload="packprep.pipeline.stages.encode")
    return nullcontext()


class _HidePandas:
    """pyarrow loads pandas if it can, which would take half of a quick command's time.

    Putting None in `sys.modules` would not do, since pyarrow takes that for the module.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("This command does without pandas.", name=name)

"""Claims the output and its working folders for one build, and tidies them up afterwards."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import WORK, digest
from packprep.pipeline.build.output import Output
from packprep.pipeline.inputs.listing import real
from packprep.pipeline.runtime.locks import locked
from packprep.pipeline.runtime.work import DRAFTS
from packprep.storage.paths import Location, Url
from packprep.storage.urls import is_web


@contextmanager
def claim_output(folder: Location, work_dir: Path | None) -> Iterator[Output]:
    _require_usable(folder)
    with ExitStack() as stack:
        own = work = stack.enter_context(_made(folder / WORK))
        require_claim = stack.enter_context(locked(folder))
        if work_dir:
            # Hidden, since it may lie among the inputs, and named so that a rerun finds it.
            name = f"{WORK}-{digest(real(folder))[:16]}"
            work = stack.enter_context(_made(work_dir / name))
            stack.enter_context(locked(work_dir, name))
        output = Output(folder, own, work, require_claim)
        _discard_drafts(work)
        output.finish_publishing()
        output.discard_damaged_work()
        resumed = output.has_work()
        try:
            yield output
        except BaseException:
            # A mistake that is found early leaves no trace.
            with suppress(OSError, PackprepError):
                if not resumed and not (output.resumable and output.has_work()):
                    require_claim()
                    output.clear_work()
            raise
        output.clear_work()


def _discard_drafts(work: Location) -> None:
    """A killed build's task may still run on a cluster, and must not hand in half a draft."""
    if isinstance(work, Path):
        discarded = work / f"draft-{secrets.token_hex(8)}"
        with suppress(FileNotFoundError):
            (work / DRAFTS).rename(discarded)
        shutil.rmtree(discarded, ignore_errors=True)


def _require_usable(folder: Location) -> None:
    if is_web(str(folder)):
        raise UsageError(f"{folder} can only be read. Build into a folder, and upload that.")
    if folder.is_file():
        raise PackprepError(f"{folder} is a file. The output must be a folder.")
    if isinstance(folder, Path) and (link := folder / WORK).is_symlink():
        raise PackprepError(
            f"{link} is a link, but packprep needs that folder for itself. "
            f"Remove the link, and pass --work-dir {os.path.realpath(link)}"
        )


@contextmanager
def _made(folder: Location) -> Iterator[Location]:
    """At the end it is removed if it is empty, and so are the parents that were made for it."""
    if isinstance(folder, Url):
        try:
            yield folder
        finally:
            with suppress(OSError, PackprepError):
                folder.remove_empty_folders()
        return
    parents = [path for path in folder.parents if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder.absolute()  # Workers may have another current directory.
    finally:
        with suppress(OSError):
            for path in (folder, *parents):
                path.rmdir()

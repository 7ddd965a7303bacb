"""The output folder: claiming it, keeping working files in it, and publishing into it."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import MANIFEST, WORK, Manifest, read_manifest_file

_STAGED = "staged"
_REPLACED = "replaced.json"


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / WORK
        # Whether the working files are worth keeping for the next run if this one fails.
        self.resumable = True

    def existing(self, overwrite: bool) -> Manifest | None:
        """The finished dataset that is there, if any. Refuses a folder that holds anything else."""
        if (self.folder / MANIFEST).exists():
            try:
                return read_manifest_file(self.folder / MANIFEST)
            except PackprepError as error:
                raise PackprepError(
                    f"{self.folder} holds a {MANIFEST} that this packprep cannot read, so it "
                    "will not be replaced. Choose another output folder."
                ) from error
        others = sorted(path.name for path in self.folder.iterdir() if path.name != WORK)
        if others and not overwrite:
            raise PackprepError(
                f"{self.folder} is not empty (it holds {others[0]}). Choose a new or empty "
                "folder, or pass --overwrite to build beside those files."
            )
        return None

    def publish(self, manifest: Manifest, files: list[Path], old: Manifest | None) -> None:
        ours = _names(old) if old else set()
        for name in sorted(_names(manifest) - ours):
            if os.path.lexists(self.folder / name):
                raise PackprepError(
                    f"{self.folder / name} was not written by packprep, and will not be replaced. "
                    "Move it away and run the same command again."
                )
        staged = self.work / _STAGED
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        names = [file.name for file in (*manifest.shards, *manifest.files)]
        for file, name in zip(files, names, strict=True):
            _link(file, staged / name)
            if old:  # The old copy must outlast a power cut until the new one is on disk.
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
        (staged / "draft").write_text(manifest.to_json())
        (staged / "draft").rename(staged / MANIFEST)
        self.finish_publishing()

    def finish_publishing(self) -> None:
        """Moves a complete staged dataset into place. Safe to repeat after a crash at any point."""
        staged, replaced = self.work / _STAGED, self.work / _REPLACED
        if not (staged / MANIFEST).exists():
            return
        if (self.folder / MANIFEST).exists():
            (self.folder / MANIFEST).rename(replaced)
        if replaced.exists():
            for name in _names(read_manifest_file(replaced)):
                (self.folder / name).unlink(missing_ok=True)
            replaced.unlink()
        for path in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):
            path.rename(self.folder / path.name)


@contextmanager
def claim_output(folder: Path) -> Iterator[Output]:
    if folder.exists() and not folder.is_dir():
        raise PackprepError(f"{folder} is a file. The output must be a folder.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    output = Output(folder)
    with _locked(folder):
        resumed = output.work.exists()
        output.work.mkdir(exist_ok=True)
        for draft in output.work.glob("draft-*"):
            shutil.rmtree(draft, ignore_errors=True)
        output.finish_publishing()
        try:
            yield output
        except BaseException:
            # A mistake that is found early leaves no trace.
            if not resumed and not (output.resumable and any(output.work.iterdir())):
                shutil.rmtree(output.work, ignore_errors=True)
                with suppress(OSError):
                    for path in created:
                        path.rmdir()
            raise
        shutil.rmtree(output.work)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PackprepError(
                f"Another build is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks, and must still be usable.
        yield
    finally:
        os.close(descriptor)


def _names(manifest: Manifest) -> set[str]:
    return {file.name for file in (*manifest.shards, *manifest.files)}


def _link(file: Path, target: Path) -> None:
    # Not a move: a task's folder must stay whole for as long as its receipt exists.
    try:
        target.hardlink_to(file)
    except OSError:
        shutil.copyfile(file, target)

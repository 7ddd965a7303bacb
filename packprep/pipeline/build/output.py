"""The output folder: claiming it, keeping working files in it, and publishing into it."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import (
    DOCUMENTS,
    MANIFEST,
    ROW_COUNTS,
    TOKENIZER,
    WORK,
    Manifest,
    read_manifest_file,
)
from packprep.pipeline.runtime.locks import LEASE, locked
from packprep.pipeline.runtime.tasks import DRAFT, RECEIPT
from packprep.storage.paths import Location, Url, write_whole

# Once this exists the new dataset is complete, and any later run finishes moving it into place.
_JOURNAL = "publish.json"
# Names the build that has begun to delete the tokens of encoded chunks.
_SPENDING = "spending"
_SHARD = re.compile(r"shard-\d+\.arrow")


class Output:
    def __init__(self, folder: Location, require_claim: Callable[[], None]) -> None:
        self.folder, self._require_claim = folder, require_claim
        # Workers may have another current directory.
        self.work = (folder if isinstance(folder, Url) else folder.absolute()) / WORK
        # Whether the working files are worth keeping for the next run if this one fails.
        self.resumable = True

    def existing(self, overwrite: bool) -> Manifest | None:
        """The finished dataset that is there, if any. Refuses a folder that holds anything else."""
        others = sorted(path.name for path in self.folder.iterdir() if path.name != WORK)
        old = None
        if MANIFEST in others:
            try:
                old = read_manifest_file(self.folder / MANIFEST)
            except PackprepError as error:
                raise PackprepError(
                    f"{self.folder} holds a {MANIFEST} that this packprep cannot read, so it "
                    "will not be replaced. Choose another output folder."
                ) from error
        if others and not (old or overwrite):
            raise PackprepError(
                f"{self.folder} is not empty (it holds {others[0]}). Choose a new or empty "
                "folder, or pass --overwrite to build beside those files."
            )
        if overwrite:
            self._require_free(others, old)
        return old

    def _require_free(self, present: list[str], old: Manifest | None) -> None:
        for name in sorted(set(present).difference(_names(old) if old else ())):
            if name in (DOCUMENTS, ROW_COUNTS, TOKENIZER) or _SHARD.fullmatch(name):
                raise PackprepError(
                    f"{self.folder / name} is in no packprep manifest, so it will not be replaced. "
                    "Move it away, or choose another output folder."
                )

    def forget_spent_work(self, build: str) -> None:
        """Another build cannot use chunks whose receipts have outlived their tokens."""
        marker = self.work / _SPENDING
        if marker.is_file() and marker.read_bytes() != build.encode():
            self.clear_work(lambda name: name.startswith(("encode-", "plan-", "scatter-")))
            marker.unlink()

    def begin_spending(self, build: str) -> None:
        write_whole(self.work / _SPENDING, build.encode())

    def publish(self, manifest: Manifest, files: list[str], old: Manifest | None) -> None:
        """`files` says where the manifest's shards and files lie among the working files."""
        ours, names = set(_names(old) if old else ()), _names(manifest)
        self._require_free([path.name for path in self.folder.iterdir()], old)
        for file in files if old and isinstance(self.work, Path) else ():
            # The old dataset must outlast a power cut until the new one is on disk.
            with (self.work / file).open("rb") as opened:
                os.fsync(opened.fileno())
        journal = {
            "manifest": manifest.to_json(),
            "moves": dict(zip(names, files, strict=True)),
            "obsolete": sorted(ours.difference(names)),
        }
        self._require_claim()
        write_whole(self.work / _JOURNAL, json.dumps(journal).encode())
        self.finish_publishing(replay=False)

    def finish_publishing(self, replay: bool = True) -> None:
        """Safe to repeat after a crash at any point."""
        if not (self.work / _JOURNAL).is_file():
            return
        journal = json.loads((self.work / _JOURNAL).read_bytes())
        # Before anything is removed, since it is the only step that needs space.
        write_whole(self.work / MANIFEST, journal["manifest"].encode())
        for name in (MANIFEST, *journal["obsolete"]):
            (self.folder / name).unlink(missing_ok=True)
        # In a replay, a file that is gone has been moved already.
        moves = {
            n: f for n, f in journal["moves"].items() if not replay or (self.work / f).is_file()
        }
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(self._move, moves.values(), moves))
        self._move(MANIFEST, MANIFEST)
        self.clear_work(lambda name: name != _JOURNAL)
        (self.work / _JOURNAL).unlink()

    def _move(self, file: str, name: str) -> None:
        source, target = self.work / file, self.folder / name
        if isinstance(source, Url):
            source.copy_to(Url(str(target)))
            source.unlink()
        else:
            source.replace(str(target))

    def clear_work(self, chosen: Callable[[str], bool] = lambda name: True) -> None:
        entries = [e for e in self.work.iterdir() if e.name != LEASE and chosen(e.name)]
        if isinstance(self.work, Url):
            prefix, names = len(str(self.work)) + 1, {entry.name for entry in entries}
            doomed = [f for f in self.work.files() if str(f)[prefix:].split("/")[0] in names]
            # Receipts first, so that none vouches for files that are gone.
            Url.unlink_all([file for file in doomed if file.name == RECEIPT])
            Url.unlink_all([file for file in doomed if file.name != RECEIPT])
            return
        for entry in map(Path, map(str, entries)):
            # Renamed first: neither a crash nor a task that still runs may leave half a folder.
            with suppress(FileNotFoundError):
                doomed_path = entry.rename(entry.with_name(DRAFT + secrets.token_hex(8)))
                if doomed_path.is_dir():
                    shutil.rmtree(doomed_path, ignore_errors=True)
                else:
                    doomed_path.unlink()


@contextmanager
def claim_output(folder: Location) -> Iterator[Output]:
    if folder.is_file():
        raise PackprepError(f"{folder} is a file. The output must be a folder.")
    created: list[Path] = []
    if isinstance(folder, Path):
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder) as require_claim:
        output = Output(folder, require_claim)
        if isinstance(output.work, Path):
            output.work.mkdir(exist_ok=True)
        output.clear_work(lambda name: name.startswith(DRAFT))
        output.finish_publishing()
        resumed = _has_work(output)
        try:
            yield output
        except BaseException:
            # A mistake that is found early leaves no trace.
            with suppress(OSError, PackprepError):
                if not resumed and not (output.resumable and _has_work(output)):
                    require_claim()
                    _remove_work(output)
                    for path in created:
                        path.rmdir()
            raise
        _remove_work(output)


def _has_work(output: Output) -> bool:
    return any(entry.name.startswith(("encode-", _JOURNAL)) for entry in output.work.iterdir())


def _remove_work(output: Output) -> None:
    output.clear_work()
    if isinstance(output.work, Path):
        shutil.rmtree(output.work, ignore_errors=True)


def _names(manifest: Manifest) -> list[str]:
    return [file.name for file in (*manifest.shards, *manifest.files)]

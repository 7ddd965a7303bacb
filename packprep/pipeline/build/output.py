"""The output folder: claiming it, keeping working files in it, and publishing into it."""

import json
import os
import re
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
from packprep.pipeline.runtime.work import DRAFTS, ENCODE, PACK, WRITE, clear, make_folder, names_in
from packprep.storage.paths import Location, Url, move, write_whole

# Once this exists the new dataset is complete, and any later run finishes moving it into place.
_JOURNAL = "publish.json"
# Names the build that has begun to delete encoded chunks' tokens as it writes shards.
_DELETER = "deleting"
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
        for name in sorted(set(present) - _names(old)):
            if name in (DOCUMENTS, ROW_COUNTS, TOKENIZER) or _SHARD.fullmatch(name):
                raise PackprepError(
                    f"{self.folder / name} is in no packprep manifest, so it will not be replaced. "
                    "Move it away, or choose another output folder."
                )

    def discard_work_used_up_by_others(self, build: str) -> None:
        """Only the build that deleted a chunk's tokens has the shards that they went into."""
        marker = self.work / _DELETER
        if marker.is_file() and marker.read_bytes() != build.encode():
            clear(self.work, ENCODE, PACK, WRITE)
            marker.unlink()

    def mark_work_as_being_used_up(self, build: str) -> None:
        write_whole(self.work / _DELETER, build.encode())

    def publish(self, manifest: Manifest, places: dict[str, str], old: Manifest | None) -> None:
        """`places` says where the manifest's shards and files lie among the working files."""
        self._require_free([path.name for path in self.folder.iterdir()], old)
        for file in places.values() if old and isinstance(self.work, Path) else ():
            # The old dataset must outlast a power cut until the new one is on disk.
            with (self.work / file).open("rb") as opened:
                os.fsync(opened.fileno())
        journal = {
            "manifest": manifest.to_json(),
            "moves": places,
            "obsolete": sorted(_names(old).difference(places)),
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
        self.clear_work()
        (self.work / _JOURNAL).unlink()

    def _move(self, file: str, name: str) -> None:
        move(self.work / file, self.folder / name)

    def clear_work(self) -> None:
        clear(self.work, *names_in(self.work) - {LEASE, _JOURNAL})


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
        clear(make_folder(output.work), DRAFTS)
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
    return bool(names_in(output.work / ENCODE)) or _JOURNAL in names_in(output.work)


def _remove_work(output: Output) -> None:
    (output.work / _JOURNAL).unlink(missing_ok=True)
    output.clear_work()
    if isinstance(output.work, Path):
        shutil.rmtree(output.work, ignore_errors=True)


def _names(manifest: Manifest | None) -> set[str]:
    return {file.name for file in (*manifest.shards, *manifest.files)} if manifest else set()

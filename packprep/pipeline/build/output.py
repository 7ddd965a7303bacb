"""The output folder: what in it may be replaced, and publishing into it.

Only what packprep made is ever deleted: working files, which it knows by name, and the old
dataset's files, which it knows from their manifest.
"""

import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import (
    DOCUMENTS,
    MANIFEST,
    ROW_COUNTS,
    TOKENIZER,
    Manifest,
    read_manifest_file,
)
from packprep.pipeline.inputs.listing import real
from packprep.pipeline.runtime.work import (
    ENCODE,
    FOLDERS,
    PACK,
    READY,
    WRITE,
    clear,
    make_folder,
    names_in,
)
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, copy, move, on_disk, write_whole

# Once this exists the new dataset is complete, and any later run finishes moving it into place.
_JOURNAL = "publish.json"
# Names the build that has begun to delete encoded chunks' tokens as it writes shards.
_DELETER = "deleting"
_WORKING_FILES = {*FOLDERS, _DELETER, MANIFEST, ROW_COUNTS, TOKENIZER}
# What `write_whole` leaves if it is killed, and what the first release called its working files
_LEFTOVER = re.compile(r"draft-.+|[a-z]+-[0-9a-f]{32}\b.*|spending")
_SHARD = re.compile(r"shard-\d+\.arrow")
_THREADS = 16


@dataclass
class Output:
    folder: Location
    # OUT/.packprep-work. Files are published from here.
    own: Location
    # Where the stages work: the same, or a folder in --work-dir.
    work: Location
    require_claim: Callable[[], None]
    # Whether the working files are worth keeping for the next run if this one fails.
    resumable: bool = True

    def existing(self, overwrite: bool) -> Manifest | None:
        """The finished dataset that is there, if any. Refuses a folder that holds anything else."""
        # --work-dir may lie in the output.
        inside = real(self.work).removeprefix(f"{real(self.folder)}/").partition("/")[0]
        others = sorted(names_in(self.folder) - {self.own.name, inside})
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
            self._require_replaceable(old)
        return old

    def _require_replaceable(self, old: Manifest | None) -> None:
        """Shards are not read for this: they are many, and one that differs is only damaged."""
        present = names_in(self.folder)
        for name in sorted(present - _names(old)):
            if name in (DOCUMENTS, ROW_COUNTS, TOKENIZER) or _SHARD.fullmatch(name):
                raise PackprepError(
                    f"{self.folder / name} is in no packprep manifest, so it will not be replaced. "
                    "Move it away, or choose another output folder."
                )
        for file in old.files if old else ():
            if file.name in present:
                self._require_unchanged(file)

    def _require_unchanged(self, file: FileInfo) -> None:
        with on_disk(self.folder, file.name) as local:
            if describe_file(local / file.name).checksum != file.checksum:
                raise PackprepError(
                    f"{self.folder / file.name} has changed since it was built, so it will not be "
                    "replaced. Move it away and pass --overwrite, or choose another output folder."
                )

    def require_whole(self, old: Manifest) -> None:
        for file in (*old.shards, *old.files):
            path = self.folder / file.name
            if not path.is_file() or path.stat().st_size != file.bytes:
                self._require_replaceable(old)  # Or this advice would fail.
                raise PackprepError(f"{path} is missing or cut. Pass --overwrite to build again.")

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
        if self.work != self.own:
            places = self._bring_over(places)
        self._require_replaceable(old)
        for file in places.values() if old and isinstance(self.own, Path) else ():
            # The old dataset must outlast a power cut until the new one is on disk.
            with (self.own / file).open("rb") as opened:
                os.fsync(opened.fileno())
        journal = {
            "manifest": manifest.to_json(),
            "moves": places,
            "obsolete": sorted(_names(old).difference(places)),
        }
        self.require_claim()
        write_whole(self.own / _JOURNAL, json.dumps(journal).encode())
        self.finish_publishing(replay=False)

    def _bring_over(self, places: dict[str, str]) -> dict[str, str]:
        """Copies, so that a build that is stopped here still finds the files of its tasks."""
        ready = make_folder(self.own / READY)
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(lambda name: copy(self.work / places[name], ready / name), places))
        return {name: f"{READY}/{name}" for name in places}

    def finish_publishing(self, replay: bool = True) -> None:
        """Safe to repeat after a crash at any point."""
        if not (self.own / _JOURNAL).is_file():
            return
        journal = json.loads((self.own / _JOURNAL).read_bytes())
        # Before anything is removed, since it is the only step that needs space.
        write_whole(self.own / MANIFEST, journal["manifest"].encode())
        for name in (MANIFEST, *journal["obsolete"]):
            (self.folder / name).unlink(missing_ok=True)
        # In a replay, a file that is gone has been moved already.
        moves = {
            n: f for n, f in journal["moves"].items() if not replay or (self.own / f).is_file()
        }
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(self._move, moves.values(), moves))
        self._move(MANIFEST, MANIFEST)
        self.clear_work()
        (self.own / _JOURNAL).unlink()

    def _move(self, file: str, name: str) -> None:
        move(self.own / file, self.folder / name)

    def has_work(self) -> bool:
        encoded = any(names_in(folder / ENCODE) for folder in {self.own, self.work})
        return encoded or _JOURNAL in names_in(self.own)

    def clear_work(self) -> None:
        for folder in {self.own, self.work}:
            made = (n for n in names_in(folder) if n in _WORKING_FILES or _LEFTOVER.fullmatch(n))
            clear(folder, *made)


def _names(manifest: Manifest | None) -> set[str]:
    return {file.name for file in (*manifest.shards, *manifest.files)} if manifest else set()

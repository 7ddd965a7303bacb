"""The output folder: what in it may be replaced, and publishing into it.

Only what packprep made is ever deleted: working files, which it knows by name, and the old
dataset's files, which it knows from their manifest. Datasets go by their folder within the output:
"" and perhaps "validation".
"""

import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packprep.errors import PackprepError
from packprep.formats.manifest import (
    CHECKSUMS,
    DOCUMENTS,
    MANIFEST,
    ROW_COUNTS,
    TOKENIZER,
    VALIDATION,
    Manifest,
    read_manifest_file,
)
from packprep.pipeline.inputs.listing import real
from packprep.pipeline.runtime.seals import is_intact
from packprep.pipeline.runtime.work import (
    ENCODE,
    FOLDERS,
    INPUT,
    PACK,
    READY,
    SIFT,
    WRITE,
    clear,
    make_folder,
    names_in,
)
from packprep.storage.checksum import FileInfo, checksum_of_file
from packprep.storage.paths import Location, copy, move, on_disk, sync, write_whole

# Once this exists the new dataset is complete, and any later run finishes moving it into place.
_JOURNAL = "publish.json"
# Names the build that has begun to delete encoded chunks' tokens as it writes shards.
_DELETER = "deleting"
_HELD_OUT = "validation.json"
_WORKING_FILES = {*FOLDERS, _DELETER, _HELD_OUT, MANIFEST, ROW_COUNTS, TOKENIZER}
# What `write_whole` leaves if it is killed, and what the first release called its working files
_LEFTOVER = re.compile(r"draft-.+|[a-z]+-[0-9a-f]{32}\b.*|spending")
# No one edits these, so one that differs from its manifest is only damaged.
_BINARY = re.compile(rf"shard-\d+\.arrow|images-\d+\.(bin|npy)|{re.escape(CHECKSUMS)}")
_THREADS = 16


class Finished(NamedTuple):
    manifest: Manifest
    # Where the manifest's shards and files lie among the working files
    places: dict[str, str]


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

    def existing(self, overwrite: bool, validation: bool) -> dict[str, Manifest]:
        """The finished datasets that are there. Refuses a folder that holds anything else."""
        # --work-dir may lie in the output.
        inside = real(self.work).removeprefix(f"{real(self.folder)}/").partition("/")[0]
        others = sorted(names_in(self.folder) - {self.own.name, inside})
        old = {"": self._read_old("")} if MANIFEST in others else {}
        if others and not (old or overwrite):
            raise PackprepError(
                f"{self.folder} is not empty (it holds {others[0]}). Choose a new or empty "
                "folder, or pass --overwrite to build beside those files."
            )
        # An old one must go even if none is asked for, since its documents will now be trained.
        if validation or (old and old[""].stats.held_out):
            if self._at(VALIDATION).is_file():
                raise PackprepError(f"{self._at(VALIDATION)} is a file. Move it away.")
            if self._at(VALIDATION, MANIFEST).is_file():
                old[VALIDATION] = self._read_old(VALIDATION)
        for name in {"", *old, *[VALIDATION] * validation} if overwrite else ():
            self._require_replaceable(name, old.get(name))
        return old

    def _at(self, *names: str) -> Location:
        return self.folder / path if (path := _joined(*names)) else self.folder

    def _read_old(self, name: str) -> Manifest:
        try:
            return read_manifest_file(self._at(name, MANIFEST))
        except PackprepError as error:
            raise PackprepError(
                f"{self._at(name)} holds a {MANIFEST} that this packprep cannot read, so it "
                "will not be replaced. Choose another output folder."
            ) from error

    def _require_replaceable(self, dataset: str, old: Manifest | None) -> None:
        folder = self._at(dataset)
        present = names_in(folder)
        for name in sorted(present - _names(old)):
            if name in (DOCUMENTS, ROW_COUNTS, TOKENIZER) or _BINARY.fullmatch(name):
                raise PackprepError(
                    f"{folder / name} is in no packprep manifest, so it will not be replaced. "
                    "Move it away, or choose another output folder."
                )
        for file in old.files if old else ():
            if file.name in present and not _BINARY.fullmatch(file.name):
                _require_unchanged(folder, file)

    def require_whole(self, old: dict[str, Manifest]) -> None:
        if old[""].stats.held_out and VALIDATION not in old:
            raise _missing(self._at(VALIDATION, MANIFEST))
        for name, manifest in old.items():
            for file in (*manifest.shards, *manifest.files):
                path = self._at(name, file.name)
                if not path.is_file() or path.stat().st_size != file.bytes:
                    self._require_replaceable(name, manifest)  # Or the advice would fail.
                    raise _missing(path)

    def discard_work_used_up_by_others(self, build: str) -> None:
        """Only the build that deleted a chunk's tokens has the shards that they went into."""
        marker = self.work / _DELETER
        if marker.is_file() and marker.read_bytes() != build.encode():
            clear(self.work, ENCODE, SIFT, PACK, WRITE)
            marker.unlink()

    def discard_damaged_work(self) -> None:
        """A task whose files a power cut has damaged runs again."""
        if not isinstance(self.work, Path):
            return
        stages, used_up = (INPUT, ENCODE, SIFT, PACK, WRITE), (self.work / _DELETER).exists()
        folders = [p for stage in stages for p in self.work.glob(f"{stage}/*") if p.is_dir()]
        with ThreadPoolExecutor(_THREADS) as threads:
            verdicts = list(threads.map(partial(is_intact, allow_missing=used_up), folders))
        if used_up and not all(verdicts):  # What the task would read again may be gone.
            clear(self.work, *stages, _DELETER)
            return
        for folder, intact in zip(folders, verdicts, strict=True):
            if not intact:
                shutil.rmtree(folder)

    def mark_work_as_being_used_up(self, build: str) -> None:
        write_whole(self.work / _DELETER, build.encode())

    def publish(self, new: dict[str, Finished], old: dict[str, Manifest]) -> None:
        places = {_joined(name, f): at for name in new for f, at in new[name].places.items()}
        if self.work != self.own:
            places = self._bring_over(places)
        for name in new | old:
            self._require_replaceable(name, old.get(name))
        # After a power cut, neither the journal nor a manifest may name a file that was lost.
        folders = {str(parent) for file in places.values() for parent in Path(file).parents}
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(sync, [self.own / name for name in (*places.values(), *folders)]))
        present = {_joined(name, file) for name in old for file in _names(old[name])}
        journal = {
            "manifest": new[""].manifest.to_json(),
            VALIDATION: new[VALIDATION].manifest.to_json() if VALIDATION in new else None,
            "moves": places,
            "obsolete": [_joined(name, MANIFEST) for name in old if name]
            + sorted(present.difference(places)),
        }
        self.require_claim()
        write_whole(self.own / _JOURNAL, json.dumps(journal).encode(), durable=True)
        self.finish_publishing(replay=False)

    def _bring_over(self, places: dict[str, str]) -> dict[str, str]:
        """Copies, so that a build that is stopped here still finds the files of its tasks."""
        make_folder(self.own / READY)
        ready = {name: f"{READY}/{name.replace('/', '-')}" for name in places}
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(lambda n: copy(self.work / places[n], self.own / ready[n]), places))
        return ready

    def finish_publishing(self, replay: bool = True) -> None:
        """Safe to repeat after a crash at any point."""
        if not (self.own / _JOURNAL).is_file():
            return
        journal = json.loads((self.own / _JOURNAL).read_bytes())
        # Before anything is removed, since these are the only steps that need space.
        write_whole(self.own / MANIFEST, journal["manifest"].encode(), durable=True)
        if held_out := journal.get(VALIDATION):
            write_whole(self.own / _HELD_OUT, held_out.encode(), durable=True)
            make_folder(self._at(VALIDATION))
        for name in (MANIFEST, *journal["obsolete"]):
            (self.folder / name).unlink(missing_ok=True)
        # In a replay, a file that is gone has been moved already.
        moves = {
            n: f for n, f in journal["moves"].items() if not replay or (self.own / f).is_file()
        }
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(self._move, moves.values(), moves))
        if held_out:
            self._move_manifest(_HELD_OUT, VALIDATION)
        elif _joined(VALIDATION, MANIFEST) in journal["obsolete"]:
            _remove_if_empty(self._at(VALIDATION))
        self._move_manifest(MANIFEST, "")
        self.clear_work()
        (self.own / _JOURNAL).unlink()

    def _move(self, file: str, name: str) -> None:
        move(self.own / file, self.folder / name)

    def _move_manifest(self, file: str, dataset: str) -> None:
        """It reaches the disk after the names of the other files, and before the journal goes."""
        sync(self._at(dataset))
        self._move(file, _joined(dataset, MANIFEST))
        sync(self._at(dataset))

    def has_work(self) -> bool:
        encoded = any(names_in(folder / ENCODE) for folder in {self.own, self.work})
        return encoded or _JOURNAL in names_in(self.own)

    def clear_work(self) -> None:
        for folder in {self.own, self.work}:
            made = (n for n in names_in(folder) if n in _WORKING_FILES or _LEFTOVER.fullmatch(n))
            clear(folder, *made)


def _names(manifest: Manifest | None) -> set[str]:
    return {file.name for file in (*manifest.shards, *manifest.files)} if manifest else set()


def _joined(*names: str) -> str:
    return "/".join(filter(None, names))


def _require_unchanged(folder: Location, file: FileInfo) -> None:
    with on_disk(folder, file.name) as local:
        if checksum_of_file(local / file.name) != file.checksum:
            raise PackprepError(
                f"{folder / file.name} has changed since it was built, so it will not be "
                "replaced. Move it away and pass --overwrite, or choose another output folder."
            )


def _missing(path: Location) -> PackprepError:
    return PackprepError(f"{path} is missing or cut. Pass --overwrite to build again.")


def _remove_if_empty(folder: Location) -> None:
    with suppress(OSError):
        folder.rmdir() if isinstance(folder, Path) else folder.remove_empty_folders()

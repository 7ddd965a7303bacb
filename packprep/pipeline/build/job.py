"""One build from start to finish: check the request, run the stages, publish."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import Manifest
from packprep.pipeline.accounting.notices import notices
from packprep.pipeline.build.output import Output, claim_output
from packprep.pipeline.inputs import (
    Found,
    Source,
    changed_input,
    dataset_kind,
    find_inputs,
    inspect_inputs,
    make_chunks,
)
from packprep.pipeline.options import Options, Settings
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.runtime.cluster import Cluster
from packprep.pipeline.runtime.pool import Pool, default_workers
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.runtime.tasks import Executor, WorkerDied, fingerprint
from packprep.pipeline.stages.assembly import Assembly, Written
from packprep.pipeline.stages.encode import Encode
from packprep.pipeline.stages.encoding import encode_all
from packprep.pipeline.stages.preparation import Prepared, prepare
from packprep.storage.paths import Location, StorageError, write_whole
from packprep.version import __version__

# Less input than this is quicker to encode again than to explain a leftover folder for.
_WORTH_RESUMING = 1 << 30


@dataclass(frozen=True)
class Job:
    inputs: Sequence[Any]
    output: Location
    options: Options
    settings: Settings
    sizes: Sizes = field(default_factory=Sizes)
    observer: Observer = field(default_factory=Observer)

    def run(self) -> Manifest:
        try:
            found = find_inputs(self.inputs, self.output, self.options, self.observer)
            with claim_output(self.output) as output:
                manifest = self._build(found, output)
        except OSError as error:
            raise PackprepError(
                f"{error.filename or self.output}: {error.strerror or error}. "
                "Mend that and run the same command again; finished work is kept."
            ) from error
        for notice in notices(manifest.stats, self.options):
            self.observer.warn(notice)
        return manifest

    def _executor(self, input_bytes: int) -> Pool | Cluster:
        if self.settings.scheduler is not None:
            return Cluster(self.settings.scheduler, self.observer)
        chunks = -(-input_bytes // self.sizes.chunk_bytes(input_bytes))
        # One chunk is not worth a worker.
        workers = min(self.settings.workers or default_workers(), chunks) if chunks > 1 else 0
        return Pool(workers, preload=[Encode.__module__])

    def _build(self, found: list[Found], output: Output) -> Manifest:
        old = output.existing(self.settings.overwrite)
        # The workers start up while the inputs are inspected and the tokenizer is fetched.
        with self._executor(sum(item.bytes for item in found)) as executor:
            sources = inspect_inputs(found, self.options, output.work, self.observer)
            kind = dataset_kind(sources)
            prepared = prepare(
                sources,
                self.options,
                self.settings,
            )
            request = self._request(kind, sources, prepared)
            if old and not self.settings.overwrite:
                self._require_same(old, request)
                return old
            try:
                written = self._run_stages(found, sources, prepared, request, output, executor)
            except PackprepError as error:
                large = sum(source.bytes for source in sources) >= _WORTH_RESUMING
                output.resumable = large or isinstance(error, WorkerDied | StorageError)
                raise
        manifest = Manifest(
            **request, shards=written.shards, files=written.files, stats=written.stats
        )
        output.publish(manifest, written.paths, old)
        return manifest

    def _run_stages(
        self,
        found: list[Found],
        sources: list[Source],
        prepared: Prepared,
        request: dict[str, Any],
        output: Output,
        executor: Executor,
    ) -> Written:
        recipe, work = prepared.recipe, output.work
        build = fingerprint([sources, recipe, self.sizes])
        output.forget_spent_work(build)
        if prepared.remark:
            self.observer.note(prepared.remark)
        if prepared.tokenizer_json:
            write_whole(work / recipe.tokenizer_file, prepared.tokenizer_json)
        chunk_bytes = self.sizes.chunk_bytes(sum(source.bytes for source in sources))
        chunks = make_chunks(sources, chunk_bytes, work, self.observer)
        encoded = encode_all(chunks, recipe, work, executor, self.observer)
        if path := changed_input(found):
            output.clear_work()  # Its chunks are filed under a checksum that they may not match.
            raise PackprepError(f"{path} changed during the build. Run again once it is complete.")
        for number, entry in enumerate(request["inputs"]):
            entry["records"] = encoded.records[number]
        for manifest in prepared.earlier:
            encoded.ledger.notes.update(manifest.stats["notes"])

        labelled = request["labelled"]
        output.begin_spending(build)
        # Copies of input. Their indexes go first, so that none lists pieces that are gone.
        output.clear_work(lambda name: name.startswith("input-") and name.endswith(".json"))
        output.clear_work(lambda name: name.startswith("input-"))
        return Assembly(
            encoded=encoded,
            recipe=recipe,
            labelled=labelled,
            sides=2 if request["kind"] == "preference" and not labelled else 1,
            work=work,
            executor=executor,
            sizes=self.sizes,
            observer=self.observer,
        ).run()

    def _request(self, kind: str, sources: list[Source], prepared: Prepared) -> dict[str, Any]:
        """The manifest's entries that say what was asked for."""
        return {
            "packprep_version": __version__,
            "kind": kind,
            "labelled": any(source.shape and source.shape.labelled for source in sources),
            "options": self.options.to_json(),
            "tokenizer": prepared.recipe.tokenizer,
            "template": prepared.template,
            "inputs": [
                {"path": s.path, "format": s.format, "shape": s.shape and s.shape.name}
                | {"bytes": s.bytes, "checksum": s.checksum}
                for s in sources
            ],
        }

    def _require_same(self, old: Manifest, request: dict[str, Any]) -> None:
        files = [{k: v for k, v in entry.items() if k != "records"} for entry in old.inputs]
        stored = {name: getattr(old, name) for name in request} | {"inputs": files}
        # Compared as JSON, since 0 == False, and a template may tell them apart.
        differing = (n for n in request if fingerprint(request[n]) != fingerprint(stored[n]))
        if changed := [name.replace("_", " ") for name in differing]:
            raise PackprepError(
                f"{self.output} already holds a dataset, which differs in its "
                f"{' and '.join(changed)}. Pass --overwrite to replace it, or use another folder."
            )
        for file in (*old.shards, *old.files):
            path = self.output / file.name
            if not path.is_file() or path.stat().st_size != file.bytes:
                raise PackprepError(f"{path} is missing or cut. Pass --overwrite to build again.")
        self.observer.note(f"{self.output} is already up to date. Nothing to do.")

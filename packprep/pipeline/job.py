"""One build from start to finish: check the request, run the stages, publish."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from packprep import __version__
from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import Manifest
from packprep.pipeline.driver import Driver
from packprep.pipeline.inputs import (
    Found,
    Source,
    changed_input,
    dataset_kind,
    find_inputs,
    inspect_inputs,
    make_chunks,
)
from packprep.pipeline.notices import notices
from packprep.pipeline.observer import Observer
from packprep.pipeline.options import Options, check_choice, check_number
from packprep.pipeline.output import Output, claim_output
from packprep.pipeline.pool import Pool, WorkerDied, default_workers
from packprep.pipeline.recipe import Recipe
from packprep.pipeline.sizes import Sizes
from packprep.pipeline.tokenizing.spec import TokenizerSpec, load_spec, read_template

# Less input than this is quicker to encode again than to explain a leftover folder for.
_WORTH_RESUMING = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Job:
    inputs: Sequence[str]
    output: Path
    tokenizer: str
    options: Options
    eos_token: str | None = None
    chat_template: Path | None = None
    engine: str = "auto"
    workers: int | None = None
    scheduler: Any = None
    overwrite: bool = False
    sizes: Sizes = field(default_factory=Sizes)
    observer: Observer = field(default_factory=Observer)

    def run(self) -> Manifest:
        check_choice("engine", self.engine)
        if self.workers is not None:
            check_number("workers", self.workers, 1, 4096)
        try:
            found = find_inputs(self.inputs, self.output, self.options, self.observer)
            with claim_output(self.output) as output:
                manifest = self._build(found, output)
        except OSError as error:
            raise PackprepError(
                f"{error.filename or self.output}: {error.strerror or error}. "
                "Mend that and run the same command again; finished work is kept."
            ) from error
        for notice in notices(manifest.stats, self.options.special_tokens):
            self.observer.warn(notice)
        return manifest

    def _build(self, found: list[Found], output: Output) -> Manifest:
        old = output.existing(self.overwrite)
        total = sum(item.bytes for item in found)
        chunk_bytes = self.sizes.chunk_bytes(total)
        workers = min(self.workers or default_workers(), -(-total // chunk_bytes))
        # The workers start up while the tokenizer is fetched. One chunk is not worth a worker.
        with Pool(workers if total > chunk_bytes else 0) as pool:
            sources = inspect_inputs(found, self.options, output.work, self.observer)
            kind = dataset_kind(sources)
            shapes = [source.shape for source in sources if source.shape]
            spec, recipe = self._recipe(sources)
            request = self._request(kind, sources, recipe)
            if old and not self.overwrite:
                self._require_same(old, request)
                return old
            self._announce(spec, recipe)
            (output.work / recipe.tokenizer_file).write_bytes(spec.json)
            driver = Driver(
                recipe=recipe,
                paired=kind == "preference" and not shapes[0].labelled,
                labelled=shapes[0].labelled,
                masked=kind != "text",
                work=output.work,
                pool=pool,
                sizes=self.sizes,
                observer=self.observer,
            )
            try:
                encoded = driver.encode(
                    make_chunks(sources, chunk_bytes, output.work, self.observer)
                )
                _require_unchanged(found, output)
                written = driver.write(encoded)
            except PackprepError as error:
                output.resumable = isinstance(error, WorkerDied) or total >= _WORTH_RESUMING
                raise
        for number, entry in enumerate(request["inputs"]):
            entry["records"] = encoded.records[number]
        manifest = Manifest(
            **request, shards=written.shards, files=written.files, stats=written.stats
        )
        output.publish(manifest, written.paths, old)
        return manifest

    def _recipe(self, sources: list[Source]) -> tuple[TokenizerSpec, Recipe]:
        chats = [source for source in sources if source.shape and source.shape.templated]
        spec = load_spec(self.tokenizer, self.eos_token, templates=bool(chats))
        templates = spec.templates
        if self.chat_template:
            templates = {"default": read_template(self.chat_template)}
        if chats and not templates:
            raise UsageError(
                f"{chats[0].path} needs a chat template, and {self.tokenizer} has none. Give an "
                "instruction-tuned model's tokenizer or --chat-template FILE. Records that are "
                "strings, not messages, can be joined without one by --kind completion."
            )
        return spec, Recipe(
            options=self.options,
            tokenizer=spec.info,
            fast=spec.fast and self.engine == "auto",
            named_tokens=spec.named_tokens,
            templates=templates if chats else {},
        )

    def _request(self, kind: str, sources: list[Source], recipe: Recipe) -> dict[str, Any]:
        """The manifest's entries that say what was asked for."""
        template = None
        if recipe.templates:
            text = json.dumps([recipe.templates, recipe.named_tokens], sort_keys=True)
            template = {"hash": f"xxh3_128:{xxhash.xxh3_128_hexdigest(text.encode())}"}
        return {
            "packprep_version": __version__,
            "kind": kind,
            "options": json.loads(json.dumps(asdict(self.options), sort_keys=True)),
            "tokenizer": recipe.tokenizer,
            "template": template,
            "inputs": [
                {"path": s.path, "format": s.format, "shape": s.shape and s.shape.name}
                | {"bytes": s.bytes, "checksum": s.checksum}
                for s in sources
            ],
        }

    def _require_same(self, old: Manifest, request: dict[str, Any]) -> None:
        inputs = [{k: v for k, v in entry.items() if k != "records"} for entry in old.inputs]
        stored = {name: getattr(old, name) for name in request} | {"inputs": inputs}
        if changed := [name.replace("_", " ") for name in request if request[name] != stored[name]]:
            raise PackprepError(
                f"{self.output} already holds a dataset, which differs in its "
                f"{' and '.join(changed)}. Pass --overwrite to replace it, or use another folder."
            )
        for file in (*old.shards, *old.files):
            path = self.output / file.name
            if not path.is_file() or path.stat().st_size != file.bytes:
                raise PackprepError(f"{path} is missing or cut. Pass --overwrite to build again.")
        self.observer.note(f"{self.output} is already up to date. Nothing to do.")

    def _announce(self, spec: TokenizerSpec, recipe: Recipe) -> None:
        engine = "fastokens, checked against tokenizers" if recipe.fast else "tokenizers"
        if not spec.fast:
            engine += " (the fast engine is not proved for this tokenizer)"
        eos = spec.named_tokens["eos_token"]
        self.observer.note(f"Engine: {engine}. EOS: {eos} (id {spec.info.eos_id}).")


def _require_unchanged(found: list[Found], output: Output) -> None:
    if path := changed_input(found):
        # Its chunks are filed under a checksum that they may not match.
        shutil.rmtree(output.work)
        output.work.mkdir()
        raise PackprepError(f"{path} changed during the build. Run again once it is complete.")

"""What builds at several lengths and strategies would give, from one pass over the input."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.inputs import Found, Source, dataset_kind, find_inputs, make_chunks
from packprep.pipeline.inputs.examine import Examiner
from packprep.pipeline.inputs.sampling import Pick, Sample, draw
from packprep.pipeline.options import OPTIONS, Options, Settings
from packprep.pipeline.progress.observer import Advance, Observer
from packprep.pipeline.readers import dataset
from packprep.pipeline.runtime.pool import Pool, default_workers
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.runtime.tasks import forget_kept, write_shared
from packprep.pipeline.stages.encode import kind_of
from packprep.pipeline.stages.encoding import Encoded
from packprep.pipeline.stages.grouping import plan_all
from packprep.pipeline.stages.measure import Measure
from packprep.pipeline.stages.preparation import prepare
from packprep.pipeline.stages.recording import RecordFault
from packprep.pipeline.stages.tabulate import WriteDocuments
from packprep.pipeline.tokenizing.engine import EngineMismatch
from packprep.storage.paths import as_location, write_whole


@dataclass(frozen=True, kw_only=True)
class Forecast:
    inputs: Sequence[Any]
    settings: Settings
    # Its length and strategy give way to the next two.
    options: Options
    seq_lens: Sequence[int]
    # If empty, all that suit the records.
    strategies: Sequence[str] = ()
    sample_bytes: float | None = None
    sizes: Sizes = field(default_factory=Sizes)
    observer: Observer = field(default_factory=Observer)

    def run(self) -> dict[str, Any]:
        self._candidates(self.strategies or [self.options.strategy])  # Before any slow work.
        try:
            with tempfile.TemporaryDirectory(prefix="packprep-plan-") as folder:
                return self._run(Path(folder))
        except OSError as error:
            raise PackprepError(
                f"{error.filename or tempfile.gettempdir()}: {error.strerror or error}. "
                "Mend that and run again; TMPDIR says where working files go."
            ) from error

    def _candidates(self, strategies: Sequence[str]) -> list[Options]:
        return [
            replace(self.options, seq_len=seq_len, strategy=strategy)
            for seq_len in dict.fromkeys(self.seq_lens)
            for strategy in dict.fromkeys(strategies)
        ]

    def _run(self, work: Path) -> dict[str, Any]:
        sources = self._examine(find_inputs(self.inputs, work, self.options, self.observer), work)
        labelled = any(source.shape and source.shape.labelled for source in sources)
        sides = 2 if dataset_kind(sources) == "preference" and not labelled else 1
        kinds = {source.number: _kinds(source) for source in sources}
        text = all(own <= {"text"} for own in kinds.values())
        usable = [name for name in OPTIONS["strategy"].choices if text or name != "concat"]
        candidates = self._candidates(self.strategies or usable)
        variants = {_variant(options): options for options in candidates}
        for source in sources:
            for kind in kinds[source.number]:
                for options in variants.values():
                    options.check_kind(kind, source.path)

        prepared = prepare(
            sources,
            next(iter(variants.values())),
            self.settings,
        )
        if prepared.remark:
            self.observer.note(prepared.remark)
        earlier = [manifest.stats["tokens"] for manifest in prepared.earlier]
        if lost := sum(tokens["input"] - tokens["packed"] for tokens in earlier):
            self.observer.warn(
                f"An earlier build lost {lost:,} tokens, which count as lost at every length. "
                "Plan from the original files to see what a longer row would keep."
            )
        if prepared.tokenizer_json:
            write_whole(work / prepared.recipe.tokenizer_file, prepared.tokenizer_json)
        # A pair's two lengths are only in the shards, and so are the masks that decide a cut.
        uncut = sides == 1 and self.options.overflow in (None, "drop", "error")
        built = [source.number for source in sources if source.format == dataset.FORMAT]
        from_table = tuple(number for number in built if uncut or kinds[number] == {"text"})
        sample = draw(sources, self.sample_bytes, self.options.seed) if self.sample_bytes else None
        tasks = [
            Measure(
                parts=tuple(pick.part for pick in picks),
                thinning=tuple(pick.thinning for pick in picks),
                recipe=prepared.recipe,
                first=index == 0,
                variants=tuple(variants.values()),
                from_table=from_table,
            )
            for index, picks in enumerate(self._chunks(sources, sample, work))
        ]
        measured = dict(zip(variants, self._measure(tasks, work, sample), strict=True))
        read = next(iter(measured.values())).docs
        if not read:
            raise PackprepError("The sample holds no record. Give a larger --sample.")
        with self.observer.stage("Packing", len(candidates), "plans") as advance:
            plans = [
                self._pack(options, measured[_variant(options)], sides, work, advance)
                for options in candidates
            ]
        if sample is None:
            return {"sample": None, "plans": plans}
        return {
            "sample": {"share": 1 / sample.scale, "documents": read},
            "plans": [_scaled(plan, sample.scale) for plan in plans],
        }

    def _examine(self, found: list[Found], work: Path) -> list[Source]:
        """Without the checksums of a build, which would read all of every file."""
        examiner = Examiner(self.options, work)
        sources = list(filter(None, map(examiner.examine, found)))
        if not sources:
            raise PackprepError(f"{found[0].path}: only binary data was found. Check the input.")
        if left := len(found) - len(sources):
            self.observer.warn(f"{left:,} binary file(s) were not read.")
        for remark in examiner.remarks.values():
            self.observer.warn(remark)
        return [replace(source, number=number) for number, source in enumerate(sources)]

    def _chunks(self, sources: list[Source], sample: Sample | None, work: Path) -> list[list[Pick]]:
        if sample is None:
            size = self.sizes.chunk_bytes(sum(source.bytes for source in sources))
            return [list(map(Pick, c)) for c in make_chunks(sources, size, work, self.observer)]
        size = self.sizes.chunk_bytes(sum(pick.part.span.bytes for pick in sample.picks))
        chunks: list[list[Pick]] = [[]]
        room = size
        for pick in sample.picks:
            if room <= 0:
                chunks.append([])
                room = size
            chunks[-1].append(pick)
            room -= pick.part.span.bytes
        return chunks

    def _measure(self, tasks: list[Measure], work: Path, sample: Sample | None) -> list[Encoded]:
        """What each variant's encode stage would hand on."""
        measured = [Encoded() for _ in tasks[0].variants]
        workers = min(self.settings.workers or default_workers(), len(tasks))
        try:
            with (
                Pool(workers if len(tasks) > 1 else 0) as pool,
                self.observer.stage("Measuring", sum(t.weight for t in tasks), "bytes") as advance,
            ):
                receipts = pool.map(tasks, work, advance)
                for task in tasks:
                    try:
                        own = next(receipts)["variants"]
                    except RecordFault as fault:
                        if sample:  # The lines before it were not counted.
                            index, _, cause = fault.args
                            where = f"{task.parts[index].source.path}, a sampled record"
                            raise PackprepError(f"{where}: {cause}") from None
                        raise measured[0].error_at(task, fault) from None
                    for number, encoded in enumerate(measured):
                        encoded.add(task, own[number])
                        name = f"{task.name}/{number}"
                        encoded.chunks[-1] = replace(encoded.chunks[-1], name=name)
                        encoded.origins[-1] = replace(encoded.origins[-1], name=name)
        except EngineMismatch as error:
            self.observer.warn(f"The fast engine cannot be used: {error}. Starting again.")
            slow = [replace(task, recipe=replace(task.recipe, family=None)) for task in tasks]
            return self._measure(slow, work, sample)
        finally:
            forget_kept()
        return measured

    def _pack(
        self, options: Options, encoded: Encoded, sides: int, work: Path, advance: Advance
    ) -> dict[str, Any]:
        with Pool(0) as pool:
            plans, planned = plan_all(
                encoded.chunks,
                options,
                sides=sides,
                sizes=self.sizes,
                work=work,
                executor=pool,
                advance=lambda amount: None,
            )
        cuts = [(plan.name, r["cut"]) for plan, r in zip(plans, planned, strict=True) if r["cut"]]
        table = WriteDocuments(origins=write_shared(work, encoded.origins), cuts=tuple(cuts))
        fates: Counter[str] = Counter()
        read = sum(len(batch.lines) for batch in table.rows(work, fates))
        for plan in plans:
            shutil.rmtree(work / plan.name)
        advance(1)

        rows, tokens = sum(receipt["rows"] for receipt in planned), encoded.ledger.tokens
        lost = {name: tokens[name] for name in ("truncated", "dropped")}
        packed = tokens["input"] - sum(lost.values())
        return {
            "seq_len": options.seq_len,
            "strategy": options.strategy,
            "rows": rows,
            "fill": packed / (rows * options.seq_len) if rows else 0.0,
            "documents": {"read": read, "packed": read - fates["dropped"]}
            | {fate: fates[fate] for fate in ("split", "truncated", "dropped")},
            "tokens": {"input": tokens["input"], "packed": packed, **lost},
            "drop_reasons": dict(sorted(encoded.ledger.drop_reasons.items())),
        }


def _variant(options: Options) -> tuple[int, bool]:
    """Equal for two candidates that give the packer the same segments."""
    return options.seq_len, options.strategy == "concat"


def _kinds(source: Source) -> set[str]:
    if source.format != dataset.FORMAT:
        return {kind_of(source.shape)} if source.shape else set()
    from packprep.formats.documents import iter_documents

    groups: Iterator[Any] = iter_documents(as_location(source.location), columns=["kind"])
    return {kind for group in groups for kind in group["kind"].unique().to_pylist()}


def _scaled(plan: dict[str, Any], scale: float) -> dict[str, Any]:
    counts = {
        section: {name: round(count * scale) for name, count in plan[section].items()}
        for section in ("documents", "tokens", "drop_reasons")
    }
    return plan | counts | {"rows": round(plan["rows"] * scale)}

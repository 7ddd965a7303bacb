"""What builds at several lengths and strategies would give, from one pass over the input."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.statistics import DocumentCounts, TokenCounts
from packprep.pipeline.accounting.ledger import document_counts, total_of
from packprep.pipeline.accounting.notices import TOO_LONG, needs_longer_rows, not_found
from packprep.pipeline.accounting.problems import may_stop
from packprep.pipeline.forecast.comparison import Comparison, Outcome, SampleSize
from packprep.pipeline.forecast.margins import estimate_margins
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.inputs.find import find_inputs
from packprep.pipeline.inputs.sampling import draw
from packprep.pipeline.inputs.source import Part, Source
from packprep.pipeline.options import OPTIONS, Options
from packprep.pipeline.readers.dataset import LENGTHS_FORMAT
from packprep.pipeline.runtime.work import PACK, clear
from packprep.pipeline.stages.encode import Encoded, can_count_copies
from packprep.pipeline.stages.pack import pack_all, row_ledger
from packprep.pipeline.stages.run import Request, Run, start_run
from packprep.pipeline.stages.sift import Sifted, sift
from packprep.pipeline.stages.sift.copies import count_copies
from packprep.pipeline.stages.sift.excluded import read_excluded
from packprep.pipeline.stages.stop import Causes
from packprep.pipeline.stages.write import count_fates
from packprep.storage.paths import as_location


@dataclass(frozen=True)
class Forecast:
    # Its length and strategy give way to the next two.
    request: Request
    seq_lens: Sequence[int]
    # If empty, all that suit the records.
    strategies: Sequence[str] = ()
    sample_bytes: float | None = None
    batch_size: int | None = None

    def run(self) -> Comparison:
        request = self.request
        self._candidates(self.strategies or [request.options.strategy])  # Before any slow work.
        work_dir = request.settings.work_dir or Path(tempfile.gettempdir())
        try:
            work_dir.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory("", "packprep-plan-", work_dir.absolute()) as folder:
                found = find_inputs(request.inputs, Path(folder), request.options, request.observer)
                # Checksums would read all of every file.
                with start_run(request, found, Path(folder), checksums=False) as run:
                    return self._compare(run)
        except OSError as error:
            raise PackprepError(
                f"{error.filename or work_dir}: {error.strerror or error}. "
                "Mend that and run again; --work-dir says where working files go."
            ) from error

    def _candidates(self, strategies: Sequence[str]) -> list[Options]:
        return [
            replace(self.request.options, seq_len=seq_len, strategy=strategy)
            for seq_len in dict.fromkeys(self.seq_lens)
            for strategy in dict.fromkeys(strategies)
        ]

    def _compare(self, run: Run) -> Comparison:
        options, observer = self.request.options, self.request.observer
        excluded = read_excluded(self.request.settings.exclude)
        kinds = [_kinds(source) for source in run.sources]
        text = all(own <= {"text"} for own in kinds)
        usable = [name for name in OPTIONS["strategy"].choices if text or name != "concat"]
        candidates = self._candidates(self.strategies or usable)
        shared = [
            replace(candidate, share_prefixes=True)
            for candidate in self._candidates([candidates[0].strategy])
            if not (text or options.share_prefixes or run.prepared.recipe.processor)
        ]
        variants = {_variant(candidate): candidate for candidate in candidates + shared}
        for source, own in zip(run.sources, kinds, strict=True):
            for kind, variant in product(own, variants.values()):
                variant.check_kind(kind, source.path)

        sample = draw(run.sources, self.sample_bytes, options.seed) if self.sample_bytes else None
        self._remark(run, bool(sample))
        chunks = run.chunks(sample)
        if text and not (options.drop_duplicates or options.validation or excluded):
            chunks = [tuple(map(_lengths_only, own)) for own in chunks]
        results = run.encode(chunks, *variants.values(), sampled=bool(sample))
        if not (read := results[0].docs):
            raise PackprepError("The sample holds no record. Give a larger --sample.")
        duplicates = None
        if not options.drop_duplicates and can_count_copies(chunks, bool(sample)):
            longest = max(results, key=lambda encoded: encoded.options.seq_len)
            duplicates = count_copies(run.runtime, longest.chunks)

        scale = sample.scale if sample else 1
        sifted = {
            variant: sift(run.runtime, encoded, run.sources, excluded, scale)
            for variant, encoded in zip(variants, results, strict=True)
        }
        if not sample and (missing := sifted[_variant(candidates[0])].not_found):
            observer.warn(not_found(missing, len(excluded)))
        self._tell_of_stops(run, sifted[_variant(candidates[0])], results, bool(sample))
        plans = []
        with observer.stage("Packing", len(candidates + shared), "plans") as advance:
            for candidate in candidates + shared:
                own_sifted = sifted[_variant(candidate)]
                plans.append(
                    self._outcome(run, own_sifted, candidate, chunks if sample else [], scale)
                )
                advance(1)
        size = SampleSize(1 / scale, read) if sample else None
        return Comparison(size, plans[: len(candidates)], duplicates, plans[len(candidates) :])

    def _remark(self, run: Run, sampled: bool) -> None:
        observer, earlier = self.request.observer, run.prepared.earlier
        if run.prepared.remark:
            observer.note(run.prepared.remark)
        if lost := sum(old.stats.tokens.truncated + old.stats.tokens.dropped for old in earlier):
            advice = " Plan from the original files to see what a longer row would keep."
            observer.warn(
                f"An earlier build lost {lost:,} tokens, which count as lost at every length."
                + advice * any(needs_longer_rows(old.stats) for old in earlier)
            )
        if sampled and self.request.options.drop_duplicates:
            observer.warn(
                "A sample shows only few of the duplicates. Leave --sample out to count them."
            )

    def _tell_of_stops(
        self, run: Run, sifted: Sifted, results: list[Encoded], sampled: bool
    ) -> None:
        """A forecast gives its figures where a build would stop, and says why that would."""
        options, observer = self.request.options, self.request.observer
        lines = list(run.doubts) if options.strict else []
        if set(may_stop(results[0].ledger.problems, options)) - {TOO_LONG}:
            lines += Causes(run, sifted, sampled).of_records()
        lengths = {r.options.seq_len for r in results if r.ledger.problems[TOO_LONG]}
        if lengths and options.stops_at_long_records:
            lines.append(
                f"Some records are too long for --seq-len {', '.join(map(str, sorted(lengths)))}. "
                "The figures are those of --overflow drop."
            )
        for line in lines:
            observer.warn(f"A build would stop. {line}")

    def _outcome(
        self, run: Run, sifted: Sifted, options: Options, sampled: Chunks, scale: float
    ) -> Outcome:
        encoded, work = sifted.training, run.runtime.work
        packed = pack_all(
            run.runtime, encoded.chunks, options, encoded.columns, lambda amount: None
        )
        fates = total_of(count_fates(run.runtime, encoded, packed)).fates
        clear(work, PACK)

        def scaled(counts: dict[str, int]) -> dict[str, int]:
            return {name: round(count * scale) for name, count in sorted(counts.items())}

        ledger = row_ledger(packed)
        rows, tokens = ledger.rows, encoded.ledger.token_counts(ledger.shared_tokens)
        return Outcome(
            seq_len=options.seq_len,
            strategy=options.strategy,
            rows=round(rows * scale),
            fill=tokens.packed / (rows * options.seq_len) if rows else 0.0,
            documents=DocumentCounts(**scaled(asdict(document_counts(fates)))),
            tokens=TokenCounts(**scaled(asdict(tokens))),
            drop_reasons=scaled(encoded.ledger.drop_reasons),
            steps=self.batch_size and -(-round(rows * scale) // self.batch_size),
            held_out=round(sifted.validation.docs * scale) if sifted.validation else 0,
            margins=estimate_margins(work, sampled, encoded, rows, scale) if sampled else None,
        )


def _variant(options: Options) -> tuple[int, bool, bool]:
    """Equal for two candidates that give the packer the same segments."""
    return options.seq_len, options.strategy == "concat", options.share_prefixes


def _lengths_only(part: Part) -> Part:
    span = replace(part.span, format=LENGTHS_FORMAT) if part.source.built else part.span
    return replace(part, span=span)


def _kinds(source: Source) -> set[str]:
    if not source.built:
        return {source.shape.stored_kind} if source.shape else set()
    from packprep.formats.documents import iter_documents

    groups = iter_documents(as_location(source.location), columns=["kind"])
    return {kind for group in groups for kind in group["kind"].unique().to_pylist()}

"""What builds at several lengths and strategies would give, from one pass over the input."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.statistics import DocumentCounts, TokenCounts
from packprep.pipeline.accounting.ledger import document_counts
from packprep.pipeline.forecast.comparison import Comparison, Outcome, SampleSize
from packprep.pipeline.inputs.find import find_inputs
from packprep.pipeline.inputs.sampling import draw
from packprep.pipeline.inputs.source import Part, Source
from packprep.pipeline.options import OPTIONS, Options
from packprep.pipeline.readers.dataset import LENGTHS_FORMAT
from packprep.pipeline.runtime.work import PACK, clear
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.pack import row_ledger
from packprep.pipeline.stages.run import Request, Run, start_run
from packprep.pipeline.stages.write import table_task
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
        kinds = [_kinds(source) for source in run.sources]
        text = all(own <= {"text"} for own in kinds)
        usable = [name for name in OPTIONS["strategy"].choices if text or name != "concat"]
        candidates = self._candidates(self.strategies or usable)
        variants = {_variant(candidate): candidate for candidate in candidates}
        for source, own in zip(run.sources, kinds, strict=True):
            for kind, variant in product(own, variants.values()):
                variant.check_kind(kind, source.path)
        if run.prepared.remark:
            observer.note(run.prepared.remark)
        earlier = run.prepared.earlier
        if lost := sum(old.stats.tokens.input - old.stats.tokens.packed for old in earlier):
            observer.warn(
                f"An earlier build lost {lost:,} tokens, which count as lost at every length. "
                "Plan from the original files to see what a longer row would keep."
            )

        sample = draw(run.sources, self.sample_bytes, options.seed) if self.sample_bytes else None
        # A pair's two lengths are only in the shards, and so are the masks that decide a cut.
        cut = options.overflow not in (None, "drop", "error") or any(old.pairs for old in earlier)
        chunks = [
            tuple(
                p if cut and kinds[p.source.number] != {"text"} else _lengths_only(p) for p in own
            )
            for own in run.chunks(sample)
        ]
        results = run.encode(chunks, *variants.values(), sampled=bool(sample))
        if not (read := results[0].docs):
            raise PackprepError("The sample holds no record. Give a larger --sample.")
        encoded = dict(zip(variants, results, strict=True))
        scale, plans = sample.scale if sample else 1, []
        with observer.stage("Packing", len(candidates), "plans") as advance:
            for candidate in candidates:
                plans.append(self._outcome(run, encoded[_variant(candidate)], candidate, scale))
                advance(1)
        return Comparison(SampleSize(1 / scale, read) if sample else None, plans)

    def _outcome(self, run: Run, encoded: Encoded, options: Options, scale: float) -> Outcome:
        packed, work = run.pack(encoded, options, lambda amount: None), run.runtime.work
        fates: Counter[str] = Counter()
        for _ in table_task(run.runtime, encoded, packed).rows(work, fates):
            pass
        clear(work, PACK)

        def scaled(counts: dict[str, int]) -> dict[str, int]:
            return {name: round(count * scale) for name, count in sorted(counts.items())}

        rows, tokens = row_ledger(packed).rows, encoded.ledger.token_counts()
        return Outcome(
            seq_len=options.seq_len,
            strategy=options.strategy,
            rows=round(rows * scale),
            fill=tokens.packed / (rows * options.seq_len) if rows else 0.0,
            documents=DocumentCounts(**scaled(asdict(document_counts(fates)))),
            tokens=TokenCounts(**scaled(asdict(tokens))),
            drop_reasons=scaled(encoded.ledger.drop_reasons),
            steps=self.batch_size and -(-round(rows * scale) // self.batch_size),
        )


def _variant(options: Options) -> tuple[int, bool]:
    """Equal for two candidates that give the packer the same segments."""
    return options.seq_len, options.strategy == "concat"


def _lengths_only(part: Part) -> Part:
    span = replace(part.span, format=LENGTHS_FORMAT) if part.source.built else part.span
    return replace(part, span=span)


def _kinds(source: Source) -> set[str]:
    if not source.built:
        return {source.shape.stored_kind} if source.shape else set()
    from packprep.formats.documents import iter_documents

    groups = iter_documents(as_location(source.location), columns=["kind"])
    return {kind for group in groups for kind in group["kind"].unique().to_pylist()}

"""`packprep plan`: what builds at several lengths and strategies would give.

It runs a build's stages up to packing, and writes no dataset. The input is tokenized once, and
each batch of documents is fitted to every row length in turn. With `--sample`, only a part of the
input is read, and the figures are scaled up and given with their margins.
"""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.segments import starts_of
from packprep.formats.statistics import PARTLY_SEEN, DocumentCounts, TokenCounts
from packprep.pipeline.inputs.chunks import Chunks, InputSample, draw_sample
from packprep.pipeline.inputs.source import Part, Source
from packprep.pipeline.ledger import INFILLED
from packprep.pipeline.options import OPTIONS, Options
from packprep.pipeline.plan_result import Comparison, Margins, Plan, SampleSize
from packprep.pipeline.readers.dataset import LENGTHS_FORMAT
from packprep.pipeline.runtime.work import PACK, remove_entries
from packprep.pipeline.stages.encode import EncodedInput, can_count_copies
from packprep.pipeline.stages.excluded import warn_of_missing_ids
from packprep.pipeline.stages.pack import pack_all, row_ledger
from packprep.pipeline.stages.run import BuildRequest, PipelineRun, find_run_inputs, start_run
from packprep.pipeline.stages.select import Selection, count_copies
from packprep.pipeline.stages.stop import StopCauses
from packprep.pipeline.stages.table import count_fates
from packprep.pipeline.summary import needs_longer_rows
from packprep.storage.paths import Location, as_location

# Records that were picked from all over a part are dealt into this many subsamples of it.
_SUBSAMPLES = 32
# A margin of this many standard errors gives 95% confidence.
_STANDARD_ERRORS = 2


class _Variant(NamedTuple):
    """The options that decide a document's segments. Candidates that agree are encoded as one."""

    seq_len: int
    concat: bool
    share_prefixes: bool

    @classmethod
    def of(cls, options: Options) -> "_Variant":
        return cls(options.seq_len, options.strategy == "concat", options.share_prefixes)


@dataclass(frozen=True)
class Planner:
    """Compares the builds that differ from `request` only in their length and strategy."""

    request: BuildRequest
    seq_lens: Sequence[int]
    # If this is empty, all strategies that suit the records are compared.
    strategies: Sequence[str] = ()
    sample_bytes: float | None = None
    batch_size: int | None = None

    def run(self) -> Comparison:
        request = self.request
        # This refuses a wrong length or strategy before any slow work.
        self._candidates(self.strategies or [request.options.strategy])
        parent = request.settings.work_dir or Path(tempfile.gettempdir())
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                prefix="packprep-plan-", dir=parent.absolute()
            ) as name:
                work = Path(name)
                request, found = find_run_inputs(request, work)
                # Checksums would read all of every file, even for a sample.
                with start_run(request, found, work, checksums=False) as run:
                    return replace(self, request=request)._compare(run)
        except OSError as error:
            raise PackprepError(
                f"{error.filename or parent}: {error.strerror or error}. "
                "Mend that and run again; --work-dir says where working files go."
            ) from error

    def _candidates(self, strategies: Sequence[str]) -> list[Options]:
        """Returns the options of a build for each length and each of these strategies."""
        options = self.request.options
        candidates = []
        for seq_len, strategy in dict.fromkeys(product(self.seq_lens, strategies)):
            keep_order = options.keep_order and strategy == "concat"
            candidates.append(
                replace(options, seq_len=seq_len, strategy=strategy, keep_order=keep_order)
            )
        return candidates

    def _compare(self, run: PipelineRun) -> Comparison:
        options = run.options
        kinds = [(source, _stored_kinds(source)) for source in run.sources]
        only_text = all(source_kinds <= {"text"} for _, source_kinds in kinds)
        # Text that --fim has transformed may be cut only between its examples.
        is_plain = only_text and not (options.fim or any(map(_is_infilled, run.sources)))
        suitable = [name for name in OPTIONS["strategy"].choices if is_plain or name != "concat"]
        candidates = self._candidates(self.strategies or suitable)
        with_sharing = []
        if not only_text and run.could_share_prefixes:
            first_strategy = self._candidates([candidates[0].strategy])
            with_sharing = [replace(plain, share_prefixes=True) for plain in first_strategy]
        all_candidates = candidates + with_sharing
        variants = {_Variant.of(candidate): candidate for candidate in all_candidates}
        for source, source_kinds in kinds:
            for kind, variant in product(source_kinds, variants.values()):
                variant.check_kind(kind, source.path)

        sample = (
            draw_sample(run.sources, self.sample_bytes, options.seed) if self.sample_bytes else None
        )
        scale = sample.scale if sample else 1
        _give_opening_remarks(run, sample)
        chunks = run.chunks(sample)
        # A table has only each document's length, and not the gaps that --skip-seen leaves in it.
        has_gaps = run.seen or any(
            PARTLY_SEEN in built.stats.notes for built in run.preflight.repacked
        )
        if is_plain and not (
            options.drop_duplicates or options.validation or run.excluded_ids or has_gaps
        ):
            chunks = [tuple(map(_without_tokens, parts)) for parts in chunks]
        encodings = run.encode(chunks, tuple(variants.values()), sampled=bool(sample))
        records_read = encodings[0].record_count
        if not records_read:
            raise PackprepError("The sample holds no record. Give a larger --sample.")
        duplicates = None
        if not options.drop_duplicates and can_count_copies(chunks, bool(sample)):
            longest = max(encodings, key=lambda encoded: encoded.options.seq_len)
            duplicates = count_copies(run.runtime, longest.chunks)

        selections = {
            variant: run.select(encoded, scale)
            for variant, encoded in zip(variants, encodings, strict=True)
        }
        first_selection = selections[_Variant.of(candidates[0])]
        if not (sample or run.in_recipe):
            warn_of_missing_ids(run.observer, first_selection.missing_ids, run.excluded_ids)
        _warn_of_stops(run, first_selection, encodings, bool(sample))

        plans = []
        sampled_chunks = chunks if sample else None
        with run.observer.stage("Packing", len(all_candidates), "plans") as advance:
            for candidate in all_candidates:
                selection = selections[_Variant.of(candidate)]
                plans.append(self._make_plan(run, selection, candidate, sampled_chunks, scale))
                advance(1)
        return Comparison(
            sample=SampleSize(share=1 / scale, documents=records_read) if sample else None,
            plans=plans[: len(candidates)],
            duplicates=duplicates,
            with_shared_prefixes=plans[len(candidates) :],
        )

    def _make_plan(
        self,
        run: PipelineRun,
        selection: Selection,
        options: Options,
        sampled_chunks: Chunks | None,
        scale: float,
    ) -> Plan:
        """Packs one candidate, and scales its counts up to the whole corpus."""
        encoded = selection.training
        if options.automatic_seq_len:
            options = replace(options, seq_len=selection.measured_seq_len)
        groups = pack_all(
            run.runtime, encoded.chunks, options, encoded.columns, lambda _: None, mix=False
        )
        documents = count_fates(run.runtime, encoded, groups).document_counts()
        remove_entries(run.runtime.work, PACK)

        def scaled(counts: dict[str, int]) -> dict[str, int]:
            return {name: round(count * scale) for name, count in sorted(counts.items())}

        packed = row_ledger(groups)
        tokens = encoded.ledger.token_counts(packed.shared_tokens)
        rows = round(packed.rows * scale)
        targets = (tokens.packed + tokens.shared) * encoded.ledger.target_share
        margins = None
        if sampled_chunks:
            margins = _estimate_margins(
                run.runtime.work, sampled_chunks, encoded, packed.rows, scale
            )
        return Plan(
            seq_len=options.seq_len,
            strategy=options.strategy,
            rows=rows,
            fill=tokens.packed / (packed.rows * options.seq_len) if packed.rows else 0.0,
            documents=DocumentCounts(**scaled(asdict(documents))),
            tokens=TokenCounts(**scaled(asdict(tokens))),
            targets=round(targets * scale),
            drop_reasons=scaled(encoded.ledger.drop_reasons),
            steps=math.ceil(rows / self.batch_size) if self.batch_size else None,
            held_out=round(selection.held_out * scale),
            margins=margins,
        )


def _stored_kinds(source: Source) -> set[str]:
    """Returns the kinds of a source's documents. A built dataset may have several."""
    if not source.built:
        return {source.shape.stored_kind} if source.shape else set()
    return _stored_values(source, "kind")


def _is_infilled(source: Source) -> bool:
    return source.built and INFILLED in _stored_values(source, "detail")


def _stored_values(source: Source, column: str) -> set[str]:
    """Returns the distinct values in a column of a built dataset's table, if it has that column."""
    from packprep.formats.documents import iter_documents

    values = set()
    for group in iter_documents(as_location(source.location), columns=[column]):
        if column in group.column_names:
            values.update(group[column].unique().to_pylist())
    return values


def _without_tokens(part: Part) -> Part:
    """Has a built dataset's lengths read from its table, so that no shard is opened."""
    if not part.source.built:
        return part
    return replace(part, span=replace(part.span, format=LENGTHS_FORMAT))


def _give_opening_remarks(run: PipelineRun, sample: InputSample | None) -> None:
    if run.preflight.engine_note:
        run.observer.note(run.preflight.engine_note)
    earlier = [manifest.stats for manifest in run.preflight.repacked]
    lost = sum(stats.tokens.truncated + stats.tokens.dropped for stats in earlier)
    if lost:
        warning = f"An earlier build lost {lost:,} tokens, which count as lost at every length."
        if any(needs_longer_rows(stats) for stats in earlier):
            warning += " Plan from the original files to see what a longer row would keep."
        run.observer.warn(warning)
    if sample and run.options.drop_duplicates:
        run.observer.warn(
            "A sample shows only few of the duplicates. Leave --sample out to count them."
        )


def _warn_of_stops(
    run: PipelineRun, selection: Selection, encodings: list[EncodedInput], sampled: bool
) -> None:
    """A plan gives its figures even where a build would stop, and says why the build would."""
    options = run.options
    lines = list(run.doubts) if options.strict else []
    if encodings[0].ledger.forbidden_findings(replace(options, overflow="drop")):
        lines += StopCauses(run, selection, sampled).describe_records()
    too_short = {
        encoded.options.seq_len for encoded in encodings if encoded.ledger.too_long_records
    }
    if too_short and options.stops_at_long_records:
        lines.append(
            f"Some records are too long for --seq-len {', '.join(map(str, sorted(too_short)))}. "
            "The figures are those of --overflow drop."
        )
    for line in lines:
        run.observer.warn(f"A build would stop. {line}")


def _estimate_margins(
    work: Location, chunks: Chunks, encoded: EncodedInput, sample_rows: int, scale: float
) -> Margins | None:
    """Returns how far the corpus's figures may lie from those that the sample gives.

    A figure is estimated as its amount for each byte of the sample, times the corpus's bytes. The
    margin follows from how much that amount varies between subsamples, so one alone gives None.
    """
    sizes, input_tokens, kept_tokens = _measure_subsamples(work, chunks, encoded)
    if len(sizes) < 2:
        return None

    def margin(amounts: np.ndarray) -> float:
        residuals = amounts - sizes * amounts.sum() / sizes.sum()
        unread_share = max(1 - 1 / scale, 0)
        variance = len(sizes) * residuals.var(ddof=1) * unread_share
        return float(_STANDARD_ERRORS * scale * variance**0.5)

    rows_margin = margin(kept_tokens) * sample_rows / max(kept_tokens.sum(), 1)
    return Margins(
        # The sample's last row may be nearly empty, and it stands for `scale` rows.
        rows=round(rows_margin + scale),
        input_tokens=round(margin(input_tokens)),
        lost_tokens=round(margin(input_tokens - kept_tokens)),
    )


def _measure_subsamples(
    work: Location, chunks: Chunks, encoded: EncodedInput
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each subsample's bytes, its tokens, and those of its tokens that are kept.

    A part that was read whole is one subsample.
    """
    sizes, input_tokens, kept_tokens = [], [], []
    for parts, chunk in zip(chunks, encoded.chunks, strict=True):
        counts = np.array([1 if part.thinning.share == 1 else _SUBSAMPLES for part in parts])
        bytes_read = np.array([part.span.bytes * part.thinning.share for part in parts])
        records = chunk.read_records(work)
        part_of = records["part"]
        subsample_of = starts_of(counts)[part_of] + np.arange(len(records)) % counts[part_of]
        sizes.append(np.repeat(bytes_read / counts, counts))
        input_tokens.append(np.bincount(subsample_of, records["length"], counts.sum()))
        kept_tokens.append(np.bincount(subsample_of, records["kept"], counts.sum()))
    return np.concatenate(sizes), np.concatenate(input_tokens), np.concatenate(kept_tokens)

"""One build from start to finish: claim the output, run the stages, publish."""

from dataclasses import replace
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.columns import (
    DOC_IDS,
    DOC_OFFSETS,
    INPUT_IDS,
    PREFIX_LENGTHS,
    PREFIX_PARENTS,
    Column,
)
from packprep.formats.manifest import TOKENIZER, VALIDATION, Manifest, digest
from packprep.pipeline.accounting.notices import not_found, notices, why_no_rows
from packprep.pipeline.accounting.problems import may_stop
from packprep.pipeline.accounting.statistics import summarise
from packprep.pipeline.build.claim import claim_output
from packprep.pipeline.build.existing import require_same
from packprep.pipeline.build.output import Finished, Output
from packprep.pipeline.inputs.find import changed_input, find_inputs
from packprep.pipeline.inputs.source import Found
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.runtime.tasks import WorkerDied
from packprep.pipeline.runtime.work import INPUT, SHARED, clear, fingerprint
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.pack import fewest_rows, pack_all, row_ledger
from packprep.pipeline.stages.run import Request, Run, start_run
from packprep.pipeline.stages.sift import Sifted, require_both_sides, sift
from packprep.pipeline.stages.sift.excluded import read_excluded
from packprep.pipeline.stages.stop import stop_if_wrong
from packprep.pipeline.stages.write import write_all
from packprep.storage.checksum import FileInfo, checksum_of
from packprep.storage.faults import StorageError
from packprep.storage.paths import Location, write_whole
from packprep.version import __version__

# Less input than this is quicker to encode again than to explain a leftover folder for.
_WORTH_RESUMING = 1 << 30


def run_build(request: Request, folder: Location) -> Manifest:
    try:
        found = find_inputs(request.inputs, folder, request.options, request.observer)
        with claim_output(folder, request.settings.work_dir) as output:
            manifest = _build(request, found, output)
    except OSError as error:
        raise PackprepError(
            f"{error.filename or folder}: {error.strerror or error}. "
            "Mend that and run the same command again; finished work is kept."
        ) from error
    for notice in notices(manifest.stats, request.options):
        request.observer.warn(notice)
    return manifest


def _build(request: Request, found: list[Found], output: Output) -> Manifest:
    overwrite, excluded = request.settings.overwrite, read_excluded(request.settings.exclude)
    old = output.existing(overwrite, bool(request.options.validation))
    with start_run(request, found, output.work, checksums=True) as run:
        asked = _asked_for(run, excluded)
        if "" in old and not overwrite:
            require_same(old[""], asked, run, output.folder)
            output.require_whole(old)
            request.observer.note(f"{output.folder} is already up to date. Nothing to do.")
            return old[""]
        try:
            finished = _run_stages(run, found, output, excluded)
        except PackprepError as error:
            large = sum(source.bytes for source in run.sources) >= _WORTH_RESUMING
            output.resumable = large or isinstance(error, WorkerDied | StorageError)
            raise
    output.publish(finished, old)
    return finished[""].manifest


def _run_stages(
    run: Run, found: list[Found], output: Output, excluded: list[str]
) -> dict[str, Finished]:
    """The datasets, by their folder within the output."""
    runtime, prepared, options = run.runtime, run.prepared, run.prepared.recipe.options
    build = fingerprint([run.sources, prepared.recipe, runtime.sizes, excluded])
    output.discard_work_used_up_by_others(build)
    if prepared.remark:
        runtime.observer.note(prepared.remark)

    (encoded,) = run.encode(run.chunks())
    if path := changed_input(found):
        output.clear_work()  # Its chunks are filed under a checksum that they may not match.
        raise PackprepError(f"{path} changed during the build. Run again once it is complete.")
    for manifest in prepared.earlier:
        encoded.ledger.notes.update(manifest.stats.notes)
        encoded.ledger.unread.update(manifest.stats.unread)
    sifted = sift(runtime, encoded, run.sources, excluded)
    if may_stop(encoded.ledger.problems, options) or (options.strict and run.doubts):
        stop_if_wrong(run, sifted)
    if sifted.not_found:
        runtime.observer.warn(not_found(sifted.not_found, len(excluded)))
    require_both_sides(sifted)
    if not any(chunk.segments for chunk in sifted.training.chunks):
        raise PackprepError(why_no_rows(sifted.training.ledger, options))
    each_turn = _has_divided_chats(run, encoded)
    if options.automatic_seq_len:
        sifted = _with_measured_seq_len(sifted)
    columns = _stored_columns(encoded, prepared.recipe)
    output.mark_work_as_being_used_up(build)
    clear(runtime.work, INPUT)

    finished, held = {}, sifted.validation
    if held:
        finished[VALIDATION] = _finish(run, held, columns, excluded, each_turn, last=False)
    manifest, places = _finish(run, sifted.training, columns, excluded, each_turn, last=True)
    stats = replace(
        manifest.stats, held_out=held.docs if held else 0, ids_not_found=len(sifted.not_found)
    )
    return finished | {"": Finished(replace(manifest, stats=stats), places)}


def _has_divided_chats(run: Run, encoded: Encoded) -> bool:
    """Whether a document's sequences may lie in different rows."""
    options, count = encoded.options, encoded.ledger.divided_chats
    if options.train_on == "each" or any(old.each_turn for old in run.prepared.earlier):
        return True
    if not count:
        return False
    if groups := [source.path for source in run.sources if source.shape and source.shape.grouped]:
        raise PackprepError(
            f"{count:,} chats need several sequences, which may lie in different rows, and "
            f"{groups[0]} holds groups, whose sequences may not. Build them apart."
        )
    can_share = not (options.share_prefixes or run.prepared.recipe.processor)
    run.runtime.observer.note(
        f"{count:,} of {encoded.docs:,} chats became several sequences, since in one the template "
        "would drop a part of a trained turn."
        + (" --share-prefixes would store their history once." if can_share else "")
    )
    return True


def _with_measured_seq_len(sifted: Sifted) -> Sifted:
    """With rows that are just long enough for the longest record of either dataset."""
    training, validation = sifted.training, sifted.validation
    options = training.options
    room = max(side.ledger.most_room for side in (training, validation) if side)
    options = replace(options, seq_len=max(room, options.max_doc_len or 2))
    return replace(
        sifted,
        training=replace(training, options=options),
        validation=validation and replace(validation, options=options),
    )


def _finish(
    run: Run,
    encoded: Encoded,
    columns: list[Column],
    excluded: list[str],
    each_turn: bool,
    last: bool,
) -> Finished:
    """Packs and writes one dataset."""
    runtime, prepared, options = run.runtime, run.prepared, encoded.options
    segments = sum(chunk.segments for chunk in encoded.chunks)
    with runtime.observer.stage("Packing", segments, "segments") as advance:
        packed = pack_all(runtime, encoded.chunks, options, encoded.columns, advance)
    rows = row_ledger(packed)
    if rows.shared_tokens:
        columns = [*columns, PREFIX_LENGTHS, PREFIX_PARENTS]
    written = write_all(runtime, encoded, packed, columns, last)
    if data := prepared.tokenizer_json:
        place = written.places[TOKENIZER] = f"{SHARED}/{'last' if last else 'first'}-{TOKENIZER}"
        write_whole(runtime.work / place, data)
        written.files.append(FileInfo(name=TOKENIZER, bytes=len(data), checksum=checksum_of(data)))

    asked = _asked_for(run, excluded)
    asked["options"] = options.to_json()  # With the row length, if that was measured
    asked["inputs"] = [
        replace(e, records=encoded.records[n]) for n, e in enumerate(asked["inputs"])
    ]
    stats = summarise(
        encoded.ledger,
        rows,
        written.inputs,
        written.shards,
        seq_len=options.seq_len,
        lower_bound=fewest_rows(packed, encoded.ledger, options),
        first_rows=packed[0][1].first_rows,
        images=written.images,
        text=run.kind == "text",
    )
    kept = {column.name for column in prepared.recipe.kept}
    manifest = Manifest(
        **asked,
        packprep_version=__version__,
        required_features=tuple(sorted({c.feature for c in columns if c.feature})),
        groups=any(source.shape and source.shape.grouped for source in run.sources),
        each_turn=each_turn,
        kept_columns=tuple(column for column in columns if column.name in kept),
        max_row_keys=rows.most_keys if rows.shared_tokens else 0,
        repacked_checksums=tuple(own for old in prepared.earlier for own in old.file_checksums),
        shards=written.shards,
        files=written.files,
        stats=stats,
    )
    return Finished(manifest, written.places)


def _stored_columns(encoded: Encoded, recipe: Recipe) -> list[Column]:
    """Those that any document had, each of the narrowest type that holds it."""
    tokenizer, top_id = recipe.tokenizer, encoded.top_id
    if tokenizer and top_id >= tokenizer.vocab_size:
        raise PackprepError(
            f"The input holds token id {top_id:,}, but {tokenizer.name} has only "
            f"{tokenizer.vocab_size:,} tokens. Use the tokenizer that made the ids."
        )
    narrow = (tokenizer.vocab_size - 1 if tokenizer else top_id) < 1 << 16
    dtypes = encoded.dtypes | {c.name: c.dtype for c in (DOC_IDS, DOC_OFFSETS)}
    dtypes[INPUT_IDS.name] = "uint16" if narrow else INPUT_IDS.dtype
    return [replace(c, dtype=dtypes[c.name]) for c in recipe.columns if c.name in dtypes]


def _asked_for(run: Run, excluded: list[str]) -> dict[str, Any]:
    """The manifest's entries that are known before any work is done."""
    return {
        "kind": run.kind,
        "labelled": any(source.shape and source.shape.labelled for source in run.sources),
        "options": run.prepared.recipe.options.to_json(),
        "excluded_checksum": digest(excluded) if excluded else None,
        "processor": run.prepared.recipe.processor,
        "tokenizer": run.prepared.recipe.tokenizer,
        "template": run.prepared.template,
        "inputs": [source.info() for source in run.sources],
    }

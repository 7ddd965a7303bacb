"""`packprep.build`: one build from start to finish.

    find the inputs -> claim the output -> encode -> select -> pack -> write -> publish

If the output already holds the dataset that is asked for, the build ends before it encodes. If an
earlier run was interrupted, each stage passes over the tasks that that run finished.
"""

import inspect
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from packprep.errors import PackprepError, StorageError
from packprep.formats.columns import (
    DOC_IDS,
    DOC_OFFSETS,
    INPUT_IDS,
    PREFIX_LENGTHS,
    PREFIX_PARENTS,
    Column,
)
from packprep.formats.manifest import TOKENIZER, TOKENIZER_CONFIG, VALIDATION, Manifest, digest
from packprep.formats.tokenizer_config import join_tokenizer_configs, read_tokenizer_config
from packprep.pipeline.inputs.find import find_changed_input
from packprep.pipeline.inputs.source import FoundInput
from packprep.pipeline.inputs.streamed import as_inputs
from packprep.pipeline.ledger import TOO_LONG, TYPED_CONTROLS
from packprep.pipeline.option_checks import check_path
from packprep.pipeline.options import OPTIONS, describe_changes, read_keywords
from packprep.pipeline.output import MAIN, FinishedDataset, Output, claim_output
from packprep.pipeline.progress import current_observer
from packprep.pipeline.records.content import MIN_FORMATTED_SHARE
from packprep.pipeline.runtime.tasks import WorkerDied
from packprep.pipeline.runtime.work import INPUT, SHARED, fingerprint, remove_entries
from packprep.pipeline.stages.encode import EncodedInput
from packprep.pipeline.stages.excluded import warn_of_missing_ids
from packprep.pipeline.stages.pack import pack_all, row_ledger
from packprep.pipeline.stages.run import BuildRequest, PipelineRun, find_run_inputs, start_run
from packprep.pipeline.stages.select import Selection
from packprep.pipeline.stages.stop import StoppedAtLongRecords, stop_if_wrong
from packprep.pipeline.stages.write import write_all
from packprep.pipeline.summary import closing_warnings, compute_statistics, explain_no_rows
from packprep.storage.checksum import FileInfo, checksum_of
from packprep.storage.paths import Location, as_location, write_whole
from packprep.version import __version__

StrPath = str | os.PathLike[str]

# After a mistake, less input than this is quick to encode again, so no working folder is left.
_WORTH_RESUMING = 1 << 30
# Versions 0.1 and 0.2 stored a loss only as the text of a note, which holds one of these phrases.
_STORED_LOSS_PHRASES = (
    "dropped by the template",
    "was not read",
    "where an answer should be",
    "no end-of-turn token",
    "outside the template's generation tags",
)


def build(inputs: StrPath | Iterable[Any], output: StrPath, **keywords: Any) -> dict[str, Any]:
    """Tokenizes and packs `inputs` into the folder or URL `output`, and returns the statistics.

        packprep.build("corpus/", "out", tokenizer="openai-community/gpt2", seq_len=1024)

    An input is a path, a `datasets.Dataset`, a data frame or an iterable of dicts; a list gives
    several. A string is always a path. Progress and warnings go to the "packprep" logger, and
    mistakes raise `PackprepError`. So does input that would lose content, unless `strict=False`.

    The keywords are the flags of `packprep build`. A flag that can be repeated takes a list,
    `field`, `template_var` and `processor_option` also take a dict, and `scheduler` a
    dask.distributed Client.
    """
    options, settings = read_keywords(**keywords)
    folder = as_location(check_path("output", output))
    request = BuildRequest(as_inputs(inputs), options, settings, observer=current_observer.get())
    return asdict(run_build(request, folder).stats)


def run_build(
    request: BuildRequest, folder: Location, recipe_output: Location | None = None
) -> Manifest:
    """Builds the dataset in `folder`, or finds it there, and returns its manifest."""
    try:
        request, found = find_run_inputs(request, recipe_output or folder)
        with claim_output(folder, request.settings.work_dir) as output:
            manifest = _build_into(output, request, found)
    except OSError as error:
        raise PackprepError(
            f"{error.filename or folder}: {error.strerror or error}. "
            "Mend that and run the same command again; finished work is kept."
        ) from error
    for warning in closing_warnings(manifest.stats, request.options):
        request.observer.warn(warning)
    return manifest


def _build_into(output: Output, request: BuildRequest, found: list[FoundInput]) -> Manifest:
    overwrite = request.settings.overwrite
    old = output.read_old_datasets(overwrite, bool(request.options.validation))
    with start_run(request, found, output.work, checksums=True) as run:
        changed = _changed_entries(old[MAIN], run) if MAIN in old else []
        if changed and request.in_recipe:
            run.observer.note(f"It differs in its {' and '.join(changed)}, and is built again.")
        elif MAIN in old and not overwrite:
            _require_up_to_date(old[MAIN], changed, run, output.folder)
            output.require_complete(old)
            run.observer.note(f"{output.folder} is already up to date. Nothing to do.")
            return old[MAIN]
        try:
            new = _run_stages(run, found, output)
        except PackprepError as error:
            is_large = sum(source.bytes for source in run.sources) >= _WORTH_RESUMING
            # After these, the next run will have the same input, and so the same tokens.
            is_reusable = isinstance(error, WorkerDied | StorageError | StoppedAtLongRecords)
            output.resumable = is_large or is_reusable
            raise
    output.publish(new, old)
    return new[MAIN].manifest


def _run_stages(
    run: PipelineRun, found: list[FoundInput], output: Output
) -> dict[str, FinishedDataset]:
    """Returns the new datasets, by their folders within the output."""
    build_id = fingerprint(
        [run.sources, run.conversion, run.runtime.sizes, run.excluded_ids, run.seen_progress]
    )
    output.discard_work_of_other_builds(build_id)
    if run.preflight.engine_note:
        run.observer.note(run.preflight.engine_note)
    tokenizer_files = _tokenizer_files(run)

    (encoded,) = run.encode(run.chunks())
    changed = find_changed_input(found)
    if changed:
        output.clear_work()  # Its chunks are filed under a checksum that they may not match.
        raise PackprepError(f"{changed} changed during the build. Run again once it is complete.")
    for manifest in run.preflight.repacked:
        encoded.ledger.notes.update(manifest.stats.notes)
        encoded.ledger.unread.update(manifest.stats.unread)

    selection = run.select(encoded)
    stop_if_wrong(run, encoded.ledger, selection)
    if not run.in_recipe:
        warn_of_missing_ids(run.observer, selection.missing_ids, run.excluded_ids)
    selection.require_both_sides()
    if not selection.training.segment_count:
        raise PackprepError(explain_no_rows(selection.training.ledger, run.options))
    each_turn = _has_divided_chats(run, encoded)
    if run.options.automatic_seq_len:
        _set_measured_seq_len(selection)
    columns = _shard_columns(run, encoded)

    output.begin_deleting(build_id)
    remove_entries(run.runtime.work, INPUT)
    pack_and_write = partial(_pack_and_write, run, columns, each_turn, tokenizer_files)
    new = {}
    if selection.validation:
        # Both datasets are written from the same tokens, so only the second may delete them.
        new[VALIDATION] = pack_and_write(selection.validation, last=False)
    manifest, working_paths = pack_and_write(selection.training, last=True)
    stats = replace(
        manifest.stats, held_out=selection.held_out, ids_not_found=len(selection.missing_ids)
    )
    new[MAIN] = FinishedDataset(replace(manifest, stats=stats), working_paths)
    return new


def _tokenizer_files(run: PipelineRun) -> dict[str, bytes]:
    """Returns the files that say how the ids were made, by their names."""
    preflight = run.preflight
    if not preflight.tokenizer_json:
        return {}
    paths = [source.path for source in run.sources if source.built]
    configs = []
    for path, manifest in zip(paths, preflight.repacked, strict=True):
        if manifest.tokenizer:
            configs.append(read_tokenizer_config(as_location(path), manifest))
    if preflight.tokenizer_config:
        configs.append(preflight.tokenizer_config)
    config = join_tokenizer_configs(configs)
    return {TOKENIZER: preflight.tokenizer_json, TOKENIZER_CONFIG: config.to_json()}


def _has_divided_chats(run: PipelineRun, encoded: EncodedInput) -> bool:
    """Whether a document's sequences may lie in different rows. It tells the user if need be."""
    if run.preflight.each_turn:
        return True
    count = encoded.ledger.divided_chats
    if not count:
        return False
    for source in run.sources:
        if source.shape and source.shape.grouped:
            raise PackprepError(
                f"{count:,} chats need several sequences, which may lie in different rows, and "
                f"{source.path} holds groups, whose sequences may not. Build them apart."
            )
    note = (
        f"{count:,} of {encoded.record_count:,} chats became several sequences, since in one the "
        "template would drop a part of a trained turn."
    )
    if run.could_share_prefixes:
        note += " --share-prefixes would store their history once."
    run.observer.note(note)
    return True


def _set_measured_seq_len(selection: Selection) -> None:
    """Makes the rows of both datasets just long enough for the longest record of either."""
    seq_len = selection.measured_seq_len
    for side in selection.sides:
        side.options = replace(side.options, seq_len=seq_len)


def _shard_columns(run: PipelineRun, encoded: EncodedInput) -> list[Column]:
    """Returns the columns that any document had, each with the narrowest type that holds it."""
    tokenizer = run.conversion.tokenizer
    if tokenizer and encoded.max_token_id >= tokenizer.vocab_size:
        raise PackprepError(
            f"The input holds token id {encoded.max_token_id:,}, but {tokenizer.name} has only "
            f"{tokenizer.vocab_size:,} tokens. Use the tokenizer that made the ids."
        )
    vocab_size = tokenizer.vocab_size if tokenizer else encoded.max_token_id + 1
    dtypes = encoded.dtypes | {
        INPUT_IDS.name: "uint16" if vocab_size <= 1 << 16 else INPUT_IDS.dtype,
        DOC_IDS.name: DOC_IDS.dtype,
        DOC_OFFSETS.name: DOC_OFFSETS.dtype,
    }
    present = [column for column in run.conversion.columns if column.name in dtypes]
    return [replace(column, dtype=dtypes[column.name]) for column in present]


def _pack_and_write(
    run: PipelineRun,
    columns: list[Column],
    each_turn: bool,
    tokenizer_files: dict[str, bytes],
    encoded: EncodedInput,
    last: bool,
) -> FinishedDataset:
    """Makes one dataset. Only the `last` one deletes the encoded tokens as it goes."""
    runtime = run.runtime
    with run.observer.stage("Packing", encoded.segment_count, "segments") as advance:
        groups = pack_all(runtime, encoded.chunks, encoded.options, encoded.columns, advance)
    rows = row_ledger(groups)
    if rows.shared_tokens:
        columns = [*columns, PREFIX_LENGTHS, PREFIX_PARENTS]
    written = write_all(runtime, encoded, groups, columns, delete_tokens=last)

    for name, content in tokenizer_files.items():
        # Publishing moves the file away, so each dataset needs a copy.
        path = f"{SHARED}/{'last' if last else 'first'}-{name}"
        write_whole(runtime.work / path, content)
        info = FileInfo(name=name, bytes=len(content), checksum=checksum_of(content))
        written.add_file(info, path)

    entries = _requested_entries(run)
    entries["options"] = encoded.options.to_json()  # The row length may have been measured since.
    entries["inputs"] = [
        replace(source.info(), records=encoded.source_records[number])
        for number, source in enumerate(run.sources)
    ]
    kept_names = {column.name for column in run.conversion.kept}
    repacked_checksums = []
    for repacked in run.preflight.repacked:
        repacked_checksums += repacked.file_checksums
    manifest = Manifest(
        **entries,
        packprep_version=__version__,
        required_features=tuple(sorted({column.feature for column in columns if column.feature})),
        groups=any(source.shape and source.shape.grouped for source in run.sources),
        each_turn=each_turn,
        kept_columns=tuple(column for column in columns if column.name in kept_names),
        max_row_keys=rows.max_row_keys if rows.shared_tokens else 0,
        repacked_checksums=tuple(repacked_checksums),
        shards=written.shards,
        files=written.files,
        stats=compute_statistics(encoded, groups, written, is_text=run.kind == "text"),
    )
    return FinishedDataset(manifest, written.working_paths)


def _requested_entries(run: PipelineRun) -> dict[str, Any]:
    """Returns the manifest's entries that are known before any work is done."""
    return {
        "kind": run.kind,
        "labelled": any(source.shape and source.shape.labelled for source in run.sources),
        "options": run.options.to_json(),
        "excluded_checksum": digest(run.excluded_ids) if run.excluded_ids else None,
        "seen_progress": run.seen_progress,
        "processor": run.conversion.processor,
        "tokenizer": run.conversion.tokenizer,
        "template": run.preflight.template,
        "inputs": [source.info() for source in run.sources],
    }


def _changed_entries(old: Manifest, run: PipelineRun) -> list[str]:
    """Names all in which the old dataset differs from the one that this run would build."""
    requested = _requested_entries(run)
    stored = replace(
        old,
        inputs=[replace(entry, records=0) for entry in old.inputs],
        options=_comparable_options(old, requested["options"]),
    )
    changed = []
    for name, value in requested.items():
        # They are compared as JSON, because 0 == False in Python but not always in a template.
        if fingerprint(value) != fingerprint(getattr(stored, name)):
            changed.append(name.replace("_", " "))
            if name == "options":
                changed[-1] += f" ({describe_changes(stored.options, value)})"
    return changed


def _require_up_to_date(
    old: Manifest, changed: list[str], run: PipelineRun, folder: Location
) -> None:
    if changed:
        raise PackprepError(
            f"{folder} already holds a dataset, which differs in its "
            f"{' and '.join(changed)}. Pass --overwrite to replace it, or use another folder."
        )
    flags = _flags_that_allow_losses(old, run)
    if flags:
        raise PackprepError(
            f"{folder} already holds a dataset of this input, but packprep {old.packprep_version} "
            "built it with a warning of a loss or a doubt that is no longer passed over. Pass "
            f"{' '.join(flags)} to keep it as it is, or --overwrite to build it again."
        )


def _comparable_options(old: Manifest, requested: dict[str, Any]) -> dict[str, Any]:
    """Returns the dataset's options, spelled like the requested ones where both give its rows."""
    options = dict(old.options)
    # By default, 0.1 and 0.2 warned where a strict build stops, and they dropped long records.
    options.setdefault("strict", requested["strict"])
    dropped_long_records = options["overflow"] is None and not old.stats.documents.split
    if dropped_long_records and requested["overflow"] == "drop":
        options["overflow"] = "drop"
    # A length that was measured equals the same length given, and any length still to be measured.
    if "automatic_seq_len" not in requested:
        options.pop("automatic_seq_len", None)
    elif "automatic_seq_len" in options:
        options["seq_len"] = requested["seq_len"]
    return dict(sorted(options.items()))


def _flags_that_allow_losses(old: Manifest, run: PipelineRun) -> list[str]:
    """Returns the flags without which this run would stop at what 0.1 or 0.2 only warned of."""
    options = run.options
    # What the inputs had lost before they were repacked stops no build.
    inherited = [manifest.stats for manifest in run.preflight.repacked]
    flags = []
    if options.strict and "strict" not in old.options:
        notes = set(old.stats.notes).difference(*(stats.notes for stats in inherited))
        has_losses = any(phrase in note for note in notes for phrase in _STORED_LOSS_PHRASES)
        typed_controls = old.stats.notes[TYPED_CONTROLS] if TYPED_CONTROLS in notes else 0
        may_be_formatted = typed_controls >= MIN_FORMATTED_SHARE * old.stats.documents.read
        if run.doubts or has_losses:
            flags.append("--no-strict")
        elif may_be_formatted and options.special_tokens is None:
            flags.append("--special-tokens text")
    too_long_before = sum(stats.drop_reasons.get(TOO_LONG, 0) for stats in inherited)
    if options.stops_at_long_records and old.stats.drop_reasons.get(TOO_LONG, 0) > too_long_before:
        flags.append("--overflow drop")
    return flags


def _document_options(function: Any) -> None:
    """Puts the options in place of `**keywords`, where `help()` and editors find them."""
    signature = inspect.signature(function)
    *parameters, _keywords = signature.parameters.values()
    lines = [function.__doc__ or ""]
    for keyword, option in OPTIONS.items():
        parameters.append(
            inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=option.default)
        )
        lines.append(f"    {keyword} ({option.metavar or 'bool'}): {option.help}")
    function.__signature__ = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join(lines)


_document_options(build)

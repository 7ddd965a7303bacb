"""`check_model`: proves on real rows that a model keeps packed segments apart.

It first asks whether the model suits the dataset at all, by its tokenizer, its positions, its
embeddings and its image processor. Then it samples a batch, has `measure` run it packed and one
segment at a time, and names the likely cause of any difference.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packprep.adapters.transformers import first_position
from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import IMAGE_IDS, IMAGES, INPUT_IDS, PREFIX_LENGTHS, SHARED_PREFIXES
from packprep.formats.segments import Segments, ranges, starts_of, take_segments
from packprep.images.reference import find_other_pixels, load_image_processor
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.rows import RowSource
from packprep.models.heads import has_head, is_classifier
from packprep.models.measure import measure
from packprep.models.prepare import prepared_backend
from packprep.models.vocabulary import load_model_tokenizer, vocabulary_clash
from packprep.tensors import features

_PREPARE = "Call packprep.prepare(model) (here: --prepare)."
_FIGURES = """\
  sample   {tokens:,} tokens in {segments} segments
  loss     {packed_loss:.6f} packed, {separate_loss:.6f} one by one
  logits   differ by {logit_error:.1e} of their spread (limit {tolerance:.0e})
  gradient differs by {gradient_error:.1e} of its size (limit {gradient_limit:.0e})
  leak     changing one segment moves another by {leak:.1e} (limit {leak_limit:.0e})"""


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """What `check_model` returns. It is true if the model passed, and prints as a summary.

    problems: the likely causes of a failure, each with its fix.
    notes: what was not compared, and ways to go wrong with a model that passes.
    figures: the losses, errors and limits by name; empty if the model could not be run.
    """

    problems: list[str]
    notes: list[str]
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = ["PASS: packed equals one by one" if self.passed else "FAIL"]
        if self.figures:
            lines.append(_FIGURES.format_map(self.figures))
        lines += [f"Likely cause: {problem}" for problem in self.problems]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines)


def check_model(
    model: Any, dataset: PackedDataset, *, tokenizer: Any = None, max_tokens: int | None = None
) -> CheckReport:
    """Runs real segments through a model, packed and one by one, and returns a `CheckReport`.

    model: a transformers model as you will train it, prepared or not, but not yet wrapped in DDP.
    dataset: a `PackedArrowDataset` or a mix.
    tokenizer: to compare with the dataset's; by default the one stored with the model, if any.
    max_tokens: the length of the batch; give that of yours. By default a row's, within 1,024 and
        16,384. One segment takes at most half of it, but with images or shared prefixes
        segments stay whole.
    """
    if not hasattr(model, "config") or not hasattr(model, "get_input_embeddings"):
        raise UsageError("check_model takes a transformers model, not yet wrapped in DDP.")
    if isinstance(tokenizer, str):
        raise UsageError("check_model takes a loaded tokenizer, not its name.")
    source = source_of(dataset, "check_model")
    problems, notes = compare_tokenizers(model, source, tokenizer)
    report = CheckReport(problems=problems, notes=notes)

    longest, long_row = _find_longest_segment(source)
    max_positions = _check_positions(model, longest, report) or source.layout.seq_len
    if max_tokens is None:
        max_tokens = _default_max_tokens(model.config.get_text_config(), source.layout.seq_len)
    batch = _sample_batch(source, long_row, max_tokens, max_positions)
    obstacle = _why_it_cannot_run(model, source, batch)
    if obstacle:
        report.problems.append(obstacle)
        return report
    _check_image_processor(model, source, batch, report)
    report.notes.extend(_usage_notes(model))

    is_prepared = prepared_backend(model) is not None
    batch = batch.to(model.get_input_embeddings().weight.device)
    try:
        report.figures.update(measure(model, batch, partial(_read_images, source)))
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"{len(batch.input_ids):,} tokens do not fit in memory. Lower --max-tokens."
        ) from error
    except Exception as error:  # Whatever stops the model here would stop training too.
        report.problems.append(f"the model raised {type(error).__name__}: {error}")
        if not is_prepared:
            report.problems.append(f"it is not prepared. {_PREPARE}")
        return report
    problem = _diagnose(report.figures, is_prepared)
    if problem:
        report.problems.append(problem)
    return report


def _diagnose(figures: dict[str, float], is_prepared: bool) -> str | None:
    remedy = "Train it on padded batches." if is_prepared else _PREPARE
    if not np.isfinite(list(figures.values())).all():
        return "the model's output is not finite. Check its weights. In 16 bits, try float32."
    if figures["leak"] > figures["leak_limit"]:
        cause = "It has layers that packprep cannot isolate. " if is_prepared else ""
        return f"segments see each other. {cause}{remedy}"
    if figures["logit_error"] > figures["tolerance"]:
        return (
            "no segment sees another, but packing changes the logits. The model may ignore or "
            f"renumber position_ids, or scale by the batch's length. {remedy}"
        )
    loss_error = abs(figures["packed_loss"] - figures["separate_loss"])
    if loss_error > figures["tolerance"] * max(figures["separate_loss"], 1):
        return "the logits agree but the model's own loss does not. Compute it from the logits."
    if figures["gradient_error"] > figures["gradient_limit"]:
        return (
            "the logits agree but the gradients do not. A kernel or a patch has a wrong backward "
            "pass: check again with another attention backend, and without patches."
        )
    return None


def _usage_notes(model: Any) -> list[str]:
    """Ways to go wrong with a model that passes."""
    notes = []
    if prepared_backend(model) is None:
        notes.append(
            "the model was checked as it would run exported rows. It takes packprep's own batches "
            "only after packprep.prepare(model) (here: --prepare)."
        )
    if any(has_head(module, "ForMaskedLM") for module in model.modules()):
        notes.append(
            "the batch's labels are for next-token prediction. A masked language model would learn "
            "to copy its input from them, so mask the inputs and set the labels yourself."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        notes.append("no parameter is trained, so gradients were not compared.")
    return notes


# Whether the model suits the dataset

# This many rows are read in the search for an id that the model has no embedding for.
_ROWS_SEARCHED_FOR_IDS = 100_000


def compare_tokenizers(
    model: Any, source: RowSource, tokenizer: Any
) -> tuple[list[str], list[str]]:
    """Returns problems and notes. Without `tokenizer`, it looks for one with the model's files."""
    stored = source.layout.tokenizer
    if stored is None:
        return [], ["the dataset was built from ids, so tokenizers were not compared."]
    if tokenizer is None:
        tokenizer = load_model_tokenizer(model.config.name_or_path)
    if tokenizer is None:
        return [], ["no tokenizer was found with the model, so tokenizers were not compared."]
    clash = vocabulary_clash(stored, tokenizer.get_vocab())
    if clash is None:
        return [], []
    problem = (
        f"the dataset's tokenizer, {stored.name}, is not the model's: {clash}. "
        "Build again with the model's own as --tokenizer."
    )
    return [problem], []


def _check_positions(model: Any, longest: int, report: CheckReport) -> int | None:
    """Reports a segment that is too long. Returns the longest that the model takes, if it says."""
    table_size = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(table_size, int) or table_size < 1:
        return None
    limit = table_size - first_position(model.config)
    if longest > limit:
        # A learned table of positions ends there, or up to two rows later. RoPE merely gets worse.
        has_table = any(
            isinstance(module, torch.nn.Embedding)
            and module is not model.get_input_embeddings()
            and 0 <= module.num_embeddings - table_size <= 2
            for module in model.modules()
        )
        findings = report.problems if has_table else report.notes
        findings.append(
            f"the data has a segment of {longest:,} tokens, and the model has {limit:,} positions. "
            f"Build with --max-doc-len {limit}."
        )
    return limit


def check_fit(model: Any, source: RowSource, tokenizer: Any) -> CheckReport:
    """Compares the tokenizers, the positions and the embeddings, without running the model."""
    problems, notes = compare_tokenizers(model, source, tokenizer)
    report = CheckReport(problems=problems, notes=notes)
    longest, _ = _find_longest_segment(source)
    _check_positions(model, longest, report)
    obstacle = _why_ids_do_not_fit(model, source, largest_seen=0)
    if obstacle:
        report.problems.append(obstacle)
    return report


def _why_ids_do_not_fit(model: Any, source: RowSource, largest_seen: int) -> str | None:
    num_embeddings = len(model.get_input_embeddings().weight)
    largest_id = max(largest_seen, _largest_id(source, num_embeddings))
    if largest_id >= num_embeddings:
        return (
            f"the data holds token id {largest_id:,}, and the model has {num_embeddings:,} "
            "embeddings. Build with the model's own tokenizer, or resize the embeddings."
        )
    return None


def _why_it_cannot_run(model: Any, source: RowSource, batch: PackedBatch) -> str | None:
    obstacle = _why_ids_do_not_fit(model, source, int(batch.input_ids.max()))
    if obstacle or prepared_backend(model) is not None:
        return obstacle
    if features(batch):
        names = " and ".join(features(batch)).replace("_", " ")
        return f"the dataset has {names}, which only a prepared model honours. {_PREPARE}"
    if is_classifier(model):
        return f"it gives one score for the whole batch, not one a segment. {_PREPARE}"
    return None


def _largest_id(source: RowSource, num_embeddings: int) -> int:
    """Reads rows only if the vocabulary does not rule out an id beyond the embeddings."""
    if source.tokenizer and source.tokenizer.vocab_size <= num_embeddings:
        return source.tokenizer.vocab_size - 1
    row_ids = source.row_ids(np.arange(min(len(source), _ROWS_SEARCHED_FOR_IDS)), None)
    rows = (_read_row(source, row_id) for row_id in row_ids.tolist())
    return max(int(row.per_token[INPUT_IDS.name].max()) for row in rows)


def _check_image_processor(
    model: Any, source: RowSource, batch: PackedBatch, report: CheckReport
) -> None:
    processor = source.layout.processor
    if batch.image_ids is None or not processor:
        return
    image_processor = load_image_processor(model.config.name_or_path, processor)
    if image_processor is None:
        report.notes.append(
            "no image processor was found with the model, so pixels were not compared."
        )
        return
    name = find_other_pixels(image_processor, processor, _read_images(source, batch.image_ids))
    if name is not None:
        report.problems.append(
            f"the model's image processor makes other {name} than the dataset's. "
            "Build again with the model's own name or folder as --tokenizer."
        )


# The sample

# A leak in both directions shows only with a segment on either side of the one that is changed.
_MIN_SEGMENTS = 3
_MIN_TOKENS = 32
_ROWS_SEARCHED_FOR_FEATURES = 10_000
# The counts of this many rows are searched for long segments, and the costliest rows are read.
_ROWS_SEARCHED_FOR_LENGTH = 2**20
_COSTLIEST_ROWS = 256
# The sample's rows come from the stream that this key shuffles.
_SHUFFLE_KEY = (0,)


def _default_max_tokens(config: Any, seq_len: int) -> int:
    max_tokens = min(max(seq_len, 1024), 16_384)
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 goes wrong only from here on.
        return max(max_tokens, config.floor_scale + 1024)
    return max_tokens


def _find_longest_segment(source: RowSource) -> tuple[int, int]:
    """Returns its length with any prefix, and its row."""
    # Long segments are in the rows that cost the most attention.
    row_ids = source.row_ids(np.arange(min(len(source), _ROWS_SEARCHED_FOR_LENGTH)), None)
    by_cost = row_ids[np.argsort(source.row_counts(row_ids)["squared_lengths"])]
    longest_by_row = {
        row_id: int(_sequence_lengths(_read_row(source, row_id)).max())
        for row_id in sorted(by_cost[-_COSTLIEST_ROWS:].tolist())
    }
    long_row = max(longest_by_row, key=lambda row_id: longest_by_row[row_id])
    return longest_by_row[long_row], long_row


def _sample_batch(
    source: RowSource, long_row: int, max_tokens: int, max_positions: int
) -> PackedBatch:
    if max_tokens < _MIN_TOKENS:
        raise UsageError(f"max_tokens is {max_tokens}. Give {_MIN_TOKENS} or more.")
    if source.layout.features & {IMAGES, SHARED_PREFIXES}:
        segments = _sample_whole_segments(source, long_row, max_tokens)
    else:
        segments = _sample_cut_segments(source, long_row, max_tokens, max_positions)
    batch = assemble(segments, source.layout, pixels=source.make_pixels(segments))
    if batch.num_targets == 0:
        raise PackprepError("The sampled rows have no targets, so there is no loss to compare.")
    return batch


def _sample_cut_segments(
    source: RowSource, long_row: int, max_tokens: int, max_positions: int
) -> Segments:
    """The segments of some random rows and then the longest one, cut to fit `max_tokens`."""
    # A dataset of very few rows comes round again.
    num_candidates = max(min(len(source), max_tokens), _MIN_SEGMENTS)
    row_ids = source.row_ids(np.arange(num_candidates), _SHUFFLE_KEY)
    counts = source.row_counts(row_ids)
    num_rows = max(int(np.searchsorted(counts["tokens"].cumsum(), max_tokens)) + 1, _MIN_SEGMENTS)
    (pool,) = source.read_rows([*row_ids[:num_rows].tolist(), long_row])
    num_random = int(counts["segments"][:num_rows].sum())

    # Windows, chunks and scaled positions act only on long segments, so the longest comes first in
    # the budget, and the random ones fill the rest.
    longest = num_random + pool.lengths[num_random:].argmax()
    max_length = min(max_positions, max_tokens // 2)
    room = max_tokens - min(pool.lengths[longest], max_length)
    running_total = pool.lengths[:num_random].clip(max=max_length).cumsum()
    num_fitting = int(np.searchsorted(running_total, room, side="right"))
    chosen = np.append(np.arange(max(num_fitting, _MIN_SEGMENTS)), longest)
    while pool.lengths[chosen].clip(max=max_length).sum() > max_tokens:
        max_length -= 1

    # A segment keeps its end, where a chat's targets are.
    lengths = pool.lengths[chosen].clip(max=max_length)
    return take_segments(pool, chosen, pool.lengths.cumsum()[chosen] - lengths, lengths)


def _sample_whole_segments(source: RowSource, long_row: int, max_tokens: int) -> Segments:
    """The first segments of some rows. A cut would split an image, or take away a prefix."""
    num_candidates = min(max(len(source), _MIN_SEGMENTS), _ROWS_SEARCHED_FOR_FEATURES)
    candidates = source.row_ids(np.arange(num_candidates), _SHUFFLE_KEY).tolist()
    row_ids: list[int] = []
    counts: list[int] = []
    room = max_tokens
    for row_id in (long_row, *candidates):
        row = _read_row(source, row_id)
        (with_feature,) = _has_image_or_prefix(row).nonzero()
        if not len(with_feature):
            continue
        count = int(np.searchsorted(row.lengths.cumsum(), room, side="right"))
        if sum(counts) < _MIN_SEGMENTS:  # These are needed whatever the budget.
            count = max(count, with_feature[0] + 1)
        if not count:
            break
        row_ids.append(row_id)
        counts.append(count)
        room -= row.lengths[:count].sum()
    if not row_ids:
        raise PackprepError(
            f"None of {len(candidates):,} rows has an image or a shared prefix. Check the model on "
            "a dataset in which they are common."
        )
    ((pool, segments_per_row),) = source.read_batches(row_ids)
    chosen = ranges(starts_of(np.array(segments_per_row)), np.array(counts))
    return take_segments(pool, chosen, starts_of(pool.lengths)[chosen], pool.lengths[chosen])


def _has_image_or_prefix(segments: Segments) -> np.ndarray:
    image_ids = segments.per_token.get(IMAGE_IDS.name)
    if image_ids is None:
        return _sequence_lengths(segments) > segments.lengths
    return np.maximum.reduceat(image_ids, starts_of(segments.lengths)) > 0


def _sequence_lengths(segments: Segments) -> np.ndarray:
    return segments.lengths + segments.per_segment.get(PREFIX_LENGTHS.name, 0)


def _read_row(source: RowSource, row_id: int) -> Segments:
    return source.read_rows([row_id])[0]


def _read_images(source: RowSource, image_ids: Tensor) -> list[bytes]:
    return [source.read_image(image_id) for image_id in image_ids[image_ids > 0].tolist()]

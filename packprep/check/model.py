"""Proves on real rows that a model keeps packed segments apart."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from packprep.adapters.prepared.heads import has_head
from packprep.adapters.prepared.model import is_prepared
from packprep.adapters.prepared.recurrent import find_mixers
from packprep.check.fit import compare_positions, compare_tokenizers, largest_id
from packprep.check.images import compare_processors
from packprep.check.measure import OneScoreError, measure
from packprep.check.sample import longest_segment, sample_batch
from packprep.errors import UsageError
from packprep.loader.dataset import PackedDataset, source_of
from packprep.tensors import features

_PREPARE = "Call packprep.prepare(model) (here: --prepare)."
_RECURRENT = ("mamba", "conv", "rwkv", "recurrent", "deltanet", "lstm", "lightning")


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
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


_FIGURES = """\
  sample   {tokens:,} tokens in {segments} segments
  loss     {packed_loss:.6f} packed, {separate_loss:.6f} one by one
  logits   differ by {logit_error:.1e} of their spread (limit {tolerance:.0e})
  gradient differs by {gradient_error:.1e} of its size (limit {gradient_limit:.0e})
  leak     changing one segment moves another by {leak:.1e} (limit {leak_limit:.0e})"""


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
    longest, long_row = longest_segment(source)
    problems, notes = compare_tokenizers(model, source, tokenizer)
    limit, position_problems, position_notes = compare_positions(model, source, longest)
    problems, notes = problems + position_problems, notes + position_notes

    if max_tokens is None:
        max_tokens = _default_tokens(model.config.get_text_config(), source.layout.seq_len)
    batch = sample_batch(source, long_row, max_tokens, limit)
    embeddings = model.get_input_embeddings().weight
    top = max(int(batch.input_ids.max()), largest_id(source, len(embeddings)))
    if top >= len(embeddings):
        problems.append(
            f"the data holds token id {top:,}, and the model has {len(embeddings):,} embeddings. "
            "Build with the model's own tokenizer, or resize the embeddings."
        )
        return CheckReport(problems=problems, notes=notes)

    if (needs := features(batch)) and not is_prepared(model):
        what = " and ".join(needs).replace("_", " ")
        problems.append(f"the dataset has {what}, which only a prepared model honours. {_PREPARE}")
        return CheckReport(problems=problems, notes=notes)
    image_problems, image_notes = compare_processors(model, source, batch.image_ids)
    problems, notes = problems + image_problems, notes + image_notes

    batch = batch.to(embeddings.device)
    notes += _usage_notes(model)
    try:
        figures = measure(model, batch, source)
    except OneScoreError:
        problems.append(f"it gives one score for the whole batch, not one a segment. {_PREPARE}")
        return CheckReport(problems=problems, notes=notes)
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"{len(batch.input_ids):,} tokens do not fit in memory. Lower --max-tokens."
        ) from error
    except Exception as error:  # Whatever stops the model here would stop training too.
        problems.append(f"the model raised {type(error).__name__}: {error}")
        if not is_prepared(model) and find_mixers(model):
            problems.append(f"its recurrent or convolution layers need isolating. {_PREPARE}")
        return CheckReport(problems=problems, notes=notes)
    return CheckReport(problems=problems + _diagnose(model, figures), notes=notes, figures=figures)


def _default_tokens(config: Any, seq_len: int) -> int:
    tokens = min(max(seq_len, 1024), 16_384)
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 goes wrong only from here on.
        return max(tokens, config.floor_scale + 1024)
    return tokens


def _usage_notes(model: Any) -> Iterator[str]:
    """Ways to go wrong with a model that passes."""
    if not is_prepared(model):
        yield (
            "the model was checked as it would run exported rows. It takes packprep's own batches "
            "only after packprep.prepare(model) (here: --prepare)."
        )
    if any(has_head(module, "ForMaskedLM") for module in model.modules()):
        yield (
            "the batch's labels are for next-token prediction. A masked language model would learn "
            "to copy its input from them, so mask the inputs and set the labels yourself."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        yield "no parameter is trained, so gradients were not compared."


def _diagnose(model: Any, figures: dict[str, float]) -> list[str]:
    if not np.isfinite(list(figures.values())).all():
        return ["the model's output is not finite. Check its weights, or try float32."]
    if figures["leak"] > figures["leak_limit"]:
        return [f"segments see each other. {_why_it_leaks(model)}"]
    remedy = "Train it on padded batches." if is_prepared(model) else _PREPARE
    if figures["logit_error"] > figures["tolerance"]:
        return [
            "no segment sees another, but packing changes the logits. The model may ignore or "
            f"renumber position_ids, or scale by the batch's length. {remedy}"
        ]
    gap = abs(figures["packed_loss"] - figures["separate_loss"])
    if gap > figures["tolerance"] * max(figures["separate_loss"], 1):
        return ["the logits agree but the model's own loss does not. Compute it from the logits."]
    if figures["gradient_error"] > figures["gradient_limit"]:
        return [
            "the logits agree but the gradients do not. A kernel or a patch has a wrong backward "
            "pass: check again with another attention backend, and without patches."
        ]
    return []


def _why_it_leaks(model: Any) -> str:
    if is_prepared(model):
        return "It has layers that packprep cannot isolate. Train it on padded batches."
    # GPT-2's Conv1D is a linear layer, and a vision tower's convolutions see no text.
    layers = {type(module).__name__ for module in model.modules()} - {"Conv1D", "Conv2d", "Conv3d"}
    if any(word in name.lower() for name in layers for word in _RECURRENT):
        return f"Its recurrent or convolution layers carry state across boundaries. {_PREPARE}"
    attention = model.config._attn_implementation
    if getattr(model, "_supports_attention_backend", False):
        return f"Its {attention} attention gets no boundaries. {_PREPARE}"
    return "Its attention takes no boundaries from the batch. Train it on padded batches."

"""Proves on real rows that a model keeps packed segments apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packprep.adapters.transformers_attention import NAME, UnbuiltPackprepMask
from packprep.adapters.transformers_inputs import model_positions
from packprep.check.fit import compare_positions, compare_tokenizers, largest_id
from packprep.check.sample import longest_segment, sample_batch
from packprep.errors import UsageError
from packprep.loader.batch import PackedBatch
from packprep.loader.dataset import PackedDataset, source_of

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
            lines.append(_FIGURES.format(**self.figures))
        lines += [f"Likely cause: {problem}" for problem in self.problems]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


_FIGURES = """\
  sample   {tokens:,} tokens in {segments} segments
  loss     {packed_loss:.6f} packed, {separate_loss:.6f} one by one
  logits   differ by {logit_error:.1e} of their spread (limit {tolerance:.0e})
  leak     changing one segment moves another by {leak:.1e} (limit {leak_limit:.0e})"""


def check_model(
    model: Any, dataset: PackedDataset, *, tokenizer: Any = None, max_tokens: int = 1024
) -> CheckReport:
    """Runs real segments through a model, packed and one by one, and returns a `CheckReport`.

    model: a transformers model, not yet wrapped in DDP.
    dataset: a `PackedArrowDataset` or a mix.
    tokenizer: to compare with the dataset's; by default the one stored with the model, if any.
    max_tokens: shared by up to 16 segments. Raise it to reach a long sliding window.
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

    batch = sample_batch(source, long_row, max_tokens, limit)
    embeddings = model.get_input_embeddings().weight
    top = max(int(batch.input_ids.max()), largest_id(source, len(embeddings)))
    if top >= len(embeddings):
        problems.append(
            f"the data holds token id {top:,}, and the model has {len(embeddings):,} embeddings. "
            "Build with the model's own tokenizer, or resize the embeddings."
        )
        return CheckReport(problems=problems, notes=notes)

    batch = batch.to(embeddings.device)
    notes += _usage_notes(model, batch)
    try:
        with _evaluating(model):
            figures = _measure(model, batch)
    except Exception as error:  # Whatever stops the model here would stop training too.
        problems.append(f"the model raised {type(error).__name__}: {error}")
        if UnbuiltPackprepMask.__name__ in str(error):
            problems.append(f"it computes attention itself, so it cannot use the {NAME} backend.")
        return CheckReport(problems=problems, notes=notes)
    return CheckReport(problems=problems + _diagnose(model, figures), notes=notes, figures=figures)


def _usage_notes(model: Any, batch: PackedBatch) -> Iterator[str]:
    """Ways to go wrong with a model that passes."""
    if model_positions(batch.position_ids, model.config) is not batch.position_ids:
        yield (
            "this model numbers positions its own way: use for_transformers(model.config), and "
            "give collate_for_transformers the config. SFTTrainer cannot pass it, and may then "
            f'leak between segments unless attn_implementation is "{NAME}".'
        )
    if any(kind.__name__.endswith("ForMaskedLM") for kind in map(type, model.modules())):
        yield (
            "the batch's labels are for next-token prediction. A masked language model would learn "
            "to copy its input from them, so mask the inputs and set the labels yourself."
        )


def _measure(model: Any, batch: PackedBatch) -> dict[str, float]:
    bounds = pairwise(batch.cu_seqlens.tolist())
    spans = [slice(*span) for span, doc in zip(bounds, batch.doc_ids, strict=True) if doc >= 0]
    packed = model(**batch.for_transformers(model.config))
    logits = packed.logits[0]

    errors, separate_loss = [], 0.0
    with _reference_attention(model):
        for span in spans:
            alone = model(input_ids=batch.input_ids[None, span], labels=batch.labels[None, span])
            errors.append(_distance(logits[span], alone.logits[0]))
            if targets := int((batch.labels[span] >= 0).sum()):
                separate_loss += float(alone.loss) * targets / batch.num_targets

    # The second segment, so that leaks in both directions show.
    ids, changed = batch.input_ids.clone(), spans[1]
    ids[changed] = (ids[changed] - 1) % max(int(ids.max()), 2)
    inputs = replace(batch, input_ids=ids).for_transformers(model.config)
    moved = model(**inputs).logits[0]
    leak = torch.cat([_distance(moved[s], logits[s]) for s in spans if s is not changed]).max()

    coarse = torch.is_autocast_enabled(logits.device.type) or any(
        parameter.element_size() < 4 for parameter in model.parameters()
    )
    tolerance = 0.2 if coarse else 1e-3  # Sound GPT-2s reach 0.08 in bfloat16.
    # Routing to experts regroups tokens, which moves the rest by rounding. The first segment
    # shows how large rounding is in this model.
    routed = any("expert" in name or "moe" in name for name, _ in model.named_modules())
    rounding = float(errors[0].max()) if routed else 0.0
    return {
        "tokens": sum(span.stop - span.start for span in spans),
        "segments": len(spans),
        "packed_loss": float(packed.loss),
        "separate_loss": separate_loss,
        "logit_error": float(torch.cat(errors).mean() if coarse else torch.cat(errors).max()),
        "tolerance": tolerance,
        "leak": float(leak),
        "leak_limit": min(max(10 * rounding, 1e-5), tolerance),
    }


def _distance(logits: Tensor, reference: Tensor) -> Tensor:
    """Per token, relative to the spread of its logits."""
    reference = reference.float()
    return (logits.float() - reference).square_().mean(-1).sqrt() / reference.std(-1)


def _diagnose(model: Any, figures: dict[str, float]) -> list[str]:
    if not np.isfinite(list(figures.values())).all():
        return ["the model's output is not finite. Check its weights, or try float32."]
    if figures["leak"] > figures["leak_limit"]:
        return [f"segments see each other. {_why_it_leaks(model)}"]
    if figures["logit_error"] > figures["tolerance"]:
        return [
            "no segment sees another, but packing changes the logits. The model may ignore or "
            "renumber position_ids, or scale them by the batch's length. Use padded batches."
        ]
    gap = abs(figures["packed_loss"] - figures["separate_loss"])
    if gap > figures["tolerance"] * max(figures["separate_loss"], 1):
        return ["the logits agree but the model's own loss does not. Compute it from the logits."]
    return []


def _why_it_leaks(model: Any) -> str:
    # GPT-2's Conv1D is a linear layer, and a vision tower's convolutions see no text.
    layers = {type(module).__name__ for module in model.modules()} - {"Conv1D", "Conv2d", "Conv3d"}
    if any(word in name.lower() for name in layers for word in _RECURRENT):
        return (
            "Its recurrent or convolution layers carry state across boundaries. If they take "
            "seq_idx, install their GPU kernels and check again; otherwise use padded batches."
        )
    attention = model.config._attn_implementation
    if attention != NAME and getattr(model, "_supports_attention_backend", False):
        return (
            f"Its {attention} attention gets no boundaries. Call packprep.register_attention() and "
            f'load it with attn_implementation="{NAME}" (here: --attention {NAME}).'
        )
    return "Its attention takes no boundaries from the batch. Train it on padded batches."


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _reference_attention(model: Any) -> Iterator[None]:
    """Our backend must not be its own yardstick: an option that it missed would go unseen."""
    ours = model.config._attn_implementation == NAME
    if ours:
        model.set_attn_implementation("eager")
    try:
        yield
    finally:
        if ours:
            model.set_attn_implementation(NAME)

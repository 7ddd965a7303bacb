"""Runs a batch packed and one segment at a time, and measures how the two differ.

Three things are measured: the logits and the loss, the gradients, and how far changing one segment
moves the others. `check` draws the conclusion.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from packprep.adapters.guards import unguard_inputs
from packprep.adapters.transformers import batch_inputs
from packprep.formats.columns import IGNORE
from packprep.images.reference import restore_image_tokens, sample_image_arguments
from packprep.models.attention import ATTENTION_NAME
from packprep.models.heads import has_head, is_classifier
from packprep.models.prepare import find_models, prepared_backend
from packprep.tensors import PADDING_DOC, BatchTensors, sequence_places

# Gradients are compared for the smallest parameters, up to this many numbers. That takes in every
# layer's norms, through which all of the backward pass flows, and costs no copy of a large model.
_WATCHED_NUMBERS = 2**25
# On a CPU, layers keep their activations until these pass this many bytes, and the rest are
# recomputed. A GPU has little memory to spare, and recomputes them in no time.
_KEPT_BYTES = 3 << 30


class _SampledSegment(NamedTuple):
    """Where one real segment lies in the batch."""

    tokens: slice
    # These are the places of its whole sequence, with any shared prefix.
    sequence: Tensor
    # These are its rows of the packed logits. A classifier has one row for a segment.
    logits: slice


def measure(
    model: Any, batch: BatchTensors, read_images: Callable[[Tensor], list[bytes]]
) -> dict[str, float]:
    """Returns the figures of a `CheckReport`. `read_images` gives the files of some `image_ids`."""
    segments = _real_segments(model, batch)
    parameters = _watched_parameters(model)
    activations = _Activations(_KEPT_BYTES if batch.input_ids.is_cpu else 0)
    with _evaluating(model, activations):
        logits, packed_loss = _run_packed(model, batch)
        gradients = _gradients(packed_loss, parameters)

        distances, spreads = [], []
        separate_loss = 0.0
        separate_gradients = [torch.zeros_like(gradient) for gradient in gradients]
        with _eager_attention(model):
            for segment in segments:
                activations.begin_pass()
                alone, loss = _run_alone(model, batch, segment, read_images)
                distances.append(_distance(logits[segment.logits], alone))
                # In an untrained model, the pad token's logits are all zero.
                spreads.append(alone.float().std(-1, correction=0).clamp(min=1e-6))
                separate_loss += loss.item()
                for total, share in zip(
                    separate_gradients, _gradients(loss, parameters), strict=True
                ):
                    total += share

        # The second segment is the one to change, so that leaks in both directions show.
        changed = segments[1].tokens
        with torch.no_grad():
            moved_logits, _ = _run_packed(model, _with_other_ids(batch, changed))

    if is_classifier(model):  # A lone score has no spread, so the scores' size stands in.
        spreads = [packed_loss.detach().sqrt()] * len(segments)
    errors, leaks = [], []
    for segment, distance, spread in zip(segments, distances, spreads, strict=True):
        errors.append(distance / spread)
        # A segment that has some of the changed tokens as its prefix must move.
        if not ((changed.start <= segment.sequence) & (segment.sequence < changed.stop)).any():
            leaks.append(_distance(moved_logits[segment.logits], logits[segment.logits]) / spread)

    in_16_bits = torch.is_autocast_enabled(logits.device.type) or any(
        parameter.element_size() < 4 for parameter in model.parameters()
    )
    tolerance = 0.2 if in_16_bits else 1e-3  # Sound GPT-2s reach 0.08 in bfloat16.
    # Routing to experts regroups tokens, which moves the rest by rounding. The first segment shows
    # how large rounding is in this model.
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_modules())
    rounding = float(errors[0].max()) if has_experts else 0.0
    return {
        "tokens": sum(segment.tokens.stop - segment.tokens.start for segment in segments),
        "segments": len(segments),
        "packed_loss": packed_loss.item(),
        "separate_loss": separate_loss,
        "logit_error": float(torch.cat(errors).mean() if in_16_bits else torch.cat(errors).max()),
        "tolerance": tolerance,
        "gradient_error": _gradient_error(gradients, separate_gradients, in_16_bits),
        "gradient_limit": 0.5 if in_16_bits else 1e-3,
        "leak": float(torch.cat(leaks).max()),
        "leak_limit": min(max(10 * rounding, 1e-5), tolerance),
    }


def _real_segments(model: Any, batch: BatchTensors) -> list[_SampledSegment]:
    bounds = batch.cu_seqlens.tolist()
    segments = []
    for index, sequence in enumerate(sequence_places(batch)):
        if batch.doc_ids[index] != PADDING_DOC:
            tokens = slice(bounds[index], bounds[index + 1])
            logits = slice(index, index + 1) if is_classifier(model) else tokens
            segments.append(_SampledSegment(tokens, sequence, logits))
    return segments


def _run_packed(model: Any, batch: BatchTensors) -> tuple[Tensor, Tensor]:
    """The logits and the loss. A classifier's loss here is its mean squared score."""
    # Rejected answers count here like any others, and the tokenizers have been compared already.
    batch = replace(batch, pairs=False, desirable=None, _tokenizer=None)
    inputs = batch_inputs(batch, model.config) | _without_balancing_loss(model)
    # Without its guards, a model that is not prepared runs as it would on exported rows, and a
    # masked language model gives a loss.
    if prepared_backend(model) is None or has_head(find_models(model)[0], "ForMaskedLM"):
        _, inputs = unguard_inputs((), inputs)
    if is_classifier(model):
        scores = model(**inputs | {"labels": None}).logits
        return scores.detach(), scores[batch.doc_ids != PADDING_DOC].float().square().mean()
    output = model(**inputs)
    return output.logits[0].detach(), output.loss


def _run_alone(
    model: Any,
    batch: BatchTensors,
    segment: _SampledSegment,
    read_images: Callable[[Tensor], list[bytes]],
) -> tuple[Tensor, Tensor]:
    """One segment's logits, and its share of the batch's loss. Any prefix is written out."""
    ids = batch.input_ids[segment.sequence]
    inputs = {"input_ids": ids[None], "use_cache": False}
    if batch._images is not None and batch.image_ids is not None:
        files = read_images(batch.image_ids[segment.sequence])
        inputs |= sample_image_arguments(find_models(model)[0], batch._images.processor, files, ids)
    if is_classifier(model):
        scores = model(**inputs).logits
        num_segments = int((batch.doc_ids != PADDING_DOC).sum())
        return scores.detach(), scores.float().square().mean() / num_segments

    labels = batch.labels[segment.tokens]
    prefix_length = len(ids) - len(labels)
    inputs["labels"] = functional.pad(labels, (prefix_length, 0), value=IGNORE)[None]
    output = model(**inputs, **_without_balancing_loss(model))
    logits = output.logits[0, prefix_length:]
    if batch.loss_weights is not None:
        losses = functional.cross_entropy(logits[:-1].float(), labels[1:], reduction="none")
        weights = batch.loss_weights[segment.tokens][1:]
        return logits.detach(), (losses * weights).sum() / batch.num_targets
    share = int((labels != IGNORE).sum()) / batch.num_targets
    return logits.detach(), output.loss * share if share else torch.zeros(())


def _with_other_ids(batch: BatchTensors, tokens: slice) -> BatchTensors:
    ids = batch.input_ids.clone()
    ids[tokens] = (ids[tokens] - 1) % max(int(ids.max()), 2)
    if batch.image_ids is not None:
        ids = restore_image_tokens(ids, batch.input_ids, batch.image_ids)
    return replace(batch, input_ids=ids)


def _without_balancing_loss(model: Any) -> dict[str, bool]:
    """The experts' balancing loss is a statistic of the whole batch, packed or padded."""
    is_on = getattr(model.config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if is_on else {}


def _distance(logits: Tensor, reference: Tensor) -> Tensor:
    """The root mean square of each row's differences."""
    return (logits.float() - reference.float()).square_().mean(-1).sqrt()


def _watched_parameters(model: Any) -> list[Tensor]:
    trained = sorted((p for p in model.parameters() if p.requires_grad), key=torch.numel)
    totals = accumulate(map(torch.numel, trained))
    return [p for p, total in zip(trained, totals, strict=True) if total <= _WATCHED_NUMBERS]


def _gradients(loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    if not parameters or not loss.requires_grad:
        return [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [gradient.float() for gradient in gradients]


def _gradient_error(gradients: list[Tensor], expected: list[Tensor], in_16_bits: bool) -> float:
    """The relative error of the worst parameter, or in 16 bits of all of them together."""
    gaps = torch.tensor([(a - b).norm().item() for a, b in zip(gradients, expected, strict=True)])
    sizes = torch.tensor([gradient.norm().item() for gradient in expected])
    if not gaps.any():
        return 0.0
    if in_16_bits:
        return float(gaps.norm() / sizes.norm())
    # Some gradients, such as a key bias's, are zero but for rounding.
    return float((gaps / sizes.clamp(min=0.01 * sizes.norm())).max())


class _Activations:
    """Keeps the layers' activations up to a limit, and recomputes the rest in the backward pass."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.begin_pass()

    def begin_pass(self) -> None:
        self.kept_bytes = 0
        self.is_kept: dict[Callable[..., Any], bool] = {}

    def run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A layer that a checkpoint around it runs again must do as it did before.
        if forward not in self.is_kept:
            # The first is always recomputed, to show that gradient checkpointing works.
            is_first = not self.is_kept
            self.is_kept[forward] = not is_first and self.kept_bytes < self.max_bytes
        if not self.is_kept[forward]:
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        with saved_tensors_hooks(self._keep, lambda tensor: tensor):
            return forward(*args, **kwargs)

    def _keep(self, tensor: Tensor) -> Tensor:
        self.kept_bytes += tensor.nbytes
        return tensor.detach()


@contextmanager
def _evaluating(model: Any, activations: _Activations) -> Iterator[None]:
    """Switches dropout off, and recomputes layers so that a long batch fits in memory."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, GradientCheckpointingLayer):
                forward = partial(activations.run_layer, module.forward)
                stack.enter_context(mock.patch.object(module, "forward", forward))
        model.eval()
        yield


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """packprep's backend must not be compared with itself: an option that it missed would pass."""
    with ExitStack() as stack:
        for module in model.modules():
            config = getattr(module, "config", None)
            if getattr(config, "_attn_implementation", None) == ATTENTION_NAME:
                patch = mock.patch.object(config, "_attn_implementation_internal", "eager")
                stack.enter_context(patch)
        yield

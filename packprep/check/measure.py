"""Runs a batch packed and one segment at a time, and measures how the two differ."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, compress, pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from packprep.adapters.prepared.heads import has_head, is_classifier
from packprep.adapters.prepared.model import find_models, is_prepared
from packprep.adapters.transformers_attention import NAME
from packprep.adapters.transformers_guards import open_inputs
from packprep.check.images import image_inputs
from packprep.errors import PackprepError
from packprep.formats.columns import IGNORE
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowSource
from packprep.tensors import sequence_places

# Gradients are compared for the smallest parameters, up to this many numbers. That takes in every
# layer's norms, through which all of the backward pass flows, and costs no copy of a large model.
_WATCHED_NUMBERS = 2**25


class OneScoreError(PackprepError):
    """A classifier pooled the whole batch."""


def measure(model: Any, batch: PackedBatch, source: RowSource) -> dict[str, float]:
    real = [number for number, doc in enumerate(batch.doc_ids.tolist()) if doc >= 0]
    spans = [slice(*span) for span in pairwise(batch.cu_seqlens.tolist())]
    paths = sequence_places(batch)
    # Where each segment's logits lie: a classifier has one row for it.
    rows = [slice(n, n + 1) for n in range(len(spans))] if is_classifier(model) else spans
    watched = _watched_parameters(model)

    with _evaluating(model):
        logits, loss = _packed(model, batch, real)
        gradients = _gradients(loss, watched)
        errors, spreads, separate_loss = [], [], 0.0
        expected = [torch.zeros_like(gradient) for gradient in gradients]
        with _reference_attention(model):
            for number in real:
                inputs = _inputs_alone(model, batch, paths[number], source)
                own_logits, own_loss = _alone(model, batch, spans[number], inputs, len(real))
                errors.append(_distance(logits[rows[number]], own_logits))
                spreads.append(_spread(own_logits))
                separate_loss += own_loss.item()
                for total, gradient in zip(expected, _gradients(own_loss, watched), strict=True):
                    total += gradient

        # The second segment, so that leaks in both directions show.
        changed = spans[real[1]]
        ids = _other_words(batch, changed)
        with torch.no_grad():
            moved = _packed(model, replace(batch, input_ids=ids), real)[0]

    if is_classifier(model):  # A lone score has no spread of its own.
        spreads = [logits[real].float().square().mean().sqrt()] * len(real)
    errors = [error / spread for error, spread in zip(errors, spreads, strict=True)]
    # Those that have some of it as their prefix must move.
    apart = [not ((changed.start <= paths[n]) & (paths[n] < changed.stop)).any() for n in real]
    leaks = [
        _distance(moved[rows[n]], logits[rows[n]]) / s for n, s in zip(real, spreads, strict=True)
    ]
    coarse = torch.is_autocast_enabled(logits.device.type) or any(
        parameter.element_size() < 4 for parameter in model.parameters()
    )
    tolerance = 0.2 if coarse else 1e-3  # Sound GPT-2s reach 0.08 in bfloat16.
    # Routing to experts regroups tokens, which moves the rest by rounding. The first segment
    # shows how large rounding is in this model.
    routed = any("expert" in name or "moe" in name for name, _ in model.named_modules())
    rounding = float(errors[0].max()) if routed else 0.0
    return {
        "tokens": sum(spans[number].stop - spans[number].start for number in real),
        "segments": len(real),
        "packed_loss": loss.item(),
        "separate_loss": separate_loss,
        "logit_error": float(torch.cat(errors).mean() if coarse else torch.cat(errors).max()),
        "tolerance": tolerance,
        "gradient_error": _gradient_error(gradients, expected, coarse),
        "gradient_limit": 0.5 if coarse else 1e-3,
        "leak": float(torch.cat([*compress(leaks, apart)]).max()),
        "leak_limit": min(max(10 * rounding, 1e-5), tolerance),
    }


def _packed(model: Any, batch: PackedBatch, real: list[int]) -> tuple[Tensor, Tensor]:
    """The logits and the loss. A classifier's loss here is its mean squared score."""
    # Rejected answers count here like any others, and the tokenizers have been compared already.
    batch = replace(batch, pairs=False, desirable=None, _tokenizer=None)
    inputs = batch.for_transformers(model.config) | _without_balancing(model)
    # Without its guards, a model that is not prepared runs as it would on exported rows, and a
    # masked language model gives a loss.
    if not is_prepared(model) or has_head(find_models(model)[0], "ForMaskedLM"):
        _, inputs = open_inputs((), inputs)
    if not is_classifier(model):
        output = model(**inputs)
        return output.logits[0].detach(), output.loss
    scores = model(**inputs | {"labels": None}).logits
    if len(scores) != len(batch.doc_ids):
        raise OneScoreError
    return scores.detach(), scores[real].float().square().mean()


def _other_words(batch: PackedBatch, span: slice) -> Tensor:
    """The batch's ids with others in `span`. An image's stay, since the model counts them."""
    ids = batch.input_ids.clone()
    ids[span] = (ids[span] - 1) % max(int(ids.max()), 2)
    if batch.image_ids is None:
        return ids
    in_image = batch.image_ids != 0
    return batch.input_ids.where(in_image | torch.isin(ids, batch.input_ids[in_image]), ids)


def _inputs_alone(
    model: Any, batch: PackedBatch, path: Tensor, source: RowSource
) -> dict[str, Any]:
    inputs = {"input_ids": batch.input_ids[None, path], "use_cache": False}
    if batch.image_ids is None:
        return inputs
    return inputs | image_inputs(model, source, batch.input_ids[path], batch.image_ids[path])


def _alone(
    model: Any, batch: PackedBatch, span: slice, inputs: dict[str, Any], segments: int
) -> tuple[Tensor, Tensor]:
    """One segment's logits, and its share of the batch's loss."""
    if is_classifier(model):
        scores = model(**inputs).logits
        return scores.detach(), scores.float().square().mean() / segments
    labels = batch.labels[span]
    prefix = inputs["input_ids"].shape[1] - len(labels)
    whole = functional.pad(labels, (prefix, 0), value=IGNORE)
    output = model(**inputs, labels=whole[None], **_without_balancing(model))
    logits, share = output.logits[0, prefix:], int((labels >= 0).sum()) / batch.num_targets
    if batch.loss_weights is not None:
        losses = functional.cross_entropy(logits[:-1].float(), labels[1:], reduction="none")
        return logits.detach(), (losses * batch.loss_weights[span][1:]).sum() / batch.num_targets
    return logits.detach(), output.loss * share if share else torch.zeros(())


def _without_balancing(model: Any) -> dict[str, bool]:
    """The experts' balancing loss is a statistic of the whole batch, packed or padded."""
    asked = getattr(model.config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if asked else {}


def _distance(logits: Tensor, reference: Tensor) -> Tensor:
    return (logits.float() - reference.float()).square_().mean(-1).sqrt()


def _spread(logits: Tensor) -> Tensor:
    # In an untrained model, the pad token's logits are all zero.
    return logits.float().std(-1, correction=0).clamp(min=1e-6)


def _watched_parameters(model: Any) -> list[Tensor]:
    trained = sorted((p for p in model.parameters() if p.requires_grad), key=torch.numel)
    totals = accumulate(map(torch.numel, trained))
    return [p for p, total in zip(trained, totals, strict=True) if total <= _WATCHED_NUMBERS]


def _gradients(loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    if not parameters or not loss.requires_grad:
        return [torch.zeros_like(p, dtype=torch.float32) for p in parameters]
    return [g.float() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]


def _gradient_error(gradients: list[Tensor], expected: list[Tensor], coarse: bool) -> float:
    """Relative, for the worst parameter; in 16 bits, for all of them together."""
    gaps = torch.tensor([(a - b).norm().item() for a, b in zip(gradients, expected, strict=True)])
    sizes = torch.tensor([gradient.norm().item() for gradient in expected])
    if not gaps.any():
        return 0.0
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = 0.01 * sizes.norm()
    return float(gaps.norm() / sizes.norm() if coarse else (gaps / sizes.clamp(min=floor)).max())


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """No dropout, and layers are recomputed, so that a long batch's gradients fit in memory."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, GradientCheckpointingLayer):
                recomputed = partial(checkpoint, module.forward, use_reentrant=False)
                stack.enter_context(mock.patch.object(module, "forward", recomputed))
        model.eval()
        yield


@contextmanager
def _reference_attention(model: Any) -> Iterator[None]:
    """Our backend must not be its own yardstick: an option that it missed would go unseen."""
    with ExitStack() as stack:
        for module in model.modules():
            config = vars(module).get("config")
            if getattr(config, "_attn_implementation", None) == NAME:
                stack.enter_context(
                    mock.patch.object(config, "_attn_implementation_internal", "eager")
                )
        yield

"""Data, tiny models and references that share no code with the loader."""

import json
import os
import re
import runpy
import sys
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import packprep
from tests.support import ROOT, segment, write_dataset

VOCAB = 64
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # Large enough for context to matter.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def stored(folder, rows, seq_len, **options):
    return packprep.PackedArrowDataset(write_dataset(folder, rows, seq_len, **options))


def random_rows(count, seq_len=32, seed=0, masked=False, align=1):
    """Rows of 1 to 4 segments, numbered in order as documents."""
    rng = np.random.default_rng(seed)
    rows, doc = [], 0
    for _ in range(count):
        size = int(rng.integers(1, 5))
        rows.append([])
        for length in rng.integers(2, seq_len // size // align * align + 1, size):
            mask = [*(rng.random(length - 1) < 0.6), True] if masked else None
            rows[-1].append(segment(rng.integers(1, VOCAB, length).tolist(), mask, doc))
            doc += 1
    return rows


def flat(rows):
    return [piece for row in rows for piece in row]


def labels_of(piece):
    mask = piece["mask"] or [True] * len(piece["ids"])
    return [t if n and mask[n] else -100 for n, t in enumerate(piece["ids"])]


def real_segments(batch, field="input_ids"):
    spans = zip(pairwise(batch.cu_seqlens.tolist()), batch.doc_ids.tolist(), strict=True)
    return [getattr(batch, field)[a:b].tolist() for (a, b), doc in spans if doc >= 0]


def tiny_model(model_type="llama", attention="sdpa", **overrides):
    import transformers  # It takes seconds, and most tests need no model.

    config = transformers.AutoConfig.for_model(model_type, **SIZES | overrides)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def prepared_model(model_type="llama", **overrides):
    return packprep.prepare(tiny_model(model_type, "eager", **overrides))


def unpacked_loss(model, pieces):
    """The mean loss over all targets, with each segment run alone."""
    total, targets = 0, 0
    for piece in pieces:
        labels = torch.tensor(labels_of(piece)[1:], device=model.device)
        logits = model(input_ids=torch.tensor([piece["ids"]], device=model.device)).logits[0, :-1]
        total = total + functional.cross_entropy(logits.float(), labels, reduction="sum")
        targets += int((labels != -100).sum())
    return total / targets


def gradients(model, loss):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)])


def dense_scores(q, k, bounds, causal=True, scale=None, window=None, softcap=None):
    owner = torch.tensor([n for n, (a, b) in enumerate(pairwise(bounds)) for _ in range(a, b)])
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = owner[:, None] == owner
    if causal:
        visible &= behind >= 0
    if window:
        visible &= behind.abs() < window
    heads = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scores = torch.einsum("qhd,khd->hqk", q, k[:, heads]) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    return scores.masked_fill(~visible, -torch.inf)


def dense_attention(q, k, v, bounds, sinks=None, **options):
    """Attention from its definition, with a full mask."""
    scores = dense_scores(q, k, bounds, **options)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    heads = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v[:, heads])


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, weights.to(output))


def random_qkv(tokens, heads=4, kv_heads=2, dim=8, **options):
    return [
        torch.randn(tokens, count, dim, requires_grad=True, **options)
        for count in (heads, kv_heads, kv_heads)
    ]


def run_script(name, *args):
    """In this process, which has already paid for importing torch."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, args)]),
        mock.patch.object(sys, "path", [str((ROOT / name).parent), *sys.path]),
        mock.patch.dict(os.environ),
    ):
        runpy.run_path(str(ROOT / name), run_name="__main__")


def docs_of(batches):
    return [doc for batch in batches for doc in batch.doc_ids.tolist() if doc >= 0]


def through_json(state):
    return json.loads(json.dumps(state))


def printed_losses(text):
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)$", text, re.MULTILINE)]

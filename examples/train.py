"""Trains a small plain-torch model on a packed dataset, on a CPU or a GPU.

python examples/train.py out
"""

import argparse
from itertools import chain, islice, repeat

import torch
from torch import nn
from torch.nn import functional

import packprep


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, batch):
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        x = x + self.out(batch.attention(q, k, v).flatten(1))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, vocab_size, seq_len, width=64, heads=2, layers=2):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch):
        """The summed loss of the batch's targets."""
        x = self.tokens(batch.input_ids) + self.positions(batch.position_ids)
        for block in self.blocks:
            x = block(x, batch)
        # A segment's first label is -100, so this shift never crosses a boundary.
        losses = functional.cross_entropy(self.head(x[:-1]), batch.labels[1:], reduction="none")
        if batch.loss_weights is not None:
            losses = losses * batch.loss_weights[1:]
        return losses.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="the folder that `packprep build` wrote")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int, default=1, help="rows in a batch")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = packprep.PackedArrowDataset(args.dataset, shared_prefixes=True)
    if dataset.vocab_size is None:
        parser.error(f"{args.dataset} has no vocabulary. Build it with --tokenizer.")
    if dataset[0].pixels is not None:
        parser.error(f"{args.dataset} has images, which this model cannot see. Use images.py.")
    loader = torch.utils.data.DataLoader(
        dataset, args.rows, shuffle=True, collate_fn=packprep.collate
    )
    model = Model(dataset.vocab_size, dataset.seq_len).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    epochs = chain.from_iterable(repeat(loader))
    for step, batch in enumerate(islice(epochs, args.steps), 1):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch.to(device)) * batch.loss_scale
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()

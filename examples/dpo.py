"""Direct preference optimisation on packed pairs.

python examples/dpo.py pairs HuggingFaceTB/SmolLM2-135M-Instruct --output tuned
"""

import argparse
import copy

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import packprep


def margins(model, batch):
    """Per pair, the chosen answer's log-probability less the rejected one's."""
    logprobs = packprep.token_logprobs(model, batch)
    sums = torch.segment_reduce(logprobs, "sum", offsets=batch.cu_seqlens)
    chosen, rejected = sums[batch.doc_ids >= 0].view(-1, 2).unbind(1)
    return chosen - rejected


def dpo_loss(policy, reference, batch, beta=0.1):
    with torch.no_grad():
        baseline = margins(reference, batch)
    losses = -functional.logsigmoid(beta * (margins(policy, batch) - baseline))
    # The mean over the step's pairs, however they fall among ranks and batches.
    return losses.sum() * batch.world_size / max(batch.step_segments // 2, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("model")
    parser.add_argument("--output", help="the folder for the trained weights")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=1e-6, help="the learning rate")
    args = parser.parse_args()

    dataset = packprep.PackedArrowDataset(args.dataset, shared_prefixes=True)
    if not dataset.pairs:
        parser.error(f"{args.dataset} holds no pairs. Build it with --kind preference.")
    if dataset[0].loss_weights is not None:
        parser.error(f"{args.dataset} has weights, which this loss would ignore.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = AutoModelForCausalLM if dataset[0].pixels is None else AutoModelForImageTextToText
    policy = kind.from_pretrained(args.model, dtype="float32")
    packprep.prepare(policy).to(device)
    reference = copy.deepcopy(policy)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=args.rate)
    loader = packprep.PackedLoader(dataset, rows_per_batch=1)

    for epoch in range(args.epochs):
        for batch in loader:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = dpo_loss(policy, reference, batch.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch}: loss {loss.item():.6f}")
    if args.output:
        policy.save_pretrained(args.output)


if __name__ == "__main__":
    main()

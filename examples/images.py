"""Fine-tunes a vision-language model on packed chats with images.

packprep build chats.json -o out --tokenizer HuggingFaceTB/SmolVLM-256M-Instruct --seq-len 4096
python examples/images.py out HuggingFaceTB/SmolVLM-256M-Instruct tuned
"""

import argparse

import torch
from transformers import AutoModelForImageTextToText

import packprep


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("model")
    parser.add_argument("output", help="the folder for the trained weights")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=2e-5, help="the learning rate")
    parser.add_argument("--workers", type=int, default=2, help="processes that make pixels")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32")
    packprep.prepare(model).to(device).train()
    # Leave this out to train the vision tower too.
    model.get_encoder("image").requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
    dataset = packprep.PackedArrowDataset(args.dataset)
    loader = packprep.PackedLoader(dataset, rows_per_batch=1, num_workers=args.workers)

    for epoch in range(args.epochs):
        for batch in loader:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = packprep.loss(model, batch.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch}: loss {loss.item():.6f}")
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()

"""Fine-tunes with a plain loop on several processes. Run it again and it resumes.

torchrun --nproc-per-node 2 examples/torchrun_loop.py out HuggingFaceTB/SmolLM2-135M run.pt
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed
from transformers import AutoModelForCausalLM

import packprep

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--save-every", type=int, default=100, help="in steps")
parser.add_argument("--init-method", default="env://")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
backend = "nccl" if device == "cuda" else "gloo"
distributed.init_process_group(backend, args.init_method, rank=rank, world_size=world_size)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
packprep.prepare(model).to(device)
parallel = torch.nn.parallel.DistributedDataParallel(model.train())
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
dataset = packprep.PackedArrowDataset(args.dataset, shared_prefixes=True)
loader = packprep.PackedLoader(dataset, rows_per_batch=1, accumulation_steps=args.accumulate)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint, map_location="cpu").items():
        parts[name].load_state_dict(state)


def save():
    if rank == 0:
        partial = args.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(args.checkpoint)


for epoch in range(loader.epoch, args.epochs):
    step_loss = torch.zeros((), device=device)
    for number, batch in enumerate(loader, 1):
        with nullcontext() if loader.step_ended else parallel.no_sync():
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                mean = packprep.loss(parallel, batch.to(device))
            loss = mean * batch.num_targets * batch.loss_scale
            loss.backward()
        step_loss += loss.detach()
        if loader.step_ended:
            optimizer.step()
            optimizer.zero_grad()
            distributed.all_reduce(step_loss)
            if rank == 0:
                print(f"epoch {epoch}: loss {step_loss.item() / world_size:.6f}")
            step_loss.zero_()
        if number % (args.accumulate * args.save_every) == 0:
            save()
    save()

distributed.destroy_process_group()

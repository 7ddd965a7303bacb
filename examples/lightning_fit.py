"""Fine-tunes with Lightning's Trainer.

python examples/lightning_fit.py out HuggingFaceTB/SmolLM2-135M runs/lightning [--resume FILE]
"""

import argparse

import lightning
import torch
from transformers import AutoModelForCausalLM

import packprep

ACCUMULATION = 2


class Module(lightning.LightningModule):
    def __init__(self, name, dataset):
        super().__init__()
        self.model = packprep.prepare(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
        self.dataset = dataset

    def train_dataloader(self):
        """Made here, since only now does the loader find the ranks."""
        return packprep.PackedLoader(self.dataset, 2, accumulation_steps=ACCUMULATION)

    def training_step(self, batch, index):
        mean = packprep.loss(self.model, batch)
        # Lightning divides by the number of batches in a step, which loss_scale counts already.
        return mean * batch.num_targets * batch.loss_scale * ACCUMULATION

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("--resume", metavar="FILE", help="a checkpoint")
args = parser.parse_args()

module = Module(args.model, packprep.PackedArrowDataset(args.dataset)).train()
trainer = lightning.Trainer(
    default_root_dir=args.output,
    max_epochs=2,
    accumulate_grad_batches=ACCUMULATION,
    precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
)
trainer.fit(module, ckpt_path=args.resume)

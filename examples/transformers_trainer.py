"""Fine-tunes with transformers.Trainer.

python examples/transformers_trainer.py out HuggingFaceTB/SmolLM2-135M runs/trainer
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import packprep

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("output")
args = parser.parse_args()

model = packprep.prepare(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"))
trainer = Trainer(
    model,
    TrainingArguments(args.output, per_device_train_batch_size=1, bf16=torch.cuda.is_available()),
    train_dataset=packprep.PackedArrowDataset(args.dataset),
    data_collator=partial(packprep.collate_for_transformers, config=model.config),
)
print(f"loss {trainer.train().training_loss:.6f}")
trainer.save_model()
